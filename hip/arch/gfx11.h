// RDNA 3 and 3.5: WMMA 16x16x16 in waves of 32, 64 KB of LDS, 256 registers a lane.
//
// Owned rows are the B operand, so lanes l and l + 16 share owned row l. Both halves of a wave
// must hold the whole of A and B, which makes an operand twice the size of its packed form.
#pragma once

#include <arch/isa/amdgcn.h>

#include "arch/lds/staged_tile.h"
#include "arch/mma/wmma.h"
#include "base/policy.h"

namespace flash {

struct Arch : Wmma {
  static constexpr int kWaveSize = 32;
  static constexpr int kRounds = 1;
  static constexpr int kMatrixRows = 16;
  static constexpr int kMatrixColumns = 16;
  static constexpr int kLanesPerRow = 2;
  static constexpr int kLanesBetweenRows = 1;
  static constexpr int kXcds = 1;
  static constexpr bool kFlushesSubnormals = false;

  using Accumulator = f32x8;
  using Operand = u32x8;
  using Fragment = u32x8;

  template <class C, Reading kReading>
  using StreamedTile = StagedTile<Arch, C, kReading>;

  static FLASH_INLINE int lane() { return thread_index() % kWaveSize; }
  static FLASH_INLINE int first_row() { return lane() % 16; }
  static FLASH_INLINE int chunk_in_strip() { return lane() / 16; }

  // Result e of a lane comes from row 2 * e + lane / 16 of A. With A's rows interleaved, it is
  // column 8 * (lane / 16) + e: a whole chunk.
  static constexpr int row_of_a(int column) {
    return (column & ~15) | (column & 7) << 1 | (column & 8) >> 3;
  }

  static FLASH_INLINE Operand operand(const Chunk* rows) {
    const bool holds_first = chunk_in_strip() == 0;
    Operand whole;
    FLASH_FOR(i, 4) {
      const u32 own = rows[0][i], other = from_other_half(own);
      whole[i] = holds_first ? own : other;
      whole[4 + i] = holds_first ? other : own;
    }
    return whole;
  }

  static FLASH_INLINE Fragment read_fragment(Lds origin, auto row_offset) {
    return join(origin + row_offset(lane() % 16), kChunkBytes);
  }

  static FLASH_INLINE void store_to_lds(Lds lds, const Chunk* rows) {
    lds_store(lds + lane() * kChunkBytes, rows[0]);
  }

  static FLASH_INLINE Operand load_from_lds(Lds lds) {
    return join(lds + lane() % 16 * kChunkBytes, 16 * kChunkBytes);
  }

  static FLASH_INLINE Accumulator in_chunks(Accumulator sums) { return sums; }

  static FLASH_INLINE Accumulator multiply_add(fp16, Operand owned, Fragment streamed,
                                               Accumulator sums) {
    return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(bit_cast<f16x16>(streamed),
                                                      bit_cast<f16x16>(owned), sums);
  }

  static FLASH_INLINE Accumulator multiply_add(bf16, Operand owned, Fragment streamed,
                                               Accumulator sums) {
    return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(bit_cast<i16x16>(streamed),
                                                       bit_cast<i16x16>(owned), sums);
  }

  static constexpr Policy policy(Pass pass, int head_dim, bool general) {
    if (head_dim > kWidestOrdinaryHead) {
      Policy policy = in_turns(16, pass == Pass::kForward || pass == Pass::kDecode ? 4 : 8, 16, 4);
      if (pass == Pass::kDbias) policy.score_input = policy.dp_input = Placement::kPacked;
      return policy;
    }
    Policy policy = sizes(pass, head_dim, general);
    // Elsewhere a second loop costs more registers than its branches cost time.
    const bool is_common_forward = pass == Pass::kForward && (head_dim == 64 || head_dim == 128);
    policy.has_whole_tile_loop = !general && (is_common_forward || pass == Pass::kDkv);
    return policy;
  }

  static constexpr void adjust(Policy& policy, Pass pass, int head_dim, bool is_fp16) {
    if (pass != Pass::kSparseDq || head_dim != 128) return;
    // That keeps the search of the lists out of the main loop.
    policy.has_whole_tile_loop = true;
    if (is_fp16) policy.tile_rows = 16;
  }

  static constexpr Policy sizes(Pass pass, int head_dim, bool general) {
    if (pass == Pass::kOneWaveDecode) {
      return {.waves = 1,
              .tile_rows = 16,
              .buffers = 1,
              .fetches_early = head_dim <= 64,
              .read_ahead = 1,
              .waves_per_simd = 2};
    }
    if (pass == Pass::kDecode) {
      return {.waves = 4,
              .tile_rows = head_dim <= 128 ? 32 : 16,
              .buffers = 1,
              .score_input = head_dim <= 128 ? Placement::kOperands : Placement::kLds,
              .read_ahead = 1,
              .waves_per_simd = 2};
    }
    if (pass == Pass::kForward) {
      if (head_dim <= 64) {
        return {.waves = 4,
                .stacked = general && head_dim == 64 ? 1 : 2,
                .tile_rows = 32,
                .buffers = 2,
                .waves_per_simd = 4};
      }
      if (head_dim == 128) return {.waves = 8, .tile_rows = 32, .buffers = 2, .waves_per_simd = 4};
      if (general) {
        return {.waves = 4,
                .tile_rows = 16,
                .buffers = 1,
                .score_input = Placement::kLds,
                .read_ahead = 1,
                .waves_per_simd = 2};
      }
      return {.waves = 8,
              .tile_rows = 16,
              .buffers = 2,
              .score_input = Placement::kPacked,
              .read_ahead = 0,
              .carry_loads = 1,
              .waves_per_simd = 4};
    }
    if (head_dim <= 64) {
      return {.waves = 8, .tile_rows = 32, .step_rows = 16, .buffers = 2, .waves_per_simd = 4};
    }
    // The two accumulators fill half the registers, and two inputs as operands would fill the rest.
    // They are kept in LDS, since unpacking an input into operands at each use takes more vector
    // instructions than all of softmax.
    if (head_dim == 128 && (!general || pass == Pass::kDq)) {
      return {.waves = 4,
              .tile_rows = pass == Pass::kDq && !general ? 32 : 16,
              .step_rows = 16,
              .buffers = 1,
              .score_input = Placement::kLds,
              .dp_input = Placement::kLds,
              .waves_per_simd = 2};
    }
    return {.waves = head_dim == 128 ? 8 : 4,
            .tile_rows = 16,
            .buffers = 1,
            .fetches_early = head_dim != 192 || !general || pass != Pass::kDq,
            .slices = head_dim == 128   ? 1
                      : head_dim == 192 ? 2
                                        : 4,
            .score_input = Placement::kPacked,
            .dp_input = Placement::kLds,
            .read_ahead = 1,
            .waves_per_simd = 2};
  }

 private:
  static FLASH_INLINE u32x8 join(Lds first, int bytes_to_second) {
    const Chunk a = lds_load<Chunk>(first), b = lds_load<Chunk>(first + bytes_to_second);
    return u32x8{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
  }
};

}  // namespace flash
