// Softmax subtracts the row max before it scales, which needs a positive scale. So the sign of the
// user's scale is multiplied into the owned input, Q or K, before the main loop.
#pragma once

#include "block/placement.h"
#include "tile/fp8.h"

namespace flash {

template <class C>
FLASH_INLINE Input<C> times_sign(Input<C> matrix, float sign) {
  if (FLASH_RARELY(sign != 1)) {
    constexpr typename C::Element type;
    FLASH_FOR(row, C::kLaneRows) {
      matrix.change_words(row, [&](u32 word) {
        if constexpr (C::kIsFp8) {
          return sign == 0 ? 0 : negated_fp8(word);
        } else {
          return Arch::round(type, sign * Arch::widen(type, word, 0),
                             sign * Arch::widen(type, word, 1));
        }
      });
    }
  }
  return matrix;
}

}  // namespace flash
