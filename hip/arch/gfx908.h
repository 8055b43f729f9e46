// CDNA 1 (MI100). It has CDNA 2's layouts, but its 256 vector registers and its 256 accumulation
// registers are files of their own, and the result of an MFMA can only be in the second.
#pragma once

#include "arch/mma/mfma_32x32x8.h"

namespace flash {

struct Arch : Mfma32x32x8 {
  static constexpr int kXcds = 1;
  static constexpr bool kFlushesSubnormals = false;
  static constexpr bool kHasSeparateAgprs = true;

  using Mfma32x32x8::multiply_add;

  // The instruction for bf16 takes only two elements from each lane, and so has half the rate.
  static FLASH_INLINE Accumulator multiply_add(bf16, Operand owned, Fragment streamed,
                                               Accumulator sums, int half) {
    FLASH_FOR(i, 2) {
      const u32 a = streamed[2 * half + i], b = owned[2 * half + i];
      sums = __builtin_amdgcn_mfma_f32_32x32x4bf16(bit_cast<i16x2>(a), bit_cast<i16x2>(b), sums, 0,
                                                   0, 0);
    }
    return sums;
  }

  // With one wave on a SIMD, the kernels for block lists need no smaller tiles than the others.
  static constexpr void adjust(Policy&, Pass, int, bool) {}

  // With two waves on a SIMD, each would have only 128 vector registers.
  static constexpr Policy policy(Pass pass, int head_dim, bool general) {
    Policy policy = Mfma32x32x8::policy(pass, head_dim, general);
    policy.waves = min(policy.waves, 4);
    policy.waves_per_simd = 1;
    // These kernels have no vector registers left for a tile that is on its way.
    const bool is_backward = pass == Pass::kDq || pass == Pass::kDkv;
    if (head_dim > kWidestOrdinaryHead || (head_dim == 256 && general && is_backward)) {
      policy.fetches_early = false;
    }
    return policy;
  }
};

}  // namespace flash
