// fp32 on CDNA 1.
#pragma once

#include "arch/mma/mfma_fp32.h"

namespace flash {

struct Arch : MfmaFp32 {
  static constexpr int kXcds = 1;

  // Eight waves would leave each 128 vector registers, too few for the widest dK/dV kernel.
  static constexpr void adjust(Policy& policy, Pass pass, int head_dim, bool) {
    if (pass == Pass::kDkv && head_dim > kWidestOrdinaryHead) {
      policy.waves = 4;
      policy.waves_per_simd = 1;
    }
  }
};

}  // namespace flash
