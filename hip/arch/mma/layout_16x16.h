// The lane layout of 16x16 matrix instructions that give each lane consecutive results.
//
// Owned rows are the B operand, so lanes 16 apart share an owned row. A lane supplies one chunk of
// the terms, and gets whole chunks of the results. So a product's result is the next product's
// operand without any shuffle.
#pragma once

#include <arch/isa/amdgcn.h>

#include "arch/lds/staged_tile.h"
#include "base/policy.h"

namespace flash {

template <class WordMath>
struct Layout16x16 : WordMath {
  static constexpr int kWaveSize = kLanesPerWave;
  static constexpr int kMatrixRows = 16;
  static constexpr int kMatrixColumns = 16;
  static constexpr int kLanesPerRow = kWaveSize / kMatrixRows;
  static constexpr int kLanesBetweenRows = 1;
  static constexpr int kRounds = 1;
  static constexpr bool kFlushesSubnormals = false;

  using Operand = Chunk;
  using Fragment = Chunk;

  template <class C, Reading kReading>
  using StreamedTile = StagedTile<Layout16x16, C, kReading>;

  static FLASH_INLINE int lane() { return thread_index() % kWaveSize; }
  static FLASH_INLINE int first_row() { return lane() % 16; }
  static FLASH_INLINE int chunk_in_strip() { return lane() / 16; }

  static constexpr int row_of_a(int column) { return column; }

  static FLASH_INLINE Operand operand(const Chunk* rows) { return rows[0]; }

  static FLASH_INLINE Fragment read_fragment(Lds origin, auto row_offset) {
    return lds_load<Chunk>(origin + (row_offset(lane() % 16) + lane() / 16 * kChunkBytes));
  }

  template <class Accumulator>
  static FLASH_INLINE Accumulator in_chunks(Accumulator sums) {
    return sums;
  }
};

}  // namespace flash
