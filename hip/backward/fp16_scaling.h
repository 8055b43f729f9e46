// Keeping gradients inside fp16's narrow range, by powers of two that are undone in fp32.
// bf16 has the range of fp32, and pays nothing here.
#pragma once

#include "tile/accumulator.h"

namespace flash {

// Whether dO must be lifted before the matrix cores would flush its subnormals.
template <class C>
constexpr bool kLiftsDout = C::kIsFp16 && Arch::kFlushesSubnormals;

// The exponent that lifts values up to `bound` without overflow. 2^10 makes every fp16 normal; if
// there is no room for that, what stays subnormal is below 2^-29 of the bound.
FLASH_INLINE int lift_for(float bound) { return clamp(15 - exponent_of(bound), 0, 10); }

// A scale for each owned row of dS, found online like softmax's reference.
//
// No bound known beforehand is tight enough: dS can be any amount smaller than P * |dO| * |V|. The
// scale shrinks as soon as a value would overflow. It also grows again, so that a long tail of
// small values behind a large one does not underflow. Only thousands of those matter, so it is
// enough to look at one step in every few hundred rows.
template <class C>
class GradientScale {
  // A step's largest value lands just above 2^kTarget, and may then grow until it would overflow.
  static constexpr int kTarget = 12;
  static constexpr float kLargestFp16 = 65504;
  static constexpr int kFirstExponent = 64;
  // The scale grows if the step's largest value has fallen below this.
  static constexpr float kLowest = 1;
  static constexpr int kRowsPerLook = 512;
  // It grows no further than this, which keeps the sums so far finite in fp32.
  static constexpr int kHighestGrowth = 24;

 public:
  FLASH_INLINE GradientScale() {
    FLASH_FOR(row, C::kLaneRows) scales_[row] = C::kIsFp16 ? power_of_two(kFirstExponent) : 1;
  }

  // Scales the `ds` of the step that starts at row `first`. When a row's scale changes,
  // rescale(row, factor) updates the sums so far.
  template <class Rescale>
  FLASH_INLINE void fit(Scores<C>& ds, int first, Rescale rescale) {
    if constexpr (C::kIsFp16) {
      float largest[C::kLaneRows] = {};
      bool overflows = false;
      FLASH_FOR(row, C::kLaneRows) {
        FLASH_FOR(i, ds.kValues) largest[row] = fmax(largest[row], fabs(ds(row, i)));
        overflows |= largest[row] * scales_[row] > kLargestFp16;
      }
      const bool may_grow = u32(first) % kRowsPerLook < C::kStepRows;
      if (FLASH_RARELY(vote_any(overflows | may_grow))) {
        FLASH_FOR(row, C::kLaneRows) {
          rescale(row, refit(row, max_across_row(largest[row]), may_grow));
        }
      }
      FLASH_FOR(row, C::kLaneRows) ds.scale_row(row, scales_[row]);
    }
  }

  // The factor that takes the scale out again.
  FLASH_INLINE float inverse(int row) const { return power_of_two(-exponent_of(scales_[row])); }

 private:
  // Returns the new scale over the old one.
  FLASH_INLINE float refit(int row, float largest, bool may_grow) {
    const float scaled = largest * scales_[row], old_inverse = inverse(row);
    if (scaled > kLargestFp16 || (may_grow && largest > 0 && scaled < kLowest)) {
      const int highest = max(exponent_of(scales_[row]), kHighestGrowth);
      scales_[row] = power_of_two(min(kTarget - exponent_of(largest), highest));
    }
    return scales_[row] * old_inverse;
  }

  float scales_[C::kLaneRows];
};

}  // namespace flash
