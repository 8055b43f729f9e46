// Sums over a whole stream that keep fp32's accuracy at any length.
//
// A running sum rounds each term to its own last bit. Once it holds one large term, such as an
// attention sink's, it rounds small ones away altogether, and thousands of those add up. The fp32
// kernels therefore carry what rounding leaves over into the next addition (Kahan's method). The
// 16-bit kernels, whose results have 13 bits fewer, use plain sums and pay nothing here.
#pragma once

#include "tile/accumulator.h"

namespace flash {

class CompensatedSum {
 public:
  FLASH_INLINE void operator+=(float term) {
    remainder_ += term;
    const float sum = bulk_ + remainder_;
    remainder_ -= sum - bulk_;
    bulk_ = sum;
  }

  FLASH_INLINE void operator*=(float factor) {
    bulk_ *= factor;
    remainder_ *= factor;
  }

  FLASH_INLINE operator float() const { return bulk_ + remainder_; }

 private:
  float bulk_ = 0, remainder_ = 0;
};

// One number that is summed along a row. Declare it with `{}`, so that it starts at zero.
template <class C>
using RowSum = Either<C::kIsFp32, CompensatedSum, float>;

// The accumulator of a result: the output, dQ, dK or dV.
//
// There are no registers for a second accumulator, so in fp32 the bulk of the sum lives in the
// result's own rows in global memory, and the registers hold only the remainder and the latest
// terms. A lane reads back only what it wrote itself, so this needs no barrier.
//
// `find_rows()` gives those rows, with load_quad and store_quad. It is called only when they are
// needed, so that their addresses take no registers in the main loop.
template <class C>
class LongSum : public Accumulator<C, C::kSliceDim> {
  using Latest = Accumulator<C, C::kSliceDim>;
  static constexpr int kQuads = Latest::kValues / 4;
  // The terms that follow a large one until the next carry can lose 2^-24 of it each.
  static constexpr int kTermsPerCarry = 128;
  static constexpr int kStepsPerCarry = ceil_div(kTermsPerCarry, C::kStepRows);

 public:
  FLASH_INLINE LongSum() { FLASH_FOR(row, C::kLaneRows) bulk_scales_[row] = 1; }

  FLASH_INLINE void scale_row(int row, float factor) {
    Latest::scale_row(row, factor);
    bulk_scales_[row] *= factor;
  }

  // Call this after each step's product.
  FLASH_INLINE void end_step(auto find_rows) {
    if constexpr (C::kIsFp32) {
      if (FLASH_RARELY(++steps_ % kStepsPerCarry == 0)) carry(find_rows());
    }
  }

  FLASH_INLINE Latest total(auto find_rows) const {
    Latest sums = *this;
    if constexpr (C::kIsFp32) {
      if (steps_ < kStepsPerCarry) return sums;
      for_each_quad(find_rows(), [&](int row, int quad, f32x4 bulk) {
        FLASH_FOR(i, 4) sums.set(row, 4 * quad + i, bulk[i] + sums(row, 4 * quad + i));
      });
    }
    return sums;
  }

 private:
  // Moves as much as fp32 can take from the registers to the bulk.
  FLASH_INLINE void carry(const auto& rows) {
    if (steps_ == kStepsPerCarry) {
      FLASH_FOR(row, C::kLaneRows) FLASH_FOR(quad, kQuads) rows.store_quad(row, quad, f32x4{});
    }
    for_each_quad(rows, [&](int row, int quad, f32x4 bulk) {
      f32x4 sum;
      FLASH_FOR(i, 4) {
        const float latest = (*this)(row, 4 * quad + i);
        sum[i] = bulk[i] + latest;
        // `opaque` makes the compiler compute the remainder here. It would otherwise put them all
        // off until after the last store, and run out of registers for their operands.
        const int remainder = opaque(bit_cast<int>(latest - (sum[i] - bulk[i])));
        this->set(row, 4 * quad + i, bit_cast<float>(remainder));
      }
      rows.store_quad(row, quad, sum);
    });
    FLASH_FOR(row, C::kLaneRows) bulk_scales_[row] = 1;
  }

  // Calls visit(row, quad, bulk) for every four of the lane's values. A few loads are in flight at
  // a time: one would wait for memory too often, and all of them would not fit the registers.
  FLASH_INLINE void for_each_quad(const auto& rows, auto visit) const {
    constexpr int kInFlight = min(kQuads, C::kPolicy.carry_loads);
    FLASH_FOR(row, C::kLaneRows) FLASH_FOR(group, kQuads / kInFlight) {
      const int first = group * kInFlight;
      f32x4 bulk[kInFlight];
      FLASH_FOR(n, kInFlight) bulk[n] = rows.load_quad(row, first + n);
      FLASH_FOR(n, kInFlight) visit(row, first + n, bulk[n] * bulk_scales_[row]);
      scheduling_fence();
    }
  }

  u32 steps_ = 0;
  // What each row has been multiplied by since its bulk was stored.
  float bulk_scales_[C::kLaneRows];
};

}  // namespace flash
