// Tiles in LDS that Hopper's wgmma reads by itself, by rows or by columns.
#pragma once

#include <arch/isa/wgmma.h>

#include "arch/lds/async_loads.h"

namespace flash {

// What wgmma needs to find 32 of a matrix's depth in LDS: a descriptor for each 16.
struct MatrixInLds {
  u64 halves[2];
  bool is_by_columns;
};

// The PTX manual's layout with a swizzle of 128 bytes. The matrix is stored in panels of 64
// columns, and the order of a row's chunks depends on its place among eight rows. The hardware
// takes that place from the address, so a matrix must start at a multiple of kSwizzleBytes.
constexpr int kSwizzleBytes = 1024;

template <int kRows>
struct Swizzled {
  static constexpr int kPanelColumns = 64;
  static constexpr int kPitch = kPanelColumns * kElementBytes;
  static constexpr int kPanelBytes = kRows * kPitch;

  static constexpr int offset(u32 row, u32 column) {
    return column / kPanelColumns * kPanelBytes + row * kPitch +
           (column / kChunk ^ row) % 8 * kChunkBytes;
  }

  // The rows from `row` on, for a sum over the strip at `column`.
  static FLASH_INLINE MatrixInLds by_rows(Lds matrix, int row, int column) {
    return {{descriptor(matrix, row, column), descriptor(matrix, row, column + 16)}, false};
  }

  // The columns from `column` on, for a sum over the strip at `row`.
  static FLASH_INLINE MatrixInLds by_columns(Lds matrix, int row, int column) {
    return {{descriptor(matrix, row, column), descriptor(matrix, row + 16, column)}, true};
  }

 private:
  // Its fields count in chunks: the first element's address, and the strides between panels and
  // between groups of eight rows. The top bits select the swizzle.
  static FLASH_INLINE u64 descriptor(Lds matrix, u32 row, u32 column) {
    const u32 first = lds_address(matrix) / kChunkBytes + offset(0, column) / kChunkBytes +
                      row * (kPitch / kChunkBytes);
    const u32 low = first + (kPanelBytes / kChunkBytes << 16);
    return u64(kSwizzleBytes / kChunkBytes | 1 << 30) << 32 | low;
  }
};

// Lane 4g + t gets the results for stored rows 8j + 2t and 8j + 2t + 1. Storing each 32 rows in
// this order makes those the rows 8t + 2j and 8t + 2j + 1, so that the lane has a whole chunk.
template <int kRows>
struct SwizzledInChunkOrder {
  static constexpr int offset(u32 row, u32 column) {
    return Swizzled<kRows>::offset((row & ~30) | (row & 6) << 2 | (row & 24) >> 2, column);
  }
};

template <class C>
class SwizzledTile : public AsyncLoads<C, SwizzledInChunkOrder<C::kTileRows>> {
  using Layout = Swizzled<C::kTileRows>;

 public:
  static constexpr int kBytes = C::kTileRows * C::kHeadDim * kElementBytes;

  FLASH_INLINE SwizzledTile(u32 row_stride, int head_dim, int slice_begin)
      : SwizzledTile::AsyncLoads(row_stride, head_dim), slice_begin_(slice_begin) {}

  FLASH_INLINE MatrixInLds by_rows(Lds tile, int row, int column) const {
    return Layout::by_rows(tile, row, column);
  }

  FLASH_INLINE MatrixInLds by_columns(Lds tile, int row, int column) const {
    return Layout::by_columns(tile, row, slice_begin_ + column);
  }

 private:
  int slice_begin_;
};

// An owned input in LDS. Its operands can be read once the first tile can.
template <class C>
class SwizzledInput {
  static_assert(C::kStacked == 1);
  using Layout = Swizzled<C::kBlockRows>;

 public:
  static constexpr int kOperands = C::kHeadDim / 32;

  FLASH_INLINE SwizzledInput(const auto& input, Lds lds)
      : warpgroup_(lds + Layout::offset(wave_index() / 4 * 64, 0)) {
    const u32 first_row = wave_index() * C::kWaveRows + C::row_in_wave(0);
    const u32 first_column = C::Family::chunk_in_strip() * kChunk;
    FLASH_FOR(strip, kOperands) FLASH_FOR(row, C::kLaneRows) {
      lds_store(lds + Layout::offset(first_row + C::row_step(row), strip * 32 + first_column),
                input.chunks[strip][row]);
    }
  }

  FLASH_INLINE MatrixInLds operand(int, int index) const {
    // Or the compiler would hold every descriptor in registers, all through the loop.
    u32 address = lds_address(warpgroup_);
    pin(address);
    return Layout::by_rows((Lds)u64(address), 0, index * 32);
  }

 private:
  Lds warpgroup_;
};

}  // namespace flash
