// fp8 on CDNA 4, in the OCP encoding. Only MFMA 32x32x64 has twice the rate of 16 bits here.
#pragma once

#include "arch/mma/mfma_fp8.h"

namespace flash {

struct Arch : MfmaFp8<kFp8Ocp, 2> {
  static constexpr int kStripsPerProduct = 2;

  using Operand = u32x8;
  using Fragment = u32x8;

  template <class C, Reading kReading>
  using StreamedTile = StagedTile<Arch, C, kReading>;

  static FLASH_INLINE Operand operand(Chunk a, Chunk b) {
    return u32x8{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
  }

  static FLASH_INLINE Fragment read_fragment(Lds origin, auto row_offset) {
    const Chunk first = Mfma::read_fragment(origin, row_offset);
    return operand(first, Mfma::read_fragment(origin + kLanesPerRow * kChunkBytes, row_offset));
  }

  static FLASH_INLINE Accumulator multiply_add(fp8, Operand owned, Fragment streamed,
                                               Accumulator sums) {
    // The builtin also takes other formats, and a scale for each side. Two scales of 0 ask for the
    // instruction that has none. A scale of 1 would not do: clang 20 and 21 put it in a scalar
    // register, where the chip looks for it in the wrong bits.
    constexpr int kE4m3 = 0, kUnscaled = 0;
    return __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(bit_cast<i32x8>(streamed),
                                                           bit_cast<i32x8>(owned), sums, kE4m3,
                                                           kE4m3, 0, kUnscaled, 0, kUnscaled);
  }
};

}  // namespace flash
