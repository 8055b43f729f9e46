// fp8 on CDNA 3: MFMA 32x32x16, in the FNUZ encoding.
#pragma once

#include "arch/mma/mfma_fp8.h"

namespace flash {

struct Arch : MfmaFp8<kFp8Fnuz, 1> {
  template <class C, Reading kReading>
  using StreamedTile = StagedTile<Arch, C, kReading>;

  // Two instructions, each over half of every lane's chunk.
  static FLASH_INLINE Accumulator multiply_add(fp8, Operand owned, Fragment streamed,
                                               Accumulator sums) {
    FLASH_FOR(half, 2) {
      const u32x2 a = {streamed[2 * half], streamed[2 * half + 1]};
      const u32x2 b = {owned[2 * half], owned[2 * half + 1]};
      sums = __builtin_amdgcn_mfma_f32_32x32x16_fp8_fp8(bit_cast<i64>(a), bit_cast<i64>(b), sums, 0,
                                                        0, 0);
    }
    return sums;
  }
};

}  // namespace flash
