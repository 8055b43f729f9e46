// Kernel arguments. Each struct mirrors the one of the same name in src/gpu/launch/params.rs, field
// for field. src/problem/ says what the values mean.
#pragma once

#include "base/basics.h"

namespace flash {

// A tensor of aligned, contiguous rows of whole chunks. Strides are in bytes.
struct Rows {
  u64 data;
  i64 batch_stride;
  i64 head_stride;
  u32 row_stride;
  int columns;
  u32 is_f32;
  u32 padding;

  FLASH_INLINE u64 address(u32 batch, u32 head, u32 row) const {
    return data + batch * batch_stride + head * head_stride + u64(row) * row_stride;
  }
};

// A tensor with any strides, in bytes.
struct Elements {
  u64 data;
  i64 batch_stride;
  i64 row_stride;
  i64 head_stride;
  i64 column_stride;

  FLASH_INLINE u64 address(u64 batch, u32 head, u32 row, u32 column) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride +
           column * column_stride;
  }
};

// A tensor with a row for each query of a sequence, and a column for each key.
struct PerScore {
  Elements elements;
  u32 is_f32;
  u32 is_in_chunks;  // Whether each eight columns are contiguous and aligned.
};

// A strided array of i32. The stride is in bytes.
struct Indices {
  u64 data;
  i64 stride;
};

// How the rows of the queries' tensors, or the keys', are divided among sequences.
struct Side {
  Indices starts, used;  // cu_seqlens, and each sequence's rows in use. Either may be null.
  int rows;              // Of the tensors.
  int longest;           // A packed sequence is cut to this length.
};

struct DropoutParams {
  u64 seed;  // Or its address.
  u32 seed_is_address;
  u32 threshold;  // 0 keeps every weight.
};

// A line of blocks, which may be cut into several launches of one size. The last of those may have
// blocks past `blocks`, which do nothing.
struct Grid {
  u32 first;  // The number of this launch's first block.
  u32 blocks;
};

// An element type that is known only at run time.
enum Format : u32 { kFp16, kBf16, kFp32, kFp8Ocp, kFp8Fnuz };

// The columns of Params::state. Only a split's has the third, and only if the call saves a
// residual: see OnlineSoftmax::rounding_gap.
enum StateColumn { kRowMax, kRowSum, kRoundingGap };

// The columns of Params::row_terms, which the dQ kernel writes for the kernels that follow it.
// backward/delta.h explains the first three.
enum RowTerm {
  kDelta,            // Delta from the saved output: dO . O - dLSE.
  kDeltaCorrection,  // Added to kDelta, it gives the exact delta.
  // How many mean keys to subtract from dQ, if the call has only some of the keys.
  kDqCorrection,
  kDoutBound,  // The largest magnitude in the row of dO.
  kRowTerms
};

// In the five-product pass, Params::row_terms has these columns too. backward/prepare.h writes them
// all. There kDelta is from the precise output, and kDeltaCorrection is 0.
enum PreparedTerm {
  kTrueRowSum = kDqCorrection,  // What the row of dS would sum to without any rounding.
  kExponentOffset = kRowTerms,  // The row's Exponent.
  kExponentAddend,
  // The sum of P over the keys: 1, less the sink's share. It is -1 if key 0 has nearly all.
  kKeyMass,
  // The row's dS for key 0, before rounding. Where kKeyMass is -1, the dQ kernel replaces it.
  kFirstKeyDs,
  kPreparedTerms
};

// The part of the scores whose dS is in the workspace: some key heads, and some tiles of their
// queries. backward/band.h describes it.
struct BandParams {
  u64 ds;
  u32 first_kv_head;  // Counted over the whole batch.
  u32 first_tile;
  u32 tiles;
  u32 shelf_patches;
  u32 head_shelves;   // Of one query head.
  u32 folded_strips;  // Those of a head if two share each shelf, and otherwise 0.
  // fp32 sums over the earlier bands, if a head's queries take several.
  Rows dk_so_far, dv_so_far;
};

// A launch that would leave the GPU idle shares each block's stream among several blocks, its
// splits. Its results are then fp32 tensors with a batch for each split of each batch, which a
// utility kernel adds up.
struct Splits {
  // How many shares the streamed rows are cut into. The dbias kernel cuts the sequences instead.
  u32 of_rows;
  // The same for the heads, in the dK/dV and dbias kernels. In the former it divides a group.
  u32 of_heads;

  FLASH_INLINE u32 count() const { return of_rows * of_heads; }
};

// A split has a multiple of so many rows, which is whole tiles and patches in every kernel that
// splits.
constexpr int kSplitGranule = 64;

// Scores are skipped in squares of so many queries by as many keys. A listed block is one, or four.
constexpr int kSquare = 64;

// The caller's lists. src/problem/block_lists.rs has their shapes, and block/lists.h reads them.
struct BlockLists {
  Elements offsets, bit_masks;
  Indices indices, mask_indices;
  u32 log2_size;
  u32 heads_per_list;
  int entries, masks;

  FLASH_INLINE bool exist() const { return log2_size != 0; }
};

// The words of a route's header. Only routes from block lists have the last two.
enum RouteHeader {
  kFirstRun,
  kRuns,
  kRouteRows,   // The rows of all its runs, or kBrokenRoute.
  kTileOfRank,  // In the nth header of a head, the tile that is nth to start.
  kRouteHeaderWords
};
constexpr u32 kBrokenRoute = ~0u;

// A route for each tile of owned rows: see block/route.h. Batches and heads that hide the same
// scores share theirs.
struct Routes {
  u64 headers, runs;
  u32 batch_stride;  // In routes.
  u32 heads_per_route;
  u32 tiles;
  u32 padding;

  FLASH_INLINE u32 index(u32 batch, u32 head, u32 tile) const {
    return batch * batch_stride + head / heads_per_route * tiles + tile;
  }

  FLASH_INLINE u64 address(u32 route, RouteHeader word) const {
    return headers + (u64(route) * kRouteHeaderWords + word) * sizeof(u32);
  }
};

// The range of Params::patch_keys, which is a power of two.
constexpr int kMinPatchKeys = 32, kMaxPatchKeys = 128;

// The argument of every attention kernel. A tensor that the call does not have is null.
struct Params {
  Grid grid;
  u32 batch;
  u32 sequences;
  u32 heads;
  u32 kv_heads;
  Side queries, keys;
  // The window: how many keys a query sees before and after its diagonal.
  int left, right;
  u32 is_bottom_right;
  float scale_sign;  // 1, -1 or 0.
  float scale;
  float logit_scale;       // A logit is a score times this. It is positive.
  float logit_scale_log2;  // logit_scale * log2(e).
  int patch_keys;          // The number of keys in one block's patch of the bias's gradient.
  Rows q, k, v, out, dout, dq, dk, dv, mean_key;
  Elements lse, state, row_terms, dlse, sinks, dsinks;

  // The plain kernels read none of these.
  // Multiplies sign * q * k. The result is the argument of tanh under a softcap, and otherwise the
  // score.
  float product_factor;
  float softcap;  // Or 0.
  float keep_probability;
  float dropout_scale;  // 1 / keep_probability.
  DropoutParams dropout;
  Elements alibi_slopes;
  PerScore bias, mask, dbias;
  // The shape of dbias.
  u32 bias_sequences;
  int bias_queries;
  u32 bias_heads;
  int bias_keys;

  // For fp8 tensors: the value of a stored 1, in each sequence and key head. Null is 1.
  Elements q_descale, k_descale, v_descale;

  // For the five-product backward pass.
  Rows residual;
  BandParams band;

  Splits splits;
  // Unless this is 0, two launches share the forward pass. The decode kernel for few queries takes
  // the sequences that have at most so many. It follows another kernel, which takes the rest and
  // clears all other rows.
  int few_queries;
  u32 takes_few;  // Whether this launch is the former.

  BlockLists lists;
  Routes routes;
};

struct CopyParams {
  Elements from, to;
  u64 rows;  // Over all batches and heads.
  Grid grid;
  u32 sequence;
  u32 heads;
  u32 from_dim;
  u32 to_dim;
  u32 element_bytes;
  u32 padding;
};

struct DropoutMaskParams {
  Elements mask;
  DropoutParams dropout;
  u64 rows;  // Over all sequences and heads.
  Grid grid;
  u32 queries;
  u32 heads;
  u32 keys;
  u32 packed_sequences;
  Indices starts;  // cu_seqlens_q if the queries are packed, or else null.
};

// Exported beside each kernel as <symbol>_geometry, so that the host sizes the grid from what was
// compiled.
struct Geometry {
  u32 rows_per_block;
  u32 slices;
  u32 lds_bytes;
};

static_assert(sizeof(Rows) == 40 && sizeof(Elements) == 40 && sizeof(Side) == 40);
static_assert(__builtin_offsetof(Params, q) == 136 && __builtin_offsetof(Params, lse) == 496);
static_assert(__builtin_offsetof(Params, dropout) == 752 && sizeof(Params) == 1416);
static_assert(__builtin_offsetof(CopyParams, sequence) == 96 && sizeof(CopyParams) == 120);
static_assert(__builtin_offsetof(DropoutMaskParams, grid) == 64);
static_assert(sizeof(DropoutMaskParams) == 104);

}  // namespace flash
