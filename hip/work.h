// Which rows a block owns.
#pragma once

#include "config.h"
#include "params.h"

namespace flash {

// A half-open range of rows.
struct Span {
  int begin, end;

  FLASH_INLINE bool meets(Span other) const { return begin < other.end && other.begin < end; }
  FLASH_INLINE bool holds(Span other) const { return begin <= other.begin && other.end <= end; }
};

struct Work {
  u32 batch;
  u32 head;  // Of the owned tensors.
  u32 kv_head;
  int length;  // Of the owned tensors; the spans below may reach past it.
  Span block_rows;
  Span wave_rows;
  int slice_begin;  // The first column of the results that this block computes.
};

FLASH_INLINE u32 block_index(Grid grid) { return block_y() * grid.width + block_x(); }

namespace detail {

// The blocks of one key head run together and on one die, so that they meet in its cache. Among
// them, the tiles that a causal mask makes longest start first.
template <class C>
FLASH_INLINE Work find_work(const Params& p, int length, u32 group, bool last_tile_first) {
  const u32 tiles = ceil_div(length, C::kBlockRows);
  const u32 blocks_per_kv_head = tiles * group * C::kSlices;

  // The hardware deals blocks to the dies in turn. Key heads that do not come out even are spread
  // over all of them instead.
  const u32 index = block_index(p.grid);
  const u32 even_blocks =
      p.grid.blocks / blocks_per_kv_head / Arch::kDies * Arch::kDies * blocks_per_kv_head;
  const u32 dies = index < even_blocks ? Arch::kDies : 1;
  const u32 die = index < even_blocks ? index % Arch::kDies : 0;
  const u32 on_die = index < even_blocks ? index / Arch::kDies : index;
  const u32 batch_and_kv_head = on_die / blocks_per_kv_head * dies + die;
  const u32 in_kv_head = on_die % blocks_per_kv_head;

  const u32 order = in_kv_head / C::kSlices / group;
  const int first = uniform((last_tile_first ? tiles - 1 - order : order) * C::kBlockRows);
  const int wave_first = first + wave_index() * C::kWaveRows;
  const u32 kv_head = uniform(batch_and_kv_head % p.kv_heads);
  return {.batch = u32(uniform(batch_and_kv_head / p.kv_heads)),
          .head = u32(uniform(kv_head * group + in_kv_head / C::kSlices % group)),
          .kv_head = kv_head,
          .length = length,
          .block_rows = {first, first + C::kBlockRows},
          .wave_rows = {wave_first, wave_first + C::kWaveRows},
          .slice_begin = C::kSlices == 1 ? 0 : uniform(in_kv_head % C::kSlices * C::kSliceDim)};
}

}  // namespace detail

template <class C>
FLASH_INLINE Work find_queries(const Params& p) {
  return detail::find_work<C>(p, p.queries, p.heads / p.kv_heads, true);
}

template <class C>
FLASH_INLINE Work find_keys(const Params& p) {
  return detail::find_work<C>(p, p.keys, 1, false);
}

}  // namespace flash
