// The rows that a block of the decode kernel owns.
//
// The query heads that share a key head are packed into one matrix: row r is head r % group of
// token r / group. So even one token fills several rows, and each key is read once for all of them.
#pragma once

#include "base/cache_params.h"
#include "block/owned_rows.h"

namespace flash {

struct GroupWork {
  u32 sequence, kv_head, split;
  int group;  // The query heads on one key head.
  Extent queries;
  Extent results;    // The same rows in `out`, or in this split's part of it.
  Span block_rows;   // The block's rows that are in use.
  Span unused_rows;  // Those that are padding.
  int wave_first;
  int slice_begin;  // In a team, the first of this wave's columns.
};

// Neighbouring blocks take different key heads of the same tokens, which most caches store side by
// side.
template <class C>
FLASH_INLINE GroupWork find_group_work(const DecodeParams& p) {
  const int group = uniform(p.heads / p.kv_heads);
  // A launch that takes only the sequences with few queries has the same tiles for every sequence.
  const bool has_packed_tiles = is_packed(p) && !p.takes_few;
  const int rows_each = p.takes_few ? p.few_queries : p.queries.rows;
  const u32 tiles = has_packed_tiles ? VarlenTiles::count(p, p.queries, C::kBlockRows, group)
                                     : ceil_div(rows_each * group, C::kBlockRows);
  const u32 splits = p.splits.of_rows;
  const u32 index = block_index(p.grid), batch_and_tile = index / p.kv_heads / splits;
  const u32 split = uniform(index / p.kv_heads % splits);
  // The last tile goes first, since it has the most work under a causal mask.
  u32 tile = uniform(tiles - 1 - batch_and_tile % tiles);
  u32 sequence = uniform(batch_and_tile / tiles);
  if (has_packed_tiles) {
    const VarlenTiles packed(p, p.queries, tile, C::kBlockRows, group);
    sequence = packed.sequence;
    tile -= packed.first;
  }
  const Extent queries = for_this_launch(p, extent_of(p, p.queries, sequence));
  Extent results = queries;
  results.batch += split * p.batch;
  if (p.takes_few && splits > 1) results = {.batch = split * p.sequences + sequence};
  const int used = queries.length * group, padded_length = queries.padded_length * group;
  const int first = uniform(min<u32>(tile, ceil_div(padded_length, C::kBlockRows)) * C::kBlockRows);
  const Span rows = {first, first + C::kBlockRows};
  return {.sequence = sequence,
          .kv_head = u32(uniform(index % p.kv_heads)),
          .split = split,
          .group = group,
          .queries = queries,
          .results = results,
          .block_rows = rows.within({0, used}),
          .unused_rows = rows.within({used, p.takes_few ? 0 : padded_length}),
          .wave_first = first + C::team() * C::kWaveRows,
          .slice_begin = C::member() * C::kSliceDim};
}

// A lane's rows. One that is outside `wanted` reads the first row of `wanted` instead, and is never
// written.
template <class C>
class GroupRows {
 public:
  FLASH_INLINE GroupRows(const GroupWork& work, Span wanted) : work_(work) {
    FLASH_FOR(row, C::kLaneRows) {
      const int own = work.wave_first + opaque(C::row_in_wave(row));
      is_wanted_[row] = wanted.begin <= own && own < wanted.end;
      const u32 index = is_wanted_[row] ? own : wanted.begin;
      position[row] = index / work.group;
      head[row] = work.kv_head * work.group + index % work.group;
    }
  }

  int position[C::kLaneRows];
  u32 head[C::kLaneRows];

  template <class Side = C>
  FLASH_INLINE Input<Side> load(const Rows& tensor, int first_column) const {
    Input<Side> matrix;
    FLASH_FOR(row, C::kLaneRows) FLASH_FOR(strip, matrix.kStrips) {
      const int column = first_column + column_of(strip * kChunk), last = tensor.columns - kChunk;
      const Chunk chunk = global_load<Chunk>(start(tensor, work_.queries, row) +
                                             u32(min(column, last) * kElementBytes));
      matrix.chunks[strip][row] = column <= last ? chunk : Chunk{};
    }
    return matrix;
  }

  // These rows in the output, or in one split's part of it.
  class Output {
   public:
    FLASH_INLINE Output(const GroupRows& rows, const Rows& tensor)
        : columns_(tensor.columns),
          is_f32_(tensor.is_f32),
          // Hidden from the compiler, which would otherwise compute every chunk's offset before the
          // main loop and hold them in registers.
          first_column_(opaque(rows.work_.slice_begin + column_of(0))) {
      FLASH_FOR(row, C::kLaneRows) {
        starts_[row] = rows.start(tensor, rows.work_.results, row);
        is_wanted_[row] = rows.is_wanted_[row];
      }
    }

    FLASH_INLINE void store(const Accumulator<C, C::kSliceDim>& matrix) const {
      store_chunks(in_chunks(matrix), is_f32_,
                   [&](int row, int column_offset, int element_bytes, Chunk chunk) {
                     if (has(row, column_offset))
                       global_store(address(row, column_offset, element_bytes), chunk);
                   });
    }

    // The 16 bytes at the lane's value `i` in a row, whatever they hold.
    FLASH_INLINE Chunk load_raw(int row, int i, bool wanted) const {
      const int offset = column_step(i);
      return wanted && has(row, offset) ? global_load<Chunk>(address(row, offset, is_f32_ ? 4 : 2))
                                        : Chunk{};
    }

    FLASH_INLINE void store_raw(int row, int i, Chunk chunk) const {
      const int offset = column_step(i);
      if (has(row, offset)) global_store(address(row, offset, is_f32_ ? 4 : 2), chunk);
    }

   private:
    // `column_offset` counts from the lane's first column.
    FLASH_INLINE bool has(int row, int column_offset) const {
      return is_wanted_[row] && first_column_ + column_offset < columns_;
    }

    FLASH_INLINE u64 address(int row, int column_offset, int element_bytes) const {
      return starts_[row] + u32((first_column_ + column_offset) * element_bytes);
    }

    u64 starts_[C::kLaneRows];
    bool is_wanted_[C::kLaneRows];
    int columns_;
    bool is_f32_;
    int first_column_;
  };

  // Several lanes and waves share the row, and only the first writes. A null tensor is skipped.
  FLASH_INLINE void store(const Elements& tensor, int row, int column, float value) const {
    if (!tensor.data || !is_wanted_[row] || Arch::chunk_in_strip() != 0 || work_.slice_begin != 0)
      return;
    global_store(address_in(tensor, work_.results, head[row], position[row], column), value);
  }

 private:
  FLASH_INLINE u64 start(const Rows& tensor, Extent extent, int row) const {
    return tensor.address(extent.batch, head[row], extent.first + position[row]);
  }

  const GroupWork& work_;
  bool is_wanted_[C::kLaneRows];
};

}  // namespace flash
