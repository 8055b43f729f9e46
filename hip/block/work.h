// Maps a block's index to its work: a sequence, a head, a tile of owned rows, a slice of the head
// dim, and a split of the stream.
#pragma once

#include "block/sequence.h"

namespace flash {

// A half-open range of rows.
struct Span {
  int begin, end;

  FLASH_INLINE bool is_empty() const { return begin >= end; }
  FLASH_INLINE bool meets(Span other) const { return begin < other.end && other.begin < end; }
  FLASH_INLINE Span within(Span other) const {
    return {max(begin, other.begin), min(end, other.end)};
  }

  // Share number `n` of `count`, which are equal to within one run of `granule` rows. A kernel cuts
  // its own share, since only the device knows the lengths. All lanes must pass the same values.
  FLASH_INLINE Span share(u32 n, u32 count, int granule) const {
    const u32 granules = ceil_div(max(end - begin, 0), granule);
    const auto start = [&](u32 i) {
      return begin + uniform(i * (granules / count) + min(i, granules % count)) * granule;
    };
    return {start(n), min(start(n + 1), end)};
  }
};

// The band of a causal mask or a window: owned row r sees the rows from r + low to r + high.
struct Reach {
  int low, high;

  FLASH_INLINE Reach(const Params& p, const Sequence& sequence, bool owns_keys) {
    const int diagonal = sequence.diagonal(p);
    low = owns_keys ? -diagonal - p.right : diagonal - p.left;
    high = owns_keys ? -diagonal + p.left : diagonal + p.right;
  }

  // What any of the `owned` rows sees of so many streamed rows.
  FLASH_INLINE Span from(Span owned, int length) const {
    return Span{owned.begin + low, owned.end + high}.within({0, length});
  }
};

struct Work {
  Sequence sequence;
  Extent owned, streamed;
  u32 head;  // Of the owned tensors.
  u32 kv_head;
  Span block_rows;   // The block's owned rows that are in use.
  Span unused_rows;  // Those that are padding.
  Span wave_rows;    // This wave's. They may reach past the sequence's length.
  int slice_begin;   // The first column of the results that this wave computes.
  u32 split;
};

// Whether the block has nothing to compute of a result with so many columns.
template <class C>
FLASH_INLINE bool has_none_of(const Work& work, int result_columns) {
  return work.block_rows.is_empty() ||
         (C::kSlices > 1 && work.slice_begin > 0 && work.slice_begin >= result_columns);
}

FLASH_INLINE u32 block_index(Grid grid) { return grid.first + block_x(); }

template <class C>
FLASH_INLINE u32 owned_heads_per_kv_head(const Params& p) {
  return C::kOwnsKeys ? 1 : uniform(p.heads / p.kv_heads);
}

// The work on one tile of a sequence's owned rows. A tile past the sequence's end has no rows.
template <class C>
FLASH_INLINE Work work_on(const Params& p, Sequence sequence, u32 head, u32 tile, int slice = 0,
                          u32 split = 0) {
  if constexpr (C::kIsForward) sequence.queries = for_this_launch(p, sequence.queries);
  const Extent owned = C::kOwnsKeys ? sequence.keys : sequence.queries;
  const int first =
      uniform(min<u32>(tile, ceil_div(owned.padded_length, C::kBlockRows)) * C::kBlockRows);
  const Span rows = {first, first + C::kBlockRows};
  const int wave_first = first + C::team() * C::kWaveRows;
  return {
      .sequence = sequence,
      .owned = owned,
      .streamed = C::kOwnsKeys ? sequence.queries : sequence.keys,
      .head = head,
      .kv_head = u32(uniform(head / owned_heads_per_kv_head<C>(p))),
      .block_rows = rows.within({0, owned.length}),
      .unused_rows = rows.within({owned.length, owned.padded_length}),
      .wave_rows = {wave_first, wave_first + C::kWaveRows},
      .slice_begin = C::kSlices == 1 ? C::member() * C::kSliceDim : uniform(slice * C::kSliceDim),
      .split = split};
}

// Orders the blocks for the L2 cache and for load balance. Those of one key head run together and
// on one XCD (a chiplet with its own L2), since they read the same K and V. Among them, the tiles
// with the most work start first: by their routes if there are block lists, and otherwise as under
// a causal mask.
template <class C>
FLASH_INLINE Work find_work(const Params& p, u32 index) {
  const Side& side = C::kOwnsKeys ? p.keys : p.queries;
  // A band has some of the key heads, and of those some of the queries and all of the keys.
  constexpr bool kOwnsBandRows = C::kWorksOnBand && !C::kOwnsKeys;
  const u32 first_kv_head = C::kWorksOnBand ? p.band.first_kv_head : 0;
  const u32 first_tile = kOwnsBandRows ? p.band.first_tile : 0;
  const u32 tiles = kOwnsBandRows  ? p.band.tiles
                    : is_packed(p) ? VarlenTiles::count(p, side, C::kBlockRows)
                                   : ceil_div(side.rows, C::kBlockRows);
  const u32 group = owned_heads_per_kv_head<C>(p);
  const u32 splits = C::kMaySplit ? p.splits.count() : 1;
  const u32 blocks_per_kv_head = tiles * splits * group * C::kSlices;

  // The hardware assigns blocks to the XCDs round-robin. If the key heads do not divide evenly
  // among the XCDs, each of the remaining ones is spread over all of them.
  const u32 even_blocks =
      p.grid.blocks / blocks_per_kv_head / Arch::kXcds * Arch::kXcds * blocks_per_kv_head;
  const u32 xcds = index < even_blocks ? Arch::kXcds : 1;
  const u32 xcd = index < even_blocks ? index % Arch::kXcds : 0;
  const u32 on_xcd = index < even_blocks ? index / Arch::kXcds : index;
  const u32 batch_and_kv_head = first_kv_head + on_xcd / blocks_per_kv_head * xcds + xcd;
  const u32 in_kv_head = on_xcd % blocks_per_kv_head;

  const u32 order_and_split = in_kv_head / C::kSlices / group;
  const u32 order = order_and_split / splits;
  u32 tile = uniform(C::kOwnsKeys ? order : first_tile + tiles - 1 - order);
  u32 sequence = uniform(batch_and_kv_head / p.kv_heads);
  const u32 head =
      uniform(batch_and_kv_head % p.kv_heads * group + in_kv_head / C::kSlices % group);
  if (C::kFollowsRoute && p.lists.exist()) {
    const u32 query_head = C::kOwnsKeys ? head * (p.heads / p.kv_heads) : head;
    const u32 ranked = uniform(p.routes.index(sequence, query_head, order));
    tile = uniform_load<u32>(p.routes.address(ranked, kTileOfRank));
  }
  if (is_packed(p)) {
    const VarlenTiles packed(p, side, tile, C::kBlockRows);
    sequence = packed.sequence;
    tile -= packed.first;
  }
  return work_on<C>(p, sequence_at(p, sequence), head, tile, in_kv_head % C::kSlices,
                    C::kMaySplit ? uniform(order_and_split % splits) : 0);
}

template <class C>
FLASH_INLINE Work find_work(const Params& p) {
  return find_work<C>(p, block_index(p.grid));
}

// The same work, for use after the main loop. Where the policy asks, it is recomputed, so that it
// needs no registers during the loop.
template <class C>
FLASH_INLINE Work work_after_loop(const Params& p, const Work& work) {
  if constexpr (C::kPolicy.recomputes_work) return find_work<C>(p, opaque(block_index(p.grid)));
  return work;
}

// The same work, for addressing results: those of a split go to a batch of their own.
FLASH_INLINE Work in_results(const Params& p, Work work) {
  work.owned.batch += work.split * p.batch;
  return work;
}

// Where the policy asks, keeps the compiler from holding what it derives from `value` in registers.
template <class C>
FLASH_INLINE int held_alone(int value) {
  return C::kPolicy.recomputes_work ? opaque(value) : value;
}

}  // namespace flash
