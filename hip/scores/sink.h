// A sink is one more score in each row of its head, whose key and value are zero.
#pragma once

#include "base/params.h"
#include "tile/config.h"

namespace flash {

// A tiny unit must not make a finite sink infinite.
FLASH_INLINE float sink_in_units(float sink, float unit) {
  return fabs(sink) < kInfinity ? clamp(sink / unit, -__FLT_MAX__, __FLT_MAX__) : sink;
}

// -inf if there is none.
FLASH_INLINE float sink_score(const Params& p, u32 head, float product_scale = 1) {
  if (!p.sinks.data) return -kInfinity;
  const float sink = uniform_load<float>(p.sinks.address(0, head, 0, 0));
  return sink_in_units(sink, p.score_unit * product_scale);
}

}  // namespace flash
