// Moving a wave's owned rows between global memory and registers.
#pragma once

#include "block/placement.h"
#include "block/work.h"

namespace flash {

FLASH_INLINE u64 head_start(const Rows& tensor, Extent extent, u32 head) {
  return tensor.address(extent.batch, head, extent.first);
}

// A Buffer over the first `count` of `rows`, or all of them if they are fewer, in the head that
// begins at `start`. A Buffer's offsets have only 32 bits, so every tile gets its own.
FLASH_INLINE Buffer buffer_over(u64 start, u32 row_stride, Span rows, int count) {
  // Written with `clamp`, this would compile to a vector instruction.
  const u32 inside = min(rows.begin + count, rows.end) - min(rows.begin, rows.end);
  return {start + u64(u32(rows.begin)) * row_stride, inside * row_stride};
}

FLASH_INLINE u64 address_in(const Elements& tensor, Extent extent, u32 head, int row, int column) {
  return tensor.address(extent.batch, head, extent.first, column) + u32(row) * tensor.row_stride;
}

// The wave's rows of a tensor. What lies past its length or head dim reads as zero and is never
// written.
template <class C>
class OwnedRows {
 public:
  // If they are not `wanted`, all of them do so.
  FLASH_INLINE OwnedRows(const Rows& tensor, const Work& work, bool wanted = true)
      : buffer_(buffer_over(head_start(tensor, work.owned, work.head), tensor.row_stride,
                            {work.wave_rows.begin, work.owned.length}, wanted ? C::kWaveRows : 0)),
        row_stride_(tensor.row_stride),
        is_f32_(C::kIsFp32 || tensor.is_f32),
        head_dim_(tensor.columns),
        slice_begin_(C::own_slice(work.slice_begin)),
        // Hidden from the compiler, which would otherwise keep the offsets of the loads before the
        // main loop in registers, to reuse them for the stores after it.
        first_row_(opaque(C::row_in_wave(0))),
        first_column_(opaque(column_of(0))) {}

  // For a tensor of the element type.
  FLASH_INLINE Input<C> load() const {
    Input<C> matrix;
    FLASH_FOR(strip, matrix.kStrips) FLASH_FOR(row, C::kLaneRows) {
      matrix.chunks[strip][row] = buffer_.load(input_offset(row, strip * kStrip, kElementBytes));
    }
    return matrix;
  }

  // The dot product of a row with the same row of `other`, over the wave's columns.
  FLASH_INLINE float dot(int row, const Input<C>& other) const {
    float sum = 0;
    if (is_f32_) {
      FLASH_FOR(quad, other.kStrips * kChunk / 4) {
        const f32x4 values =
            bit_cast<f32x4>(buffer_.load(input_offset(row, column_step(4 * quad), 4)));
        FLASH_FOR(i, 4) sum = fma(values[i], other(row, 4 * quad + i), sum);
      }
    } else {
      const Input<C> values = load();
      FLASH_FOR(i, other.kStrips * kChunk) sum = fma(values(row, i), other(row, i), sum);
    }
    return sum_across_row(sum);
  }

  // Writes the wave's slice of the columns.
  FLASH_INLINE void store(const Accumulator<C, C::kSliceDim>& matrix) const {
    store_in_chunks(in_chunks(matrix));
  }

  FLASH_INLINE void store_in_chunks(const Accumulator<C, C::kSliceDim>& matrix) const {
    store_chunks(matrix, is_f32_, [&](int row, int column_offset, int element_bytes, Chunk chunk) {
      buffer_.store(offset(row, slice_begin_ + column_offset, element_bytes), chunk);
    });
  }

  // The chunk that starts at the lane's value `i`, in 16 bits. An fp32 tensor is rounded.
  FLASH_INLINE Chunk load_chunk(int row, int i) const {
    if (!is_f32_) return buffer_.load(input_offset(row, column_step(i), kElementBytes));
    const f32x4 quads[] = {load_quad(row, i / 4), load_quad(row, i / 4 + 1)};
    Chunk chunk;
    FLASH_FOR(j, 4) {
      const f32x4 quad = quads[j / 2];
      chunk[j] = Arch::round(typename C::Element{}, canonical_nan(quad[j % 2 * 2]),
                             canonical_nan(quad[j % 2 * 2 + 1]));
    }
    return chunk;
  }

  FLASH_INLINE void store_chunk(int row, int i, Chunk chunk) const {
    buffer_.store(input_offset(row, column_step(i), kElementBytes), chunk);
  }

  // The 16 bytes at the lane's value `i` in a row of the wave's slice, whatever they hold.
  FLASH_INLINE Chunk load_raw(int row, int i, bool wanted) const {
    return buffer_.load(wanted ? raw_offset(row, i) : kOutside);
  }

  FLASH_INLINE void store_raw(int row, int i, Chunk chunk) const {
    buffer_.store(raw_offset(row, i), chunk);
  }

  // Four of the lane's values in a row of the wave's slice, if the tensor is fp32.
  FLASH_INLINE f32x4 load_quad(int row, int quad) const {
    return bit_cast<f32x4>(buffer_.load(offset(row, slice_begin_ + column_step(4 * quad), 4)));
  }

  FLASH_INLINE void store_quad(int row, int quad, f32x4 values) const {
    buffer_.store(offset(row, slice_begin_ + column_step(4 * quad), 4), bit_cast<Chunk>(values));
  }

 private:
  FLASH_INLINE u32 raw_offset(int row, int i) const {
    return offset(row, slice_begin_ + column_step(i), is_f32_ ? 4 : 2);
  }

  // Of the inputs, a member of a team has only its slice, and any other wave has all the columns.
  FLASH_INLINE u32 input_offset(int row, int column_offset, int element_bytes) const {
    return offset(row, (C::kTeam > 1 ? slice_begin_ : 0) + column_offset, element_bytes);
  }

  // `column_offset` counts from the lane's first column.
  FLASH_INLINE u32 offset(int row, int column_offset, int element_bytes) const {
    const int column = first_column_ + column_offset;
    const u32 row_offset = (first_row_ + C::row_step(row)) * row_stride_;
    return column < head_dim_ ? row_offset + column * element_bytes : kOutside;
  }

  Buffer buffer_;
  u32 row_stride_;
  bool is_f32_;
  int head_dim_;
  int slice_begin_;
  int first_row_, first_column_;
};

// One owned row of a tensor that has a few fp32 values per row, such as the softmax state.
template <class C>
class OwnedValues {
 public:
  FLASH_INLINE OwnedValues(const Elements& tensor, const Work& work, int row)
      : tensor_(tensor), work_(work), row_(work.wave_rows.begin + opaque(C::row_in_wave(row))) {}

  FLASH_INLINE float load(int column) const {
    return row_ < work_.owned.length ? global_load<float>(address(column)) : 0;
  }

  // Several lanes and blocks share the row, and only the first writes. A null tensor is skipped.
  FLASH_INLINE void store(int column, float value) const {
    const bool is_writer = Arch::chunk_in_strip() == 0 && work_.slice_begin == 0;
    if (tensor_.data && is_writer && row_ < work_.owned.length)
      global_store(address(column), value);
  }

 private:
  FLASH_INLINE u64 address(int column) const {
    return address_in(tensor_, work_.owned, work_.head, row_, column);
  }

  const Elements& tensor_;
  const Work& work_;
  int row_;
};

}  // namespace flash
