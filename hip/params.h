// Kernel arguments. Each struct mirrors its namesake in src/gpu/params.rs, field for field.
#pragma once

#include "basics.h"

namespace flash {

// A tensor of aligned, contiguous rows of whole chunks. Strides are in bytes.
struct Rows {
  u64 data;
  i64 batch_stride;
  i64 head_stride;
  u32 row_stride;
  u32 is_f32;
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

// A line of blocks, folded into two dimensions. The last row may have some to spare.
struct Grid {
  u32 width;
  u32 blocks;
};

// The columns of Params::state and Params::row_terms. src/problem.rs defines them.
enum StateColumn { kMaximum, kSum };
enum RowTerm { kEstimate, kResidual, kRoundedResidual, kDoutBound };

// The argument of all three attention kernels. Tensors that are not wanted are null.
struct Params {
  Rows q, k, v, out, dout, dq, dk, dv, mean_key;
  Elements lse, state, row_terms;
  Grid grid;
  u32 heads;
  u32 kv_heads;
  int queries;
  int keys;
  int head_dim;           // A multiple of kChunk.
  int diagonal;           // Query i sees the keys up to i + diagonal.
  float scale_sign;       // 1, -1 or 0.
  float scale_magnitude;  // Positive.
  float log2_factor;      // scale_magnitude * log2(e).
  u32 padding;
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

// Exported beside each kernel as <symbol>_geometry, so that the host sizes the grid from what was
// compiled.
struct Geometry {
  u32 rows_per_block;
  u32 slices;
  u32 lds_bytes;
};

static_assert(sizeof(Rows) == 32 && sizeof(Elements) == 40);
static_assert(__builtin_offsetof(Params, lse) == 288 && __builtin_offsetof(Params, heads) == 416);
static_assert(__builtin_offsetof(Params, scale_sign) == 440 && sizeof(Params) == 456);
static_assert(__builtin_offsetof(CopyParams, sequence) == 96 && sizeof(CopyParams) == 120);

}  // namespace flash
