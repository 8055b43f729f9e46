// What the 16-bit and fp8 kernels of RDNA 4 share: waves of 32, 64 KB of LDS, 256 registers a lane.
#pragma once

#include "arch/mma/layout_16x16.h"
#include "arch/mma/wmma.h"

namespace flash {

struct WmmaRdna4 : Layout16x16<Wmma> {
  static constexpr int kXcds = 1;
  // Every term is rounded down as it is added, whatever the sign of the sum.
  static constexpr bool kDriftsDown = true;

  using Accumulator = f32x8;

  using Wmma::round;

  // Without `materialised`, the compiler converts each half a second time for `add`.
  static FLASH_INLINE u32 round(fp16, float first, float second) {
    return materialised(f16_pair(first, second));
  }
};

}  // namespace flash
