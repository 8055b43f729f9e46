// CDNA 4 (MI350X, MI355X): MFMA 32x32x16, 160 KB of LDS with direct loads and transposing reads.
#pragma once

#include "arch/lds/direct_tile.h"
#include "arch/mma/mfma.h"
#include "base/policy.h"

namespace flash {

struct Arch : Mfma {
  static constexpr int kXcds = 8;
  static constexpr bool kFlushesSubnormals = false;

  static constexpr bool kLoadsStraightIntoLds = true;
  template <class C, Reading>
  using StreamedTile = DirectTile<Mfma, C>;

  using Mfma::add;
  using Mfma::round;

  static FLASH_INLINE u32 round(bf16, float first, float second) {
    return bf16_pair(first, second);
  }

  static FLASH_INLINE void start_rounding(auto, float) {}

  static constexpr bool adds_by_dot_product(auto) { return true; }

  static FLASH_INLINE float add(bf16, u32 pair, float sum) {
    constexpr u32 kOnes = 0x3f803f80;
    return __builtin_amdgcn_fdot2_f32_bf16(bit_cast<bf16x2>(pair), bit_cast<bf16x2>(kOnes), sum,
                                           false);
  }

  static FLASH_INLINE Accumulator multiply_add(fp16, Operand owned, Fragment streamed,
                                               Accumulator sums) {
    return __builtin_amdgcn_mfma_f32_32x32x16_f16(bit_cast<f16x8>(streamed), bit_cast<f16x8>(owned),
                                                  sums, 0, 0, 0);
  }

  static FLASH_INLINE Accumulator multiply_add(bf16, Operand owned, Fragment streamed,
                                               Accumulator sums) {
    return __builtin_amdgcn_mfma_f32_32x32x16_bf16(bit_cast<bf16x8>(streamed),
                                                   bit_cast<bf16x8>(owned), sums, 0, 0, 0);
  }

  static constexpr Policy policy(Pass pass, int head_dim, bool general) {
    if (pass == Pass::kDecode) {
      return {.waves = 4,
              .tile_rows = head_dim <= 128 ? 64 : 32,
              .step_rows = 32,
              .buffers = 2,
              .waves_per_simd = head_dim <= 128 ? 2 : 1};
    }
    // At head dim 32 there is far more vector work than the products could hide.
    const bool interleaves = !general && head_dim > 32;
    if (pass == Pass::kForward) {
      return {.waves = head_dim == 128 ? 8 : 4,
              .tile_rows = head_dim <= 128 ? 64 : 32,
              .buffers = 2,
              .read_ahead = 4,
              .waits_in_pairs = true,
              .has_whole_tile_loop = !general,
              .interleaves = interleaves,
              .waves_per_simd = head_dim <= 128 ? 2 : 1};
    }
    return {.waves = 4,
            .tile_rows = head_dim <= 128 ? 64 : 32,
            .step_rows = 32,
            .buffers = 2,
            .slices = ceil_div(head_dim, 128),
            .score_input = backward_placement(head_dim, general),
            .dp_input = backward_placement(head_dim, general),
            .read_ahead = 4,
            .waits_in_pairs = true,
            .has_whole_tile_loop = !general,
            .interleaves = interleaves,
            .waves_per_simd = head_dim <= 64 ? 2 : 1};
  }
};

}  // namespace flash
