// A streamed tile that gfx950 loads straight into LDS. One copy of it is read both by rows and by
// columns.
//
// It is stored in panels of 16 rows by 32 columns, each of which a wave loads with one instruction.
// Four rows of a panel cover all 64 banks, which suits the transposing read. The order of a row's
// chunks is swizzled by its group of four, so that one chunk of each of 16 rows covers all banks
// too.
#pragma once

#include <arch/isa/amdgcn.h>

#include "arch/lds/streamed_tile.h"

namespace flash {

template <class Layout, class C>
class DirectTile {
  static constexpr int kPanelRows = 16;
  static constexpr int kPanelColumns = 32;
  static constexpr int kPanelPitch = kPanelColumns * kElementBytes;
  static constexpr int kPanelBytes = kPanelRows * kPanelPitch;
  static constexpr int kPanelsAcross = C::kHeadDim / kPanelColumns;
  static constexpr int kPanels = C::kTileRows / kPanelRows * kPanelsAcross;
  static constexpr int kWavePanels = kPanels / C::kWaves;
  static_assert(kWavePanels * C::kWaves == kPanels);

 public:
  static constexpr int kBytes = kPanels * kPanelBytes;

  FLASH_INLINE DirectTile(u32 row_stride, int head_dim, int slice_begin)
      : first_panel_(wave_index() * kWavePanels) {
    FLASH_FOR(i, kWavePanels) {
      const auto [row, column] = place(i);
      offsets_[i] = column < head_dim ? row * row_stride + column * kElementBytes : kOutside;
    }
    const int lane = Layout::lane();
    FLASH_FOR(half, 2) {
      const int column = half * kPanelColumns / 2 + lane / 32 * kChunk;
      by_rows_[half] = materialised(panel_offset(0, C::kTeam > 1 ? slice_begin : 0) +
                                    offset(Layout::row_of_a(lane % 32), column));
      const int row = lane / 32 * kChunk + half * 4 + lane % 16 / 4;
      const int quad = Layout::row_of_a(lane % 32 / 16 * 16 + lane % 4 * 4);
      by_columns_[half] = materialised(panel_offset(0, slice_begin) + offset(row, quad));
    }
  }

  FLASH_INLINE void fetch(Buffer rows, Lds tile, auto is_due) const {
    static_assert(C::kBuffers == 2, "or this would overwrite the tile being read");
    FLASH_FOR(i, kWavePanels) {
      if (is_due(i, kWavePanels))
        copy_to_lds_async(rows, offsets_[i], tile + (first_panel_ + i) * kPanelBytes);
    }
  }

  FLASH_INLINE void commit(Lds) const { wait_for_async_copies(); }

  // A thread's share of the tile, for a caller that loads it itself.
  static constexpr int kShare = kWavePanels;
  FLASH_INLINE Place place(int i) const {
    const int panel = first_panel_ + i;
    const int row = panel / kPanelsAcross * kPanelRows + Layout::lane() / 4;
    return {row, panel % kPanelsAcross * kPanelColumns + swizzle(row, Layout::lane() % 4) * kChunk};
  }

  FLASH_INLINE void write(Lds tile, const Chunk* share) const {
    const Lds first = tile + first_panel_ * kPanelBytes + Layout::lane() * kChunkBytes;
    FLASH_FOR(i, kShare) lds_store(first + i * kPanelBytes, share[i]);
  }

  // Rows from `row` on, for a sum over the strip at `column`.
  FLASH_INLINE Chunk by_rows(Lds tile, int row, int column) const {
    const int half = column % kPanelColumns / (kPanelColumns / 2);
    return lds_load<Chunk>(tile + by_rows_[half] + panel_offset(row, column));
  }

  // The slice's columns from `column` on, for a sum over the strip at `row`.
  FLASH_INLINE Chunk by_columns(Lds tile, int row, int column) const {
    const auto read = [&](int half) {
      return lds_load_transposed(tile + by_columns_[half] + panel_offset(row, column));
    };
    const u32x2 upper = read(0), lower = read(1);
    return Chunk{upper[0], upper[1], lower[0], lower[1]};
  }

 private:
  static constexpr int swizzle(int row, int chunk) { return chunk ^ (row / 4 % 4); }

  static constexpr int panel_offset(int row, int column) {
    return (row / kPanelRows * kPanelsAcross + column / kPanelColumns) * kPanelBytes;
  }

  // For a column of the first panels.
  static constexpr int offset(int row, int column) {
    return panel_offset(row, 0) + row % kPanelRows * kPanelPitch +
           swizzle(row, column / kChunk) * kChunkBytes + column % kChunk * kElementBytes;
  }

  int first_panel_;
  u32 offsets_[kWavePanels];
  // The lane's offsets in a panel: by rows for each half of its columns, and by columns for each
  // half of a fragment's rows.
  int by_rows_[2], by_columns_[2];
};

}  // namespace flash
