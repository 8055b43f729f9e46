// What softmax has found over some of a row's keys, and how such states merge.
#pragma once

#include "base/params.h"
#include "tile/config.h"

namespace flash {

FLASH_INLINE float exp2_of_difference(float score, float reference, float logit_scale_log2,
                                      float log2_weight_scale) {
  return exp2(fma(score - reference, logit_scale_log2, log2_weight_scale));
}

// A row's largest score, and the sum of its weights relative to that. Unlike one log-sum-exp, the
// pair stays exact for huge scores. A row without keys has (-inf, 0).
struct SoftmaxState {
  float row_max = -kInfinity;
  float row_sum = 0;

  // States over disjoint keys merge into the largest of their maxima, and the sum of this over all
  // that are not empty. It is also the weight of this state's output in the merged output.
  FLASH_INLINE float sum_relative_to(float merged_max, float logit_scale_log2) const {
    return row_sum * exp2_of_difference(row_max, merged_max, logit_scale_log2, 0);
  }

  FLASH_INLINE float lse(float logit_scale) const {
    constexpr float kLn2 = 0.693147180559945f;
    return fma(row_max, logit_scale, log2(row_sum) * kLn2);
  }
};

}  // namespace flash
