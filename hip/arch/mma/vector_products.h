// Matrix products on the vector unit, for chips or dtypes without matrix instructions. Include the
// header from isa/ first.
//
// Four neighbouring lanes share an owned row. Each lane holds values of `stacked` rows, all of
// which use every word that it reads from LDS. A lane's results need the chunks of all four lanes,
// so a product takes four rounds, and in each one lane broadcasts its chunks to the others. The
// rounds are a real loop, which keeps the code within the instruction cache.
#pragma once

#include "arch/lds/staged_tile.h"
#include "base/policy.h"

namespace flash {

// WordMath::multiply_add(type, a, b, sum) adds the products of the elements in two words.
template <class WordMath>
struct VectorProducts : WordMath {
  static constexpr int kWaveSize = kLanesPerWave;
  static constexpr int kLanesPerRow = 4;
  static constexpr int kLanesBetweenRows = kLanesPerRow;
  static constexpr int kRounds = kLanesPerRow;
  static constexpr int kMatrixRows = kWaveSize / kLanesPerRow;
  static constexpr int kMatrixColumns = 16;
  static constexpr int kXcds = 1;
  static constexpr bool kFlushesSubnormals = false;

  using Accumulator = f32x4;
  using Operand = Chunk;
  // One round's terms for each of the lane's results.
  struct Fragment {
    Chunk columns[4];
  };

  template <class C, Reading kReading>
  using StreamedTile = StagedTile<VectorProducts, C, kReading>;

  static FLASH_INLINE int lane() { return thread_index() % kWaveSize; }
  static FLASH_INLINE int first_row() { return lane() / kLanesPerRow; }
  static FLASH_INLINE int chunk_in_strip() { return lane() % kLanesPerRow; }

  // Interleaves a strip's chunks, so that the four lanes read neighbouring rows, and so different
  // banks.
  static constexpr int row_of_a(int column) {
    constexpr u32 kStrip = kLanesPerRow * kChunk;
    const u32 in_strip = column % kStrip;
    return column - in_strip + in_strip % kChunk * kLanesPerRow + in_strip / kChunk;
  }

  static FLASH_INLINE Operand operand(const Chunk* rows) { return rows[0]; }

  static FLASH_INLINE Operand in_round(Operand own, int round) { return from_quad(own, round); }

  static FLASH_INLINE Fragment read_fragment(Lds origin, auto row_offset) {
    const Lds first = origin + row_offset(chunk_in_strip());
    Fragment fragment;
    FLASH_FOR(i, 4) fragment.columns[i] = lds_load<Chunk>(first + row_offset(i * kLanesPerRow));
    return fragment;
  }

  static FLASH_INLINE Accumulator in_chunks(Accumulator sums) { return sums; }

  template <class T>
  static FLASH_INLINE Accumulator multiply_add(T type, Operand owned, Fragment streamed,
                                               Accumulator sums) {
    FLASH_FOR(word, 4) FLASH_FOR(i, 4) {
      sums[i] = WordMath::multiply_add(type, owned[word], streamed.columns[i][word], sums[i]);
    }
    return sums;
  }

  template <class Combine>
  static FLASH_INLINE float across_row(float value, Combine combine) {
    value = combine(value, shuffle_xor(value, 1));
    return combine(value, shuffle_xor(value, 2));
  }

  static constexpr Policy policy(Pass pass, int head_dim, bool general) {
    constexpr bool kIsFp32 = kWordElements == 1;
    if (head_dim > kWidestOrdinaryHead) {
      Policy policy = in_turns(256 / kWaveSize, 4, kLanesPerRow * kChunk, 1);
      policy.recomputes_work = kIsFp32 && pass == Pass::kForward;
      return policy;
    }
    Policy policy = {.waves = 256 / kWaveSize,
                     .tile_rows = kLanesPerRow * kChunk,
                     .buffers = head_dim <= 64 ? 2 : 1,
                     .read_ahead = 1,
                     .waves_per_simd = 1};
    if (head_dim > 128) policy.carry_loads = 1;
    if (pass == Pass::kDecode) {
      // On RDNA 2, the widest tile of fp8 would spill while it waits to be widened.
      policy.fetches_early = head_dim <= 128 || kIsFp32 || kWaveSize == 64;
      return policy;
    }
    if (pass == Pass::kForward) {
      policy.stacked = head_dim <= 128 ? 2 : 1;
      return policy;
    }
    // Above these sizes, two rows a lane would spill.
    const int widest_stacked = pass == Pass::kDbias ? 0 : general ? 32 : 64;
    policy.stacked = head_dim <= widest_stacked ? 2 : 1;
    if (head_dim == 64 && !general) policy.read_ahead = 0;
    if (head_dim > 128) {
      policy.fetches_early = false;
      policy.read_ahead = kIsFp32 ? 0 : 1;
      if (pass != Pass::kDbias) policy.slices = kIsFp32 ? 4 : 2;
    }
    return policy;
  }
};

}  // namespace flash
