// RDNA 4 in 16 bits: WMMA 16x16x16.
#pragma once

#include "arch/mma/wmma_rdna4.h"

namespace flash {

struct Arch : WmmaRdna4 {
  static FLASH_INLINE void store_to_lds(Lds lds, const Chunk* rows) {
    lds_store(lds + lane() * kChunkBytes, rows[0]);
  }

  static FLASH_INLINE Operand load_from_lds(Lds lds) {
    return lds_load<Chunk>(lds + lane() * kChunkBytes);
  }

  static FLASH_INLINE Accumulator multiply_add(fp16, Operand owned, Fragment streamed,
                                               Accumulator sums) {
    return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(bit_cast<f16x8>(streamed),
                                                            bit_cast<f16x8>(owned), sums);
  }

  static FLASH_INLINE Accumulator multiply_add(bf16, Operand owned, Fragment streamed,
                                               Accumulator sums) {
    return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(bit_cast<i16x8>(streamed),
                                                             bit_cast<i16x8>(owned), sums);
  }

  static constexpr Policy policy(Pass pass, int head_dim, bool general) {
    if (head_dim > kWidestOrdinaryHead) {
      return in_turns(16, pass == Pass::kForward || pass == Pass::kDecode ? 4 : 8, 16, 4);
    }
    Policy policy = sizes(pass, head_dim, general);
    // Elsewhere a second loop costs more registers than its branches cost time.
    const bool is_common_forward = pass == Pass::kForward && (head_dim == 64 || head_dim == 128);
    policy.has_whole_tile_loop = !general && (is_common_forward || pass == Pass::kDkv);
    return policy;
  }

  static constexpr void adjust(Policy& policy, Pass pass, int, bool) {
    // That keeps the search of the lists out of the main loop.
    if (pass == Pass::kSparseDq) policy.has_whole_tile_loop = true;
  }

  static constexpr Policy sizes(Pass pass, int head_dim, bool general) {
    if (pass == Pass::kOneWaveDecode) {
      return {.waves = 1,
              .tile_rows = 16,
              .buffers = 1,
              .fetches_early = head_dim <= 64,
              .waves_per_simd = 2};
    }
    if (pass == Pass::kDecode) {
      return {.waves = 4,
              .tile_rows = head_dim <= 128 ? 32 : 16,
              .buffers = 1,
              .score_input = head_dim <= 128 ? Placement::kOperands : Placement::kLds,
              .waves_per_simd = 2};
    }
    if (pass == Pass::kForward) {
      return {.waves = head_dim <= 64 ? 4 : 8,
              .stacked = head_dim <= 64 && !general ? 2 : 1,
              .tile_rows = head_dim <= 128 ? 32 : 16,
              .buffers = 2,
              .fetches_early = head_dim <= 128 || !general,
              .waves_per_simd = 4};
    }
    if (head_dim <= 64) {
      return {.waves = 8, .tile_rows = 32, .step_rows = 16, .buffers = 2, .waves_per_simd = 4};
    }
    // The two accumulators fill half the registers, so one of the two inputs stays in LDS.
    return {.waves = head_dim == 128 ? 8 : 4,
            .tile_rows = 16,
            .buffers = head_dim == 128 && pass != Pass::kDkv ? 2 : 1,
            .slices = head_dim == 128 || pass == Pass::kDbias ? 1
                      : head_dim == 192                       ? 2
                                                              : 4,
            .dp_input = Placement::kLds,
            .read_ahead = general ? 1 : 2,
            .waves_per_simd = 2};
  }
};

}  // namespace flash
