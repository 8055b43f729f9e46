// The arguments of the kernels that use a cache. Each struct mirrors the one of the same name in
// src/gpu/launch/cache_params.rs, field for field. src/problem/cache.rs says what the values mean.
#pragma once

#include "base/params.h"

namespace flash {

// A slot is a token's place in its sequence's cache, and a granule is this many slots. Every page
// size is a multiple of it, so one lookup in the block table serves a whole granule.
constexpr int kGranule = 16;

constexpr int kMaxSplits = 256;

// A cache without pages counts as one page for each sequence.
struct CacheLayout {
  Elements table;  // The block table. Without one, sequence s has page s.
  Indices lengths, left_padding;
  u32 lengths_are_starts;  // Whether `lengths` is a cu_seqlens.
  int length;              // Of every sequence, without `lengths`.
  int appended;
  int capacity;
  u32 pages;
  u32 page_size;
  // A granule's index in the block table is `granule * entry_factor >> entry_shift`. That replaces
  // a division, which the scalar unit lacks.
  u32 entry_factor, entry_shift;
  Format format;
  // Whether `k` and `v` are an ordinary call's, whose rows Params::keys divides. Then each batch
  // is one page.
  u32 is_absent;
};

// Here `k` and `v` are the caches, whose batch axis counts pages. With several splits, `out` and
// `state` have a batch for each split of each batch; or if the launch `takes_few`, of each
// sequence.
struct DecodeParams : Params {
  CacheLayout cache;
};

// Here `k` is a latent cache, and `v` is unused.
struct LatentParams : DecodeParams {
  Elements indices;  // The lists of top-k attention, or null.
  u32 page_size;     // Unlike the layout's, it is not cut to the capacity.
  u32 is_scaled;     // Whether the tokens are in FlashMLA's fp8 layout.
};

struct Rotary {
  Elements cos, sin;  // A row for each position.
  Format format;
  u32 pairs;  // 0 without a rotary embedding.
  u32 positions;
  u32 is_interleaved;
};

struct AppendParams {
  CacheLayout cache;
  Rotary rotary;
  Elements k, v, k_cache, v_cache, k_descale, v_descale, q, rotated_q;
  u64 key_rows, query_rows;  // Over all sequences and heads.
  Grid grid;
  Format format;
  u32 queries, heads, kv_heads;
  u32 head_dim, value_dim, rotated_columns;
  u32 queries_advance;  // Whether each query has a position of its own.
};

struct CombineParams {
  Params call;  // As for the decode kernel, but with the call's own results.
  Rows parts;
  Elements part_states;
  Format format;  // Of `out`.
  u32 padding;
};

static_assert(sizeof(CacheLayout) == 112 && sizeof(DecodeParams) == 1528);
static_assert(__builtin_offsetof(AppendParams, k) == 208 && sizeof(AppendParams) == 584);
static_assert(sizeof(LatentParams) == 1576 && sizeof(CombineParams) == 1504);

}  // namespace flash
