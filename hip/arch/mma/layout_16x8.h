// The lane layout of NVIDIA's tensor cores, in warps of 32 with 255 registers a lane.
//
// Owned rows are the A operand, and lane 4g + t holds values of rows g and g + 8. An Accumulator
// covers four groups of 8 columns, so that a lane gets a whole chunk of each of its rows.
#pragma once

#include <arch/isa/ptx.h>

#include "base/policy.h"

namespace flash {

struct Layout16x8 {
  static constexpr int kWaveSize = 32;
  static constexpr int kRounds = 1;
  static constexpr int kMatrixRows = 16;
  static constexpr int kMatrixColumns = 32;
  static constexpr int kLanesPerRow = 4;
  static constexpr int kLanesBetweenRows = 4;
  static constexpr int kXcds = 1;
  static constexpr bool kFlushesSubnormals = false;
  static constexpr bool kLongSumsDrift = true;
  static constexpr bool kLoadsStraightIntoLds = true;

  using Accumulator = f32x16;
  // A for two instructions, each over half of every lane's chunk.
  struct Operand {
    u32x4 halves[2];
  };

  static FLASH_INLINE int lane() { return thread_index() % kWaveSize; }
  static FLASH_INLINE int first_row() { return lane() / 4; }
  static FLASH_INLINE int chunk_in_strip() { return lane() % 4; }

  // Where an Accumulator has result `e` of the instructions' j-th group of columns.
  static constexpr int element_of(int j, int e) { return e / 2 * 8 + 2 * j + e % 2; }

  static FLASH_INLINE Operand operand(const Chunk* rows) {
    const Chunk upper = rows[0], lower = rows[1];
    return {{u32x4{upper[0], lower[0], upper[1], lower[1]},
             u32x4{upper[2], lower[2], upper[3], lower[3]}}};
  }

  // No instruction can reorder a row's elements as it reads them from LDS. So after a product by
  // columns, pair j of lane t is pair t of chunk j.
  static FLASH_INLINE Accumulator in_chunks(Accumulator sums) {
    FLASH_FOR(row, 2) FLASH_FOR(e, 2) {
      f32x4 values;
      FLASH_FOR(j, 4) values[j] = sums[element_of(j, 2 * row + e)];
      values = transposed_in_quad(values);
      FLASH_FOR(j, 4) sums[element_of(j, 2 * row + e)] = values[j];
    }
    return sums;
  }

  // Among the four lanes of a row, word j of lane t becomes word t of lane j, in two rounds of
  // swaps.
  static FLASH_INLINE f32x4 transposed_in_quad(f32x4 words) {
    FLASH_FOR(round, 2) FLASH_FOR(low, 4) {
      const int mask = 1 << round, high = low + mask;
      if (low & mask) continue;
      const bool sends_low = lane() & mask;
      const float received = shuffle_xor(sends_low ? words[low] : words[high], mask);
      words[low] = sends_low ? received : words[low];
      words[high] = sends_low ? words[high] : received;
    }
    return words;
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

  static FLASH_INLINE void start_rounding(auto, float) {}
  static constexpr bool adds_by_dot_product(auto) { return false; }

  template <class T>
  static FLASH_INLINE float add(T type, u32 pair, float sum) {
    return sum + widen(type, pair, 0) + widen(type, pair, 1);
  }
};

}  // namespace flash
