// The sums of the values that a lane holds of each row of a step, a Part at a time.
#pragma once

#include "tile/accumulator.h"

namespace flash {

template <class C>
class LaneSums {
 public:
  FLASH_INLINE void add(const Scores<C>& values, auto part) {
    part.for_each(
        [&](int row, int i) { set(row, i == 0 ? values(row, i) : sums_[row] + values(row, i)); });
  }

  FLASH_INLINE void add(const RoundedScores<C>& values, auto part) {
    if constexpr (adds_at_once()) {
      if constexpr (part.kIsLast) FLASH_FOR(row, C::kLaneRows) sums_[row] = values.lane_sum(row);
    } else {
      part.for_each(
          [&](int row, int i) { set(row, i == 0 ? values(row, i) : sums_[row] + values(row, i)); });
    }
  }

  // After the last Part.
  FLASH_INLINE float operator[](int row) const { return sums_[row]; }

 private:
  // A dot product adds two elements in one instruction. On CDNA it waits for the matrix unit to
  // fall idle, so all of them come together at the end.
  static constexpr bool adds_at_once() {
    if constexpr (C::kPolicy.interleaves) {
      return C::Family::adds_by_dot_product(typename C::Element{});
    }
    return true;
  }

  FLASH_INLINE void set(int row, float sum) {
    sums_[row] = sum;
    if constexpr (C::kPolicy.interleaves) compute_here(sum);
  }

  float sums_[C::kLaneRows];
};

}  // namespace flash
