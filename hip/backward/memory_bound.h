// The policy of the five-product pass's prepare and dQ kernels.
#pragma once

#include "tile/config.h"

namespace flash {

template <class Family>
constexpr Policy memory_bound_policy(Pass pass, int head_dim, bool is_fp16) {
  constexpr int kBuffers = requires { Family::kLoadsStraightIntoLds; } ? 2 : 1;
  constexpr bool kIsWave64 = Family::kWaveSize == 64;
  constexpr bool kHalvesRegisters = requires { Family::kHasSeparateAgprs; };
  const bool recomputes_work = Family::policy(Pass::kDq, head_dim, false).recomputes_work;
  if (pass == Pass::kPrepare && head_dim > kWidestOrdinaryHead) {
    // Its scores must have the bits of the others, and so it needs their teams.
    Policy policy = Family::policy(Pass::kDq, head_dim, false);
    policy.interleaves = policy.has_whole_tile_loop = false;
    return policy;
  }
  if (pass == Pass::kPrepare) {
    constexpr Placement kInputs = kHasAsyncProducts ? Placement::kOperands : Placement::kPacked;
    // Only one key is wanted, so the tile is the smallest that all threads can share.
    return {.waves = 4,
            .tile_rows = head_dim == 32    ? 64
                         : head_dim <= 128 ? 32
                                           : Family::kMatrixColumns,
            .step_rows = Family::kMatrixColumns,
            .buffers = kBuffers,
            .score_input = kInputs,
            .dp_input = kInputs,
            .read_ahead = 1,
            .recomputes_work = recomputes_work,
            .waves_per_simd = 1};
  }
  // A block owns one tile of a band, and holds two sums as wide as its slice: dQ, and the sample
  // for the reference key. Where that leaves the registers, longer tiles keep more dS in flight.
  const int stacked = head_dim == 32 ? 32 / Family::kMatrixRows : 1;
  const bool has_room = head_dim <= 64 || (head_dim == 128 && (!is_fp16 || kBuffers == 2));
  // With slices of 128, ptxas spills a few registers of NVIDIA's widest kernel in bf16.
  const int slice_dim = recomputes_work && head_dim > kWidestOrdinaryHead && !is_fp16 ? 64 : 128;
  const int hopper_rows = head_dim == 64 ? 128 : is_fp16 ? 64 : 96;
  return {.waves = 128 / (stacked * Family::kMatrixRows),
          .stacked = stacked,
          .tile_rows = kHasAsyncProducts       ? hopper_rows
                       : kIsWave64 && has_room ? 64
                                               : 32,
          .step_rows = 32,
          .buffers = kBuffers,
          .slices = ceil_div(head_dim, slice_dim),
          .read_ahead = kIsWave64 ? 2 : 1,
          .has_whole_tile_loop = !recomputes_work || kHasAsyncProducts,
          .recomputes_work = recomputes_work,
          .steps_per_sample = kIsWave64 ? 32 : 4,
          .waves_per_simd = kHalvesRegisters && head_dim > 64 ? 1 : 2};
}

}  // namespace flash
