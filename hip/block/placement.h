// The ways to keep an owned input, such as Q, during the main loop: one for each Placement. Each
// has `operand(matrix, index)`, so any of them can be the left side of a product.
#pragma once

#include "tile/accumulator.h"

namespace flash {

template <class C>
using Input = PackedMatrix<C, C::kWaveDim>;

template <class C>
class InputAsOperands {
 public:
  static constexpr int kOperands = Input<C>::kOperands;

  FLASH_INLINE explicit InputAsOperands(const Input<C>& input, auto convert) {
    FLASH_FOR(matrix, C::kStacked) FLASH_FOR(index, kOperands) {
      operands_[matrix][index] = convert(input.operand(matrix, index));
    }
  }

  FLASH_INLINE Arch::Operand operand(int matrix, int index) const {
    return operands_[matrix][index];
  }

 private:
  Arch::Operand operands_[C::kStacked][kOperands];
};

// Its operands can be read after the next barrier.
template <class C>
class InputInLds {
  static_assert(C::kWaveDim == Input<C>::kOperands * kStrip);
  static constexpr int kOperandBytes = Arch::kMatrixRows * kStrip * kElementBytes;

 public:
  static constexpr int kOperands = Input<C>::kOperands;

  FLASH_INLINE InputInLds(const Input<C>& input, Lds block_lds)
      : lds_(block_lds + wave_index() * C::kStacked * kOperands * kOperandBytes) {
    FLASH_FOR(matrix, C::kStacked) FLASH_FOR(index, kOperands) {
      C::Family::store_to_lds(address(matrix, index),
                              &input.chunks[index][matrix * kLaneRowsPerMatrix]);
    }
  }

  FLASH_INLINE Arch::Operand operand(int matrix, int index) const {
    return C::Family::load_from_lds(address(matrix, index));
  }

 private:
  FLASH_INLINE Lds address(int matrix, int index) const {
    return lds_ + (matrix * kOperands + index) * kOperandBytes;
  }

  Lds lds_;
};

template <class C>
constexpr int lds_bytes_for(Placement placement) {
  return placement == Placement::kLds ? C::kBlockRows * C::kHeadDim * kElementBytes : 0;
}

template <class C, Placement kPlacement>
FLASH_INLINE auto place(const Input<C>& input, Lds lds) {
  if constexpr (kPlacement == Placement::kOperands) {
    return InputAsOperands<C>(input, [](auto x) {
      if constexpr (kHasAsyncProducts) x = C::Family::for_product_by_rows(x);
      return x;
    });
  }
  if constexpr (kPlacement == Placement::kAccumulators) {
    return InputAsOperands<C>(input, [](auto x) { return C::Family::as_accumulator(x); });
  }
  if constexpr (kPlacement == Placement::kPacked) return input;
  if constexpr (kPlacement == Placement::kLds && kHasAsyncProducts) {
    return typename C::Family::template InputInLds<C>(input, lds);
  } else if constexpr (kPlacement == Placement::kLds) {
    return InputInLds<C>(input, lds);
  }
}

}  // namespace flash
