// Keeping gradients inside fp16's narrow range, by powers of two that are undone in fp32.
// bf16 has the range of fp32, and pays nothing here.
#pragma once

#include "tile/accumulator.h"

namespace flash {

// Whether dO is scaled up, because the matrix instructions would flush its subnormals to zero.
template <class C>
constexpr bool kScalesDout = C::kIsFp16 && Arch::kFlushesSubnormals;

// The log2 of a scale for values up to `bound`. 2^10 makes every fp16 normal. If that would
// overflow, the scale is smaller, and what stays subnormal is below 2^-29 of the bound.
FLASH_INLINE int dout_log2_scale_for(float bound) { return clamp(15 - exponent_of(bound), 0, 10); }

// A scale for each owned row of dS, which adapts during the main loop like online softmax's
// reference.
//
// No bound known beforehand is tight enough: dS can be any amount smaller than P * |dO| * |V|. The
// scale shrinks as soon as a value would overflow. It also grows again, so that a long tail of
// small values behind a large one does not underflow. Such a tail matters only if it has thousands
// of values, so growth is checked once every kRowsPerCheck streamed rows.
template <class C, bool kMayBeNegative = false>
class GradientScale {
  // A new scale puts the step's largest value just above 2^kTarget, which leaves room for larger
  // ones.
  static constexpr int kTarget = 12;
  static constexpr float kLargestFp16 = 65504;
  static constexpr int kFirstExponent = 64;
  // The scale grows if the step's largest value has fallen below this.
  static constexpr float kLowest = 1;
  static constexpr int kRowsPerCheck = 512;
  // The scale grows to at most 2 to this power, which keeps the sums so far finite in fp32.
  static constexpr int kHighestGrowth = 24;

 public:
  FLASH_INLINE GradientScale() {
    FLASH_FOR(row, C::kLaneRows) scales_[row] = C::kIsFp16 ? power_of_two(kFirstExponent) : 1;
  }

  // Scales the `ds` of the step that follows `first` streamed rows. When a row's scale changes,
  // rescale(row, factor) updates the sums so far.
  FLASH_INLINE void fit(Scores<C>& ds, int first, auto rescale) {
    if constexpr (C::kIsFp16) {
      measure(ds, AllValues<C>{});
      if (FLASH_RARELY(may_change(first))) change(first, rescale);
      FLASH_FOR(row, C::kLaneRows) ds.scale_row(row, scales_[row]);
    }
  }

  // The same a Part at a time, into `rounded`, leaving `ds` as it is. Between matrix instructions
  // it rounds with the old scale, on the bet that this will stay.
  FLASH_INLINE void round(RoundedScores<C>& rounded, const Scores<C>& ds, int first, auto part,
                          auto rescale) {
    const auto scaled_ds = [&](int row, int i) { return scaled(row, ds(row, i)); };
    constexpr bool kBets = C::kIsFp16 && C::kPolicy.interleaves;
    if constexpr (C::kIsFp16) measure(ds, part);
    if constexpr (kBets) rounded.assign(part, scaled_ds);
    if constexpr (C::kIsFp16 && part.kIsLast) {
      if (FLASH_RARELY(may_change(first))) {
        change(first, rescale);
        if constexpr (kBets) rounded.assign(AllValues<C>{}, scaled_ds);
      }
    }
    if constexpr (!kBets) rounded.assign(part, scaled_ds);
  }

  FLASH_INLINE float scaled(int row, float value) const {
    return C::kIsFp16 ? value * scales_[row] : value;
  }

  // The factor that takes the scale out again.
  FLASH_INLINE float inverse(int row) const {
    return with_sign(row, power_of_two(-exponent_of(scales_[row])));
  }

  FLASH_INLINE float magnitude(int row) const {
    return kMayBeNegative ? fabs(scales_[row]) : scales_[row];
  }

  FLASH_INLINE void negate(auto rescale) {
    static_assert(kMayBeNegative);
    FLASH_FOR(row, C::kLaneRows) {
      scales_[row] = -scales_[row];
      rescale(row, -1);
    }
  }

 private:
  FLASH_INLINE float with_sign(int row, float value) const {
    return kMayBeNegative ? __builtin_copysignf(value, scales_[row]) : value;
  }

  FLASH_INLINE void measure(const Scores<C>& ds, auto part) {
    // Two values at a time make one v_max3.
    part.for_each([&](int row, int i) {
      if (i % 2 == 0) return;
      largest_[row] =
          fmax(fmax(i == 1 ? 0 : largest_[row], fabs(ds(row, i - 1))), fabs(ds(row, i)));
      if constexpr (C::kPolicy.interleaves) compute_here(largest_[row]);
    });
  }

  static FLASH_INLINE bool may_grow(int first) { return u32(first) % kRowsPerCheck < C::kStepRows; }

  FLASH_INLINE bool may_change(int first) const {
    bool overflows = false;
    FLASH_FOR(row, C::kLaneRows) overflows |= largest_[row] * magnitude(row) > kLargestFp16;
    return vote_any(overflows | may_grow(first));
  }

  FLASH_INLINE void change(int first, auto rescale) {
    FLASH_FOR(row, C::kLaneRows) {
      rescale(row, refit(row, max_across_row(largest_[row]), may_grow(first)));
    }
  }

  // Returns the new scale over the old one.
  FLASH_INLINE float refit(int row, float largest, bool may_grow) {
    const float scaled = largest * magnitude(row), old_inverse = inverse(row);
    if (scaled > kLargestFp16 || (may_grow && largest > 0 && scaled < kLowest)) {
      const int highest = max(exponent_of(scales_[row]), kHighestGrowth);
      scales_[row] = with_sign(row, power_of_two(min(kTarget - exponent_of(largest), highest)));
    }
    return scales_[row] * old_inverse;
  }

  float scales_[C::kLaneRows];
  float largest_[C::kLaneRows];  // Of the lane's values in the current step.
};

}  // namespace flash
