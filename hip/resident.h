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

// Usable after the next barrier. `Family` defers the lookup of read_operand, which only the
// families that choose this form have.
template <class C, class Family = Arch>
class InputInLds {
  static constexpr int kPitch = C::kHeadDim * kElementBytes + kChunkBytes;

 public:
  static constexpr int kStrips = Input<C>::kStrips;
  static constexpr int kBytes = C::kBlockRows * kPitch;

  FLASH_INLINE InputInLds(const Input<C>& input, Lds block_rows)
      : rows_(block_rows + thread_index() / Arch::kWaveSize * C::kWaveRows * kPitch) {
    FLASH_FOR(row, C::kLaneRows) FLASH_FOR(strip, kStrips) {
      const int offset = C::row_in_wave(row) * kPitch + column_of(strip * kChunk) * kElementBytes;
      lds_store(rows_ + offset, input.chunks[strip][row]);
    }
  }

  FLASH_INLINE Arch::Operand operand(int row_tile, int strip) const {
    const int offset = row_tile * Arch::kTileRows * kPitch + strip * kStrip * kElementBytes;
    return Family::read_operand(rows_ + offset, kPitch);
  }

 private:
  Lds rows_;
};

// Q or K, which gives the scores.
template <class C>
FLASH_INLINE auto first_input(const Input<C>& input) {
  if constexpr (C::kPolicy.packs_first_input) {
    return input;
  } else {
    return InputAsOperands<C>(input);
  }
}

// dO or V, which gives dP.
template <class C>
FLASH_INLINE auto second_input(const Input<C>& input, Lds room) {
  if constexpr (C::kPolicy.parks_second_input) {
    return InputInLds<C>(input, room);
  } else {
    return InputAsOperands<C>(input);
  }
}

}  // namespace flash
