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

  // Widens a word of four fp8 to two pairs.
  static constexpr bool kWidensFnuz = false;
  static FLASH_INLINE u32x2 widen_fp8(fp16, u32 word) {
    return u32x2{bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(word, 1, false)),
                 bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(word, 1, true))};
  }
  static FLASH_INLINE u32x2 widen_fp8(bf16, u32 word) {
    return u32x2{bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(word, 1, false)),
                 bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(word, 1, true))};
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
    if (head_dim > kWidestOrdinaryHead) return wide_policy(pass, general);
    if (pass == Pass::kOneWaveDecode) {
      return {.waves = 1, .tile_rows = 32, .buffers = 1, .waves_per_simd = 2};
    }
    if (pass == Pass::kDecode) {
      return {.waves = 4,
              .tile_rows = head_dim <= 128 ? 64 : 32,
              .step_rows = 32,
              .buffers = 2,
              .waves_per_simd = head_dim <= 128 ? 2 : 1};
    }
    // At head dim 32 there is far more vector work than the products could hide.
    const bool interleaves = !general && head_dim > 32;
    const bool prefetches = general && head_dim <= 128 && pass != Pass::kDbias;
    if (pass == Pass::kForward) {
      return {.waves = head_dim == 128 || head_dim == 192 ? 8 : 4,
              .tile_rows = head_dim <= 192 ? 64 : 32,
              .buffers = 2,
              .read_ahead = 4,
              .waits_in_pairs = true,
              .has_whole_tile_loop = !general || prefetches,
              .interleaves = interleaves,
              .waves_per_simd = head_dim <= 192 ? 2 : 1};
    }
    // The dbias kernel's smallest tile is only enough for two waves to load.
    return {.waves = pass == Pass::kDbias && head_dim == 32 ? 2 : 4,
            .tile_rows = head_dim <= 128 && pass != Pass::kDbias ? 64 : 32,
            .step_rows = 32,
            .buffers = 2,
            .slices = head_dim == 256 ? 2 : 1,
            .score_input = backward_placement(head_dim),
            .dp_input = backward_placement(head_dim),
            .read_ahead = 4,
            .waits_in_pairs = true,
            .has_whole_tile_loop = !general || prefetches,
            .interleaves = interleaves || (prefetches && head_dim > 32),
            .waves_per_simd = head_dim <= 64 ? 2 : 1};
  }

  // LDS has room for two stages of 32 rows, so only decoding, which loads through registers, takes
  // turns.
  static constexpr Policy wide_policy(Pass pass, bool general) {
    Policy policy = in_turns(4, wide_team(pass), 32, 1);
    policy.read_ahead = 4;
    policy.score_input = policy.dp_input = Placement::kAccumulators;
    policy.fetches_early = true;
    if (pass == Pass::kDecode) return policy;
    policy.takes_turns = false;
    policy.buffers = 2;
    if (pass == Pass::kForward) {
      policy.read_ahead = 6;
      policy.early_quarters = 1;
    }
    policy.interleaves = policy.has_whole_tile_loop = !general;
    return policy;
  }

  static constexpr void adjust(Policy& policy, Pass pass, int head_dim, bool is_fp16) {
    // These come within a few registers of a third wave.
    if (loop_of(pass) == Pass::kForward && policy.interleaves && head_dim == 64 && !is_fp16) {
      policy.read_ahead = 2;
      policy.carry_loads = 1;
      policy.waves_per_simd = 3;
    }
  }
};

}  // namespace flash
