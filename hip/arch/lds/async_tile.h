// A streamed tile that NVIDIA's cp.async loads straight into LDS. One copy of it is read both by
// rows and by columns.
//
// It is stored in panels of 32 columns, so two consecutive rows of a panel cover all 32 banks. A
// read by rows takes two such rows at a time. A read by columns takes two rows from each group of
// eight, so the order of a row's chunks is swizzled by its group.
#pragma once

#include <arch/isa/ptx.h>

#include "arch/lds/streamed_tile.h"

namespace flash {

// 32 by 32 elements of B. Quarter j holds the lane's chunk of depth for the j-th instruction
// across.
struct QuarteredFragment {
  Chunk quarters[4];
};

template <class C>
class AsyncTile {
  static constexpr int kPanelColumns = 32;
  static constexpr int kPanelPitch = kPanelColumns * kElementBytes;
  // A row of padding, so that a row's first 128 bytes are written to different banks.
  static constexpr int kPanelBytes = (C::kTileRows + 1) * kPanelPitch;

  static constexpr int kRowChunks = C::kHeadDim / kChunk;
  // Eight threads load a cache line of a row, and go on along it and down the tile.
  static constexpr int kThreadsAcross = min(kRowChunks, 8);
  static constexpr int kThreadsDown = C::kThreads / kThreadsAcross;
  static constexpr int kLoadsAcross = kRowChunks / kThreadsAcross;
  static constexpr int kLoadsDown = C::kTileRows / kThreadsDown;
  static_assert(kLoadsDown * kThreadsDown == C::kTileRows);

 public:
  static constexpr int kBytes = C::kHeadDim / kPanelColumns * kPanelBytes;

  FLASH_INLINE AsyncTile(u32 row_stride, int head_dim, int slice_begin)
      : row_stride_(row_stride), head_dim_(head_dim), slice_begin_(slice_begin) {}

  // Recomputes every offset, since the compiler would otherwise hoist each into a register.
  FLASH_INLINE void fetch(Buffer rows, Lds tile, auto is_due) const {
    static_assert(C::kBuffers == 2, "or this would overwrite the tile being read");
    if (!is_due(0, 1)) return;
    const u32 thread = opaque(thread_index());
    const int row = thread / kThreadsAcross, column = thread % kThreadsAcross * kChunk;
    u32 row_offset = row * row_stride_;
    FLASH_FOR(down, kLoadsDown) {
      const u64 source = rows.address + (row_offset + column * kElementBytes);
      const Lds target = tile + offset(row + down * kThreadsDown % 32, column);
      FLASH_FOR(across, kLoadsAcross) {
        const int column_offset = across * kThreadsAcross * kChunk;
        copy_to_lds_async(source + column_offset * kElementBytes,
                          row_offset < rows.bytes && column < head_dim_ - column_offset,
                          target + origin(down * kThreadsDown / 32 * 32, column_offset));
      }
      row_offset += kThreadsDown * row_stride_;
    }
  }

  FLASH_INLINE void commit(Lds) const { wait_for_async_copies(); }

  // A thread's share of the tile, for a caller that loads it itself.
  static constexpr int kShare = kLoadsDown * kLoadsAcross;
  FLASH_INLINE Place place(int i) const {
    const u32 thread = thread_index();
    return {int(thread / kThreadsAcross) + i / kLoadsAcross * kThreadsDown,
            int(thread % kThreadsAcross + i % kLoadsAcross * kThreadsAcross) * kChunk};
  }

  FLASH_INLINE void write(Lds tile, const Chunk* share) const {
    FLASH_FOR(i, kShare) lds_store(tile + offset(place(i).row, place(i).column), share[i]);
  }

  // Rows from `row` on, for a sum over the strip at `column`. Instruction j gives lane 4g + t the
  // results 2t and 2t + 1, which this order of the rows makes columns 8t + 2j and 8t + 2j + 1.
  FLASH_INLINE QuarteredFragment by_rows(Lds tile, int row, int column) const {
    const Lds first = tile + offset(paired_row(lane() / 4), lane() % 4 * kChunk);
    QuarteredFragment fragment;
    FLASH_FOR(j, 4) {
      fragment.quarters[j] = lds_load<Chunk>(first + (origin(row, column) + 2 * j * kPanelPitch));
    }
    return fragment;
  }

  // The slice's columns from `column` on, for a sum over the strip at `row`. Matrix m holds the
  // rows 8t + 2m and 8t + 2m + 1, so that lane 4g + t gets rows 8t to 8t + 7.
  FLASH_INLINE QuarteredFragment by_columns(Lds tile, int row, int column) const {
    const int lane_offset = offset(paired_row(lane() % 8) + lane() / 8 * 2, 0);
    QuarteredFragment fragment;
    FLASH_FOR(j, 4) {
      const Lds first = tile + origin(0, slice_begin_) + (lane_offset ^ j * kChunkBytes);
      fragment.quarters[j] = load_transposed_matrices(first + origin(row, column));
    }
    return fragment;
  }

 private:
  static FLASH_INLINE int lane() { return thread_index() % 32; }

  // The i-th of the rows 0, 1, 8, 9, 16, 17, 24 and 25.
  static constexpr int paired_row(int i) { return i / 2 * 8 + i % 2; }

  // For a row and a column that are multiples of 32.
  static constexpr int origin(int row, int column) {
    return column / kPanelColumns * kPanelBytes + row * kPanelPitch;
  }

  static constexpr int offset(int row, int column) {
    return origin(row, column) + ((column / kChunk ^ row / 8) % 4) * kChunkBytes;
  }

  u32 row_stride_;
  int head_dim_;
  int slice_begin_;
};

}  // namespace flash
