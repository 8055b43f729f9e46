// CDNA 3 (MI300A, MI300X, MI325X).
#pragma once

#include "arch/mma/mfma_32x32x8.h"

namespace flash {

struct Arch : Mfma32x32x8 {
  static constexpr int kXcds = 8;
  static constexpr bool kFlushesSubnormals = false;

  // Widens a word of four fp8 to two pairs. Rounding them is exact.
  static constexpr bool kWidensFnuz = true;
  template <class T>
  static FLASH_INLINE u32x2 widen_fp8(T, u32 word) {
    const auto pair = [](auto values) {
      const float first = values[0], second = values[1];
      if constexpr (kSame<T, fp16>) return bit_cast<u32>(__builtin_amdgcn_cvt_pkrtz(first, second));
      return pick_elements(bit_cast<u32>(first), bit_cast<u32>(second), true);
    };
    return u32x2{pair(__builtin_amdgcn_cvt_pk_f32_fp8(word, false)),
                 pair(__builtin_amdgcn_cvt_pk_f32_fp8(word, true))};
  }
};

}  // namespace flash
