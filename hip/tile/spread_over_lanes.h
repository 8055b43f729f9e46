// A number for each of a lane's rows, which the lanes of a row agree on and seldom need. If they
// share several rows, each lane holds only some of the numbers, to save registers.
#pragma once

#include "tile/accumulator.h"

namespace flash {

template <class C>
class SpreadOverLanes {
  static constexpr int kLanes = C::kLaneRows > 1 ? Arch::kLanesPerRow : 1;

 public:
  FLASH_INLINE float operator()(int row) const {
    const float own = holds(row) ? numbers_[row / kLanes] : 0;
    return kLanes == 1 ? own : sum_across_row(own);
  }

  FLASH_INLINE void set(int row, float number) {
    if (holds(row)) numbers_[row / kLanes] = number;
  }

  FLASH_INLINE void scale(int row, float factor) { set(row, numbers_[row / kLanes] * factor); }

 private:
  static FLASH_INLINE bool holds(int row) {
    return kLanes == 1 || Arch::chunk_in_strip() == row % kLanes;
  }

  float numbers_[ceil_div(C::kLaneRows, kLanes)] = {};
};

}  // namespace flash
