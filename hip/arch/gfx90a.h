// CDNA 2 (MI210, MI250, MI250X).
#pragma once

#include "arch/mma/mfma_32x32x8.h"

namespace flash {

struct Arch : Mfma32x32x8 {
  static constexpr int kXcds = 1;
  static constexpr bool kFlushesSubnormals = true;

  // Multiplies pairs of fp16 by 2^exponent. Vector arithmetic keeps subnormals.
  static FLASH_INLINE auto pair_scaler(int exponent) {
    const u32 factors = f16_pair(power_of_two(exponent), power_of_two(exponent));
    return [=](u32 pair) { return multiply_f16_pairs(pair, factors); };
  }
};

}  // namespace flash
