// The arguments of the kernels that find routes. Each struct mirrors the one of the same name in
// src/gpu/launch/route_params.rs, field for field.
#pragma once

#include "base/params.h"

namespace flash {

// A survey of a mask or a bias has a bit for each square: whether it shows any of that square's
// scores. A byte holds the bits of eight squares of keys.
struct SurveyParams {
  Elements tensor, survey;
  Grid grid;
  // The tensor's shape. An axis that is broadcast has 1.
  u32 heads;
  int queries, keys;
  u32 element_bytes;
  u32 hiding_bits;  // Those of an element that hides its score.
  u32 padding;
};

struct RouteParams : Params {
  Elements mask_survey, bias_survey;  // Either may be null.
  // Of the kernel that will follow the routes.
  int block_rows;
  u32 owns_keys;
  // Routes are found in squares of so many rows: 64, or the lists' block size.
  int square_rows;
  // So many neighbouring routes belong to the heads that one block streams in turn.
  u32 routes_per_block;
  u32 route_count;
  // The runs that there is room for, beyond the two that every route has. With lists that is for
  // all routes together, and otherwise for each.
  u32 spare_runs;
};

static_assert(sizeof(SurveyParams) == 112 && sizeof(RouteParams) == 1520);

}  // namespace flash
