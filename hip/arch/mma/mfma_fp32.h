// MFMA 16x16x4 on fp32, which rounds no input and keeps subnormals.
//
// 32x32x2 is no faster, and its 32 streamed rows of two tensors would overflow 64 KB of LDS at head
// dim 256.
#pragma once

#include "arch/mma/layout_16x16.h"
#include "arch/packing/singles.h"

namespace flash {

struct MfmaFp32 : Layout16x16<Singles> {
  using Accumulator = f32x4;

  // Four instructions, each over one element of every lane's chunk.
  static FLASH_INLINE Accumulator multiply_add(fp32, Operand owned, Fragment streamed,
                                               Accumulator sums) {
    const f32x4 a = bit_cast<f32x4>(streamed), b = bit_cast<f32x4>(owned);
    FLASH_FOR(i, 4) sums = __builtin_amdgcn_mfma_f32_16x16x4f32(a[i], b[i], sums, 0, 0, 0);
    return sums;
  }

  template <class Combine>
  static FLASH_INLINE float across_row(float value, Combine combine) {
    value = combine(value, shuffle_xor(value, 16));
    return combine(value, shuffle_xor(value, 32));
  }

  static constexpr Policy policy(Pass pass, int head_dim, bool) {
    if (head_dim > kWidestOrdinaryHead) return in_turns(8, 4, 16, 2);
    if (pass == Pass::kDecode) {
      return {.waves = 4,
              .tile_rows = head_dim <= 64 ? 32 : 16,
              .buffers = 1,
              .waves_per_simd = head_dim <= 128 ? 2 : 1};
    }
    const bool needs_all_registers = head_dim > 128 && pass != Pass::kForward;
    return {.waves = needs_all_registers ? 4 : 8,
            .tile_rows = head_dim <= 64 ? 32 : 16,
            .buffers = head_dim <= 32 ? 2 : 1,
            .slices = head_dim == 256 && pass == Pass::kDkv ? 2 : 1,
            .waves_per_simd = needs_all_registers ? 1 : 2};
  }
};

}  // namespace flash
