// NVIDIA, from Ampere on: mma.sync m16n8k16. One `multiply_add` is eight of these instructions.
#pragma once

#include "arch/lds/async_tile.h"
#include "arch/mma/layout_16x8.h"

namespace flash {

struct Arch : Layout16x8 {
  using Fragment = QuarteredFragment;
  template <class C, Reading>
  using StreamedTile = AsyncTile<C>;

  static FLASH_INLINE void store_to_lds(Lds lds, const Chunk* rows) {
    FLASH_FOR(half, 2) lds_store(half_in_lds(lds, half), operand(rows).halves[half]);
  }

  static FLASH_INLINE Operand load_from_lds(Lds lds) {
    return {{lds_load<u32x4>(half_in_lds(lds, 0)), lds_load<u32x4>(half_in_lds(lds, 1))}};
  }

  template <class T>
  static FLASH_INLINE Accumulator multiply_add(T type, Operand owned, Fragment streamed,
                                               Accumulator sums) {
    FLASH_FOR(j, 4) FLASH_FOR(half, 2) {
      const u32x2 b = {streamed.quarters[j][2 * half], streamed.quarters[j][2 * half + 1]};
      f32x4 c;
      FLASH_FOR(e, 4) c[e] = sums[element_of(j, e)];
      const f32x4 d = mma_16x8x16(type, owned.halves[half], b, c);
      FLASH_FOR(e, 4) sums[element_of(j, e)] = d[e];
    }
    return sums;
  }

  // With `stacked` at 1, a warp reads 256 bytes of LDS per instruction, which would hold an H100 to
  // half its peak. So it is 2 wherever ptxas then does not spill.
  static constexpr Policy policy(Pass pass, int head_dim, bool general) {
    if (head_dim > kWidestOrdinaryHead) {
      Policy policy = in_turns(8, pass == Pass::kForward || pass == Pass::kDecode ? 4 : 8, 32, 2);
      policy.score_input = Placement::kLds;
      if (policy.team == 8) {
        policy.dp_input = Placement::kLds;
        policy.shares_additions = true;
      }
      if (pass == Pass::kDbias) policy.read_ahead = 0;
      policy.recomputes_work = true;
      return policy;
    }
    Policy policy = {.waves = 4,
                     .tile_rows = 32,
                     .buffers = 2,
                     .read_ahead = 1,
                     .has_whole_tile_loop = !general && (head_dim < 128 || pass == Pass::kDq),
                     .carry_loads = 1,
                     .recomputes_work = true,
                     .waves_per_simd = 2};
    if (pass == Pass::kOneWaveDecode) {
      policy.waves = policy.buffers = 1;
      policy.fetches_early = false;
      return policy;
    }
    if (pass == Pass::kDecode) {
      if (head_dim <= 64) policy.tile_rows = 64;
      if (head_dim >= 128) policy.score_input = Placement::kLds;
      policy.step_rows = 32;
      return policy;
    }
    if (pass == Pass::kForward) {
      if (head_dim >= 128) policy.score_input = Placement::kLds;
      // At 128, a general kernel has no registers for a second matrix of rows beside its route.
      if (head_dim == 128 && general)
        policy.waves = 8;
      else if (head_dim <= 128)
        policy.stacked = 2;
      if (head_dim <= 64) policy.tile_rows = 64;
      if (head_dim == 32) policy.step_rows = 64;
      return policy;
    }
    if (head_dim == 32 && !general) policy.stacked = 2;
    if (head_dim == 128 && general && pass == Pass::kDkv) {
      policy.slices = 2;
      policy.dp_input = Placement::kLds;
      return policy;
    }
    if (head_dim == 128 || head_dim == 192) policy.score_input = Placement::kLds;
    // At 192, both inputs in LDS would leave an A100 room for only one block.
    if (head_dim >= 128 && head_dim != 192) policy.dp_input = Placement::kLds;
    if (head_dim == 128 && general && pass == Pass::kDq) policy.read_ahead = 0;
    if (head_dim > 128) policy.slices = head_dim == 192 ? 2 : 4;
    return policy;
  }

  static constexpr void adjust(Policy& policy, Pass pass, int head_dim, bool is_fp16) {
    // Otherwise ptxas spills a few registers of these for sm_90.
    if (!is_fp16 || head_dim != 128) return;
    if (pass == Pass::kSparseDq) policy.read_ahead = 0;
    if (pass == Pass::kSparseDkv || pass == Pass::kBandDkv) policy.read_ahead = 2;
  }

 private:
  static FLASH_INLINE Lds half_in_lds(Lds lds, int half) {
    return lds + lane() * kChunkBytes + half * kWaveSize * kChunkBytes;
  }
};

}  // namespace flash
