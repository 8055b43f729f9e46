// What CDNA 2 and 3 share: MFMA 32x32x8, 64 KB of LDS, 512 registers a lane.
#pragma once

#include <arch/isa/amdgcn.h>

#include "arch/lds/staged_tile.h"
#include "arch/mma/mfma.h"
#include "base/policy.h"

namespace flash {

struct Mfma32x32x8 : Mfma {
  static FLASH_INLINE float fusing_one() { return MixedPairs::fusing_one(); }

  template <class C, Reading kReading>
  using StreamedTile = StagedTile<Mfma32x32x8, C, kReading>;

  // Two instructions, each over half of every lane's chunk.
  static constexpr int kInstructionsPerProduct = 2;

  template <class T>
  static FLASH_INLINE Accumulator multiply_add(T, Operand owned, Fragment streamed,
                                               Accumulator sums, int half) {
    const u32x2 a = {streamed[2 * half], streamed[2 * half + 1]};
    const u32x2 b = {owned[2 * half], owned[2 * half + 1]};
    if constexpr (kSame<T, fp16>) {
      return __builtin_amdgcn_mfma_f32_32x32x8f16(bit_cast<f16x4>(a), bit_cast<f16x4>(b), sums, 0,
                                                  0, 0);
    } else {
      return __builtin_amdgcn_mfma_f32_32x32x8bf16_1k(bit_cast<i16x4>(a), bit_cast<i16x4>(b), sums,
                                                      0, 0, 0);
    }
  }

  static constexpr void adjust(Policy& policy, Pass pass, int head_dim, bool) {
    // With half the waves, it takes two blocks to fill a compute unit, and both must fit its LDS.
    if (pass == Pass::kSparseForward && head_dim == 128) {
      policy.tile_rows = policy.step_rows = 32;
      policy.read_ahead = 3;
    }
    if (pass == Pass::kSparseDkv && head_dim == 64) policy.read_ahead = 3;
  }

  static constexpr Policy policy(Pass pass, int head_dim, bool general) {
    if (head_dim > kWidestOrdinaryHead) {
      Policy policy = in_turns(4, wide_team(pass), 32, 1);
      policy.interleaves = policy.has_whole_tile_loop = pass == Pass::kForward && !general;
      policy.read_ahead = 4;
      policy.score_input = policy.dp_input = Placement::kAccumulators;
      policy.fetches_early = pass == Pass::kDecode;
      return policy;
    }
    if (pass == Pass::kOneWaveDecode) {
      return {.waves = 1, .tile_rows = 32, .buffers = 1, .waves_per_simd = 2};
    }
    if (pass == Pass::kDecode) {
      return {.waves = 4,
              .tile_rows = head_dim <= 64 ? 64 : 32,
              .step_rows = 32,
              .buffers = 1,
              .waves_per_simd = head_dim <= 128 ? 2 : 1};
    }
    // At head dim 32 the dQ kernel has far more vector work than its products could hide.
    const bool interleaves = !general && (head_dim > 32 || pass != Pass::kDq);
    const bool prefetches = general && head_dim <= 128 && pass != Pass::kDbias;
    if (pass == Pass::kForward) {
      return {.waves = head_dim == 128 || head_dim == 192 ? 8 : 4,
              .tile_rows = head_dim <= 192 ? 64 : 32,
              .buffers = 1,
              .read_ahead = head_dim == 192 ? 1 : 2,
              .has_whole_tile_loop = interleaves || prefetches,
              .interleaves = interleaves,
              .carry_loads = head_dim == 192 ? 1 : 4,
              .waves_per_simd = head_dim <= 192 ? 2 : 1};
    }
    return {.waves = 4,
            .tile_rows = 32,
            .buffers = head_dim == 128 && pass == Pass::kDq ? 2 : 1,
            .slices = head_dim == 256 ? 2 : 1,
            .score_input = backward_placement(head_dim),
            .dp_input = backward_placement(head_dim),
            .has_whole_tile_loop = interleaves || prefetches,
            .interleaves = interleaves || (prefetches && head_dim > 32),
            .waves_per_simd = head_dim <= 64 ? 2 : 1};
  }
};

}  // namespace flash
