// NVIDIA, from Ampere on: mma.sync m16n8k16 in warps of 32, 255 registers a lane.
//
// Owned rows are the A operand, and lane 4g + t holds values of rows g and g + 8. One
// `multiply_add` covers the columns of four instructions, so that a lane gets a whole chunk of each
// of its rows.
#pragma once

#include <arch/isa/ptx.h>

#include "arch/lds/async_tile.h"
#include "base/policy.h"

namespace flash {

struct Arch {
  static constexpr int kWaveSize = 32;
  static constexpr int kRounds = 1;
  static constexpr int kMatrixRows = 16;
  static constexpr int kMatrixColumns = 32;
  static constexpr int kLanesPerRow = 4;
  static constexpr int kLanesBetweenRows = 4;
  static constexpr int kXcds = 1;
  static constexpr bool kFlushesSubnormals = false;

  using Accumulator = f32x16;
  using Fragment = QuarteredFragment;
  // A for two instructions, each over half of every lane's chunk.
  struct Operand {
    u32x4 halves[2];
  };

  static constexpr bool kLoadsStraightIntoLds = true;
  template <class C, Reading>
  using StreamedTile = AsyncTile<C>;

  static FLASH_INLINE int lane() { return thread_index() % kWaveSize; }
  static FLASH_INLINE int first_row() { return lane() / 4; }
  static FLASH_INLINE int chunk_in_strip() { return lane() % 4; }

  static FLASH_INLINE Operand operand(const Chunk* rows) {
    const Chunk upper = rows[0], lower = rows[1];
    return {{u32x4{upper[0], lower[0], upper[1], lower[1]},
             u32x4{upper[2], lower[2], upper[3], lower[3]}}};
  }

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
      const f32x4 c = {sums[2 * j], sums[2 * j + 1], sums[8 + 2 * j], sums[9 + 2 * j]};
      const f32x4 d = mma_16x8x16(type, owned.halves[half], b, c);
      FLASH_FOR(e, 4) sums[e / 2 * 8 + 2 * j + e % 2] = d[e];
    }
    return sums;
  }

  // ldmatrix cannot reorder a row's elements, so after a product by columns, pair j of lane t is
  // pair t of chunk j. Two rounds of swaps transpose that.
  static FLASH_INLINE Accumulator in_chunks(Accumulator sums) {
    FLASH_FOR(round, 2) FLASH_FOR(low, 16) {
      const int mask = 1 << round, high = low + 2 * mask;
      if (low & 2 * mask) continue;
      const bool sends_low = lane() & mask;
      const float received = shuffle_xor(sends_low ? sums[low] : sums[high], mask);
      sums[low] = sends_low ? received : sums[low];
      sums[high] = sends_low ? sums[high] : received;
    }
    return sums;
  }

  template <class Combine>
  static FLASH_INLINE float across_row(float value, Combine combine) {
    value = combine(value, shuffle_xor(value, 1));
    return combine(value, shuffle_xor(value, 2));
  }

  static FLASH_INLINE float widen(fp16, u32 pair, int index) { return f16_of_pair(pair, index); }
  static FLASH_INLINE float widen(bf16, u32 pair, int index) { return bf16_of_pair(pair, index); }
  static FLASH_INLINE u32 round(fp16, float first, float second) { return f16_pair(first, second); }
  static FLASH_INLINE u32 round(bf16, float first, float second) {
    return bf16_pair(first, second);
  }

  template <class T>
  static FLASH_INLINE float add(T type, u32 pair, float sum) {
    return sum + widen(type, pair, 0) + widen(type, pair, 1);
  }

  // With `stacked` at 1, a warp reads 256 bytes of LDS per instruction, which would hold an H100 to
  // half its peak. So it is 2 wherever ptxas then does not spill.
  static constexpr Policy policy(Pass pass, int head_dim, bool general) {
    Policy policy = {.waves = 4,
                     .tile_rows = 32,
                     .buffers = 2,
                     .read_ahead = 1,
                     .has_whole_tile_loop = !general && (head_dim < 128 || pass == Pass::kDq),
                     .recomputes_work = true,
                     .waves_per_simd = 2};
    if (pass == Pass::kDecode) {
      if (head_dim <= 64) policy.tile_rows = 64;
      if (head_dim > 128) policy.score_input = Placement::kLds;
      policy.step_rows = 32;
      return policy;
    }
    if (pass == Pass::kForward) {
      if (head_dim >= 128) policy.score_input = Placement::kLds;
      if (head_dim <= 128) policy.stacked = 2;
      if (head_dim <= 128) policy.tile_rows = 64;
      if (head_dim == 32) policy.step_rows = 64;
      return policy;
    }
    if (head_dim == 32 && !general) policy.stacked = 2;
    if (head_dim == 128 && general && pass == Pass::kDkv) {
      policy.slices = 2;
      policy.dp_input = Placement::kLds;
      return policy;
    }
    if (head_dim == 128) policy.score_input = Placement::kLds;
    if (head_dim >= 128) policy.dp_input = Placement::kLds;
    if (head_dim == 128 && general && pass == Pass::kDq) policy.read_ahead = 0;
    if (head_dim > 128) policy.slices = 4;
    return policy;
  }

 private:
  static FLASH_INLINE Lds half_in_lds(Lds lds, int half) {
    return lds + lane() * kChunkBytes + half * kWaveSize * kChunkBytes;
  }
};

}  // namespace flash
