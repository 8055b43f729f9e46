// CDNA 3 (MI300A, MI300X, MI325X).
#pragma once

#include "arch/mma/mfma_32x32x8.h"

namespace flash {

struct Arch : Mfma32x32x8 {
  static constexpr int kXcds = 8;
  static constexpr bool kFlushesSubnormals = false;
};

}  // namespace flash
