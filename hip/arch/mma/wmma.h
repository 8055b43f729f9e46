// What the WMMA layouts of RDNA 3 and 4 share: lanes l and l + 16 have the same owned row.
#pragma once

#include <arch/isa/amdgcn.h>

#include "arch/packing/pairs.h"

namespace flash {

struct Wmma : MixedPairs {
  static constexpr bool kLongSumsDrift = true;

  // The value of lane `lane ^ 16`.
  static FLASH_INLINE u32 from_other_half(u32 value) {
    return __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xfedcba98, true, false);
  }

  template <class Combine>
  static FLASH_INLINE float across_row(float value, Combine combine) {
    return combine(value, bit_cast<float>(from_other_half(bit_cast<u32>(value))));
  }
};

}  // namespace flash
