// Sums over a whole stream that keep their accuracy at any length.
//
// A running sum rounds each term to its own last bit. Once it holds one large term, such as an
// attention sink's, it rounds small ones away altogether, and thousands of those add up. The matrix
// units of NVIDIA and RDNA also truncate as they add, so there any long sum drifts. Both errors are
// in proportion to the running sum. So from time to time most of it is set aside, and the terms
// that follow are added to the small remainder.
#pragma once

#include "tile/accumulator.h"

namespace flash {

// The streamed rows between two carries of a LongSum, or 0 if it needs none. In fp32, the terms
// that follow a large one can lose 2^-24 of it each. 16-bit results have 13 bits fewer, and their
// gradients have no such large term, so those need carries only against drift.
template <class C>
constexpr int kTermsPerCarry = [] {
  if (C::kIsDbias || C::kIsFp8) return 0;
  // These lack the registers. Where sums drift, the plan gives them no long ones.
  if (C::kWorksOnBand && (!C::kOwnsKeys || C::kIsFp16)) return 0;
  if (C::kIsFp32) return 128;
  constexpr bool kDrifts = requires { C::Family::kLongSumsDrift; };
  return C::kIsForward || kDrifts ? 8192 : 0;
}();

// Kahan's method.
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
// There are no registers for a second accumulator, so the bulk of the sum lives in the result's own
// rows in global memory, and the registers hold only the remainder and the latest terms. A 16-bit
// kernel keeps the bulk in bf16, which fits any result. That loses nothing, since the remainder has
// what bf16 cannot hold. A lane reads back only what it wrote itself, so this needs no barrier.
//
// A row's bulk is stored in a unit that the kernel chooses, and that it scales whenever it scales
// the sum, so that the bulk need not be touched. unit_of(row) gives it. `rows` are the result's,
// with load_raw and store_raw.
template <class C>
class LongSum : public Accumulator<C, C::kSliceDim> {
  using Latest = Accumulator<C, C::kSliceDim>;
  static constexpr int kChunks = Latest::kValues / kChunk;

 public:
  // With the implicit constructor, clang 22 moves the last products of the dK/dV kernel away from
  // the vector work that they should hide. The test of the main loops' cycles shows that.
  FLASH_INLINE LongSum() {}

  FLASH_INLINE void carry(const auto& rows, auto unit_of) { carry(rows, unit_of, unit_of); }

  // Moves as much as the bulk can take out of the registers. It then has the unit
  // next_unit_of(row), which must be 1 in fp32.
  FLASH_INLINE void carry(const auto& rows, auto unit_of, auto next_unit_of) {
    FLASH_FOR(row, C::kLaneRows) {
      const float old_unit = has_bulk_ ? unit_of(row) : 0;
      // With no usable unit, the bulk becomes 0 and the registers keep everything.
      const float unit = next_unit_of(row), inverse = unit < __FLT_MIN__ ? 0 : reciprocal(unit);
      for_each_chunk(rows, row, old_unit, [&](int first, auto bulk) {
        Chunk stored = {};
        FLASH_FOR(n, kChunk) {
          const float latest = (*this)(row, first + n), sum = bulk(n) + latest;
          float remainder;
          if constexpr (C::kIsFp32) {
            stored[n] = bit_cast<u32>(sum);
            remainder = latest - (sum - bulk(n));
          } else {
            const u32 truncated = bit_cast<u32>(sum * inverse) & 0xffff0000;
            stored[n / 2] |= truncated >> (n % 2 == 0 ? 16 : 0);
            remainder = fma(-bit_cast<float>(truncated), unit, sum);
          }
          // `opaque` makes the compiler compute the remainder here. It would otherwise put them all
          // off until after the last store, and run out of registers for their operands.
          this->set(row, first + n, bit_cast<float>(opaque(bit_cast<int>(remainder))));
        }
        rows.store_raw(row, first, in_other_order(stored));
      });
    }
    has_bulk_ = true;
  }

  // find_rows() is called only if there is a bulk.
  FLASH_INLINE Latest total(auto find_rows, auto unit_of) const {
    Latest sums = *this;
    if constexpr (kTermsPerCarry<C> > 0) {
      if (!has_bulk_) return sums;
      const auto rows = find_rows();
      FLASH_FOR(row, C::kLaneRows) {
        for_each_chunk(rows, row, unit_of(row), [&](int first, auto bulk) {
          FLASH_FOR(n, kChunk) sums.set(row, first + n, bulk(n) + sums(row, first + n));
        });
      }
    }
    return sums;
  }

 private:
  // Calls visit(first, bulk) for each chunk of a row, where bulk(n) is that of the lane's value
  // `first + n`. A few loads are in flight at a time: one would wait for memory too often, and all
  // of them would not fit the registers.
  FLASH_INLINE void for_each_chunk(const auto& rows, int row, float unit, auto visit) const {
    constexpr int kInFlight = largest_divisor(kChunks, C::kPolicy.carry_loads);
    FLASH_FOR(group, kChunks / kInFlight) {
      const int first = group * kInFlight * kChunk;
      Chunk loaded[kInFlight];
      FLASH_FOR(i, kInFlight) loaded[i] = rows.load_raw(row, first + i * kChunk, has_bulk_);
      FLASH_FOR(i, kInFlight) {
        const Chunk stored = in_other_order(loaded[i]);
        visit(first + i * kChunk, [&](int n) {
          const u32 word = stored[n / kWordElements];
          return unit * (C::kIsFp32 ? bit_cast<float>(word) : bf16_of_pair(word, n % 2));
        });
      }
      scheduling_fence();
    }
  }

  // From the order of a product's results to that of the columns, and back: see in_chunks. The
  // bulk must lie in its own columns, since those past the head dim are not stored.
  static FLASH_INLINE Chunk in_other_order(Chunk pairs) {
    if constexpr (requires { C::Family::transposed_in_quad(f32x4{}); }) {
      return bit_cast<Chunk>(C::Family::transposed_in_quad(bit_cast<f32x4>(pairs)));
    }
    return pairs;
  }

  bool has_bulk_ = false;
};

// The unit of a sum that is never scaled.
struct UnitOfOne {
  FLASH_INLINE float operator()(int) const { return 1; }
};

}  // namespace flash
