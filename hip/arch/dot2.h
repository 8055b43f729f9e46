// Vega 20 and RDNA 2: one instruction adds the products of two pairs of fp16. Unlike gfx90a's, it
// keeps their subnormals.
#pragma once

#include <arch/isa/amdgcn.h>

#include "arch/mma/vector_products.h"
#include "arch/packing/pairs.h"

namespace flash {

struct DotPairs : Pairs {
  using Pairs::multiply_add;

  static FLASH_INLINE float multiply_add(fp16, u32 a, u32 b, float sum) {
    return __builtin_amdgcn_fdot2(bit_cast<f16x2>(a), bit_cast<f16x2>(b), sum, false);
  }
};

using Arch = VectorProducts<DotPairs>;

}  // namespace flash
