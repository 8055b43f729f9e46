// A streamed tile that NVIDIA's cp.async loads straight into LDS. One copy of it is read both by
// rows and by columns.
//
// It is stored in panels of 32 columns, so two consecutive rows of a panel cover all 32 banks. A
// read by rows takes two such rows at a time. A read by columns takes two rows from each group of
// eight, so the order of a row's chunks is swizzled by its group.
#pragma once

#include "arch/lds/async_loads.h"

namespace flash {

// 32 by 32 elements of B. Quarter j holds the lane's chunk of depth for the j-th instruction
// across.
struct QuarteredFragment {
  Chunk quarters[4];
};

template <int kRows>
struct Panels {
  static constexpr int kColumns = 32;
  static constexpr int kPitch = kColumns * kElementBytes;
  // A row of padding, so that a row's first 128 bytes are written to different banks.
  static constexpr int kBytes = (kRows + 1) * kPitch;

  // For a row and a column that are multiples of 32.
  static constexpr int origin(int row, int column) {
    return column / kColumns * kBytes + row * kPitch;
  }

  static constexpr int offset(int row, int column) {
    return origin(row, column) + ((column / kChunk ^ row / 8) % 4) * kChunkBytes;
  }
};

template <class C>
class AsyncTile : public AsyncLoads<C, Panels<C::kTileRows>> {
  using Layout = Panels<C::kTileRows>;

 public:
  static constexpr int kBytes = Layout::origin(0, C::kHeadDim);

  FLASH_INLINE AsyncTile(u32 row_stride, int head_dim, int slice_begin)
      : AsyncTile::AsyncLoads(row_stride, head_dim), slice_begin_(slice_begin) {}

  // Rows from `row` on, for a sum over the strip at `column`. Instruction j gives lane 4g + t the
  // results 2t and 2t + 1, which this order of the rows makes columns 8t + 2j and 8t + 2j + 1.
  FLASH_INLINE QuarteredFragment by_rows(Lds tile, int row, int column) const {
    const Lds first = tile + Layout::origin(0, C::kTeam > 1 ? slice_begin_ : 0) +
                      Layout::offset(paired_row(lane() / 4), lane() % 4 * kChunk);
    QuarteredFragment fragment;
    FLASH_FOR(j, 4) {
      fragment.quarters[j] =
          lds_load<Chunk>(first + (Layout::origin(row, column) + 2 * j * Layout::kPitch));
    }
    return fragment;
  }

  // The slice's columns from `column` on, for a sum over the strip at `row`. Matrix m holds the
  // rows 8t + 2m and 8t + 2m + 1, so that lane 4g + t gets rows 8t to 8t + 7.
  FLASH_INLINE QuarteredFragment by_columns(Lds tile, int row, int column) const {
    const int lane_offset = Layout::offset(paired_row(lane() % 8) + lane() / 8 * 2, 0);
    QuarteredFragment fragment;
    FLASH_FOR(j, 4) {
      const Lds first = tile + Layout::origin(0, slice_begin_) + (lane_offset ^ j * kChunkBytes);
      fragment.quarters[j] = load_transposed_matrices(first + Layout::origin(row, column));
    }
    return fragment;
  }

 private:
  static FLASH_INLINE int lane() { return thread_index() % 32; }

  // The i-th of the rows 0, 1, 8, 9, 16, 17, 24 and 25.
  static constexpr int paired_row(int i) { return i / 2 * 8 + i % 2; }

  int slice_begin_;
};

}  // namespace flash
