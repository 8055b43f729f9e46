// The forms in which a wave keeps an owned input through the main loop. Each gives operands.
#pragma once

#include "tile.h"

namespace flash {

template <class C>
using Input = PackedTile<C, C::kHeadDim>;

template <class C>
class InputAsOperands {
 public:
  static constexpr int kStrips = Input<C>::kStrips;

  FLASH_INLINE explicit InputAsOperands(const Input<C>& input) {
    FLASH_FOR(tile, C::kRowTiles) FLASH_FOR(strip, kStrips) {
      operands_[tile][strip] = input.operand(tile, strip);
    }
  }

  FLASH_INLINE Arch::Operand operand(int row_tile, int strip) const {
    return operands_[row_tile][strip];
  }

 private:
  Arch::Operand operands_[C::kRowTiles][kStrips];
};

// Usable after the next barrier.
template <class C>
class InputInLds {
  static constexpr int kOperandBytes = Arch::kTileRows * kStrip * kElementBytes;

 public:
  static constexpr int kStrips = Input<C>::kStrips;

  FLASH_INLINE InputInLds(const Input<C>& input, Lds block_room)
      : room_(block_room + wave_index() * C::kRowTiles * kStrips * kOperandBytes) {
    FLASH_FOR(tile, C::kRowTiles) FLASH_FOR(strip, kStrips) {
      C::Family::park(room(tile, strip), &input.chunks[strip][tile * kLaneRowsPerTile]);
    }
  }

  FLASH_INLINE Arch::Operand operand(int row_tile, int strip) const {
    return C::Family::parked(room(row_tile, strip));
  }

 private:
  FLASH_INLINE Lds room(int row_tile, int strip) const {
    return room_ + (row_tile * kStrips + strip) * kOperandBytes;
  }

  Lds room_;
};

template <class C>
constexpr int lds_bytes_for(Home home) {
  return home == Home::kLds ? C::kBlockRows * C::kHeadDim * kElementBytes : 0;
}

template <class C, Home kHome>
FLASH_INLINE auto keep(const Input<C>& input, Lds room) {
  if constexpr (kHome == Home::kOperands) return InputAsOperands<C>(input);
  if constexpr (kHome == Home::kPacked) return input;
  if constexpr (kHome == Home::kLds) return InputInLds<C>(input, room);
}

}  // namespace flash
