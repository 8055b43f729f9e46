// GCN 3 and 4 (Fiji, Polaris), in every dtype.
//
// The fused multiply-add has a quarter of the rate here. The unfused one has the full rate if fp32
// subnormals count as zero, which is how clang builds for this chip.
#pragma once

#include <arch/isa/amdgcn.h>

#include "arch/mma/vector_products.h"
#include "arch/packing/pairs.h"
#include "arch/packing/singles.h"

namespace flash {

template <class WordMath>
struct Unfused : WordMath {
  template <class T>
  static FLASH_INLINE float multiply_add(T type, u32 a, u32 b, float sum) {
    FLASH_FOR(i, kWordElements) sum += WordMath::widen(type, a, i) * WordMath::widen(type, b, i);
    return sum;
  }
};

template <int kElements>
struct Words : Pairs {};
template <>
struct Words<1> : Singles {};

using Arch = VectorProducts<Unfused<Words<kWordElements>>>;

}  // namespace flash
