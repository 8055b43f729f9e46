// What the 16-bit and fp8 kernels of RDNA 4 share: waves of 32, 64 KB of LDS, 256 registers a lane.
#pragma once

#include "arch/pairs.h"
#include "arch/sixteen_rows.h"

namespace flash {

struct Rdna4 : SixteenRows<MixedPairs> {
  static constexpr int kDies = 1;

  using Accumulator = f32x8;

  using MixedPairs::round;

  // Or each half would be rounded a second time for `add`.
  static FLASH_INLINE u32 round(fp16, float first, float second) {
    return materialised(f16_pair(first, second));
  }

  template <class Combine>
  static FLASH_INLINE float across_row(float value, Combine combine) {
    const u32 bits = bit_cast<u32>(value);
    const u32 other = __builtin_amdgcn_permlanex16(bits, bits, 0x76543210, 0xfedcba98, true, false);
    return combine(value, bit_cast<float>(other));
  }
};

}  // namespace flash
