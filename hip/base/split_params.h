// The arguments of the kernels that add up splits. Each struct mirrors the one of the same name in
// src/gpu/launch/split_params.rs, field for field.
#pragma once

#include "base/params.h"

namespace flash {

// The shape of the results. The splits' tensors have `splits` times as many batches.
struct SplitShape {
  Grid grid;
  u32 splits;
  u32 batch, rows, heads;
  u32 row_chunks;  // Of eight columns, in the widest result.
  Format format;   // Of the results that are not fp32.
};

struct MergeSplitsParams {
  SplitShape shape;
  Rows parts, out, residual;
  Elements part_states, lse, state;
  float logit_scale, logit_scale_log2;
};

struct SumSplitsParams {
  SplitShape shape;
  // dK and dV, dQ and the mean key, or dbias alone.
  Rows parts[2], sums[2];
  // Only for dQ. If the sum of the mean key is not wanted, it corrects dQ.
  Elements part_terms, row_terms;
  u64 is_capped;  // Whether `part_terms` has the columns of backward/split_terms.h.
};

static_assert(sizeof(MergeSplitsParams) == 280 && sizeof(SumSplitsParams) == 280);

}  // namespace flash
