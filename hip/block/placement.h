// The forms in which a wave keeps an owned input through the main loop. Each gives operands.
#pragma once

#include "tile/accumulator.h"

namespace flash {

template <class C>
using Input = PackedTile<C, C::kHeadDim>;

template <class C>
class InputAsOperands {
 public:
  static constexpr int kOperands = Input<C>::kOperands;

  FLASH_INLINE explicit InputAsOperands(const Input<C>& input, auto place) {
    FLASH_FOR(matrix, C::kStacked) FLASH_FOR(index, kOperands) {
      operands_[matrix][index] = place(input.operand(matrix, index));
    }
  }

  FLASH_INLINE Arch::Operand operand(int matrix, int index) const {
    return operands_[matrix][index];
  }

 private:
  Arch::Operand operands_[C::kStacked][kOperands];
};

// Usable after the next barrier.
template <class C>
class InputInLds {
  static_assert(C::kHeadDim == Input<C>::kOperands * kStrip);
  static constexpr int kOperandBytes = Arch::kMatrixRows * kStrip * kElementBytes;

 public:
  static constexpr int kOperands = Input<C>::kOperands;

  FLASH_INLINE InputInLds(const Input<C>& input, Lds block_room)
      : room_(block_room + wave_index() * C::kStacked * kOperands * kOperandBytes) {
    FLASH_FOR(matrix, C::kStacked) FLASH_FOR(index, kOperands) {
      C::Family::park(room(matrix, index), &input.chunks[index][matrix * kLaneRowsPerMatrix]);
    }
  }

  FLASH_INLINE Arch::Operand operand(int matrix, int index) const {
    return C::Family::parked(room(matrix, index));
  }

 private:
  FLASH_INLINE Lds room(int matrix, int index) const {
    return room_ + (matrix * kOperands + index) * kOperandBytes;
  }

  Lds room_;
};

template <class C>
constexpr int lds_bytes_for(Home home) {
  return home == Home::kLds ? C::kBlockRows * C::kHeadDim * kElementBytes : 0;
}

template <class C, Home kHome>
FLASH_INLINE auto keep(const Input<C>& input, Lds room) {
  if constexpr (kHome == Home::kOperands)
    return InputAsOperands<C>(input, [](auto x) { return x; });
  if constexpr (kHome == Home::kAccumulators) {
    return InputAsOperands<C>(input, [](auto x) { return C::Family::as_accumulator(x); });
  }
  if constexpr (kHome == Home::kPacked) return input;
  if constexpr (kHome == Home::kLds) return InputInLds<C>(input, room);
}

}  // namespace flash
