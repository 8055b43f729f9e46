// A sink is one more score in each row of its head, whose key and value are zero.
#pragma once

#include "base/params.h"
#include "tile/config.h"

namespace flash {

// Converts a sink, which is a logit, to a score. The clamp keeps a tiny scale from making a finite
// sink infinite.
FLASH_INLINE float sink_as_score(float sink, float logit_scale) {
  return fabs(sink) < kInfinity ? clamp(sink / logit_scale, -__FLT_MAX__, __FLT_MAX__) : sink;
}

// The head's sink as a score, or -inf if there is none.
FLASH_INLINE float sink_score(const Params& p, u32 head, float product_scale = 1) {
  if (!p.sinks.data) return -kInfinity;
  const float sink = uniform_load<float>(p.sinks.address(0, head, 0, 0));
  return sink_as_score(sink, p.logit_scale * product_scale);
}

}  // namespace flash
