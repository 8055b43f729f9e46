// fp32 on CDNA 3 and 4.
#pragma once

#include "arch/mma/mfma_fp32.h"

namespace flash {

struct Arch : MfmaFp32 {
  static constexpr int kXcds = 8;
};

}  // namespace flash
