// fp8 on RDNA 4: WMMA 16x16x16, in the OCP encoding.
#pragma once

#include "arch/mma/wmma_rdna4.h"
#include "arch/packing/quads.h"

namespace flash {

struct Arch : Quads<WmmaRdna4, kFp8Ocp> {
  template <class C, Reading kReading>
  using StreamedTile = StagedTile<Arch, C, kReading>;

  // A lane gets 8 results from each matrix. With bits 3 and 4 of A's rows swapped, those of two
  // matrices are one chunk.
  static constexpr int row_of_a(int column) {
    return (column & ~24) | (column & 8) << 1 | (column & 16) >> 1;
  }

  // Two instructions, each over half of every lane's chunk.
  static FLASH_INLINE Accumulator multiply_add(fp8, Operand owned, Fragment streamed,
                                               Accumulator sums) {
    FLASH_FOR(half, 2) {
      const u32x2 a = {streamed[2 * half], streamed[2 * half + 1]};
      const u32x2 b = {owned[2 * half], owned[2 * half + 1]};
      sums = __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(bit_cast<i32x2>(a),
                                                                  bit_cast<i32x2>(b), sums);
    }
    return sums;
  }

  static constexpr Policy policy(Pass, int head_dim, bool) {
    if (head_dim > kWidestOrdinaryHead) return in_turns(8, 2, 32, 2);
    return {.waves = 8,
            .tile_rows = head_dim <= 128 ? 64 : 32,
            .step_rows = 32,
            .buffers = 2,
            .waves_per_simd = 4};
  }
};

}  // namespace flash
