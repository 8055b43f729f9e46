// fp32 on CDNA 2.
#pragma once

#include "arch/mma/mfma_fp32.h"

namespace flash {

struct Arch : MfmaFp32 {
  static constexpr int kXcds = 1;
};

}  // namespace flash
