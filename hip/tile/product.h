// Matrix products whose left side is in registers, and whose right side is read from LDS. A
// fragment is the part of the right side that one matrix instruction takes.
#pragma once

#include "tile/accumulator.h"

namespace flash {

// The accumulator and the left side of `sums += left * right`. multiply_by supplies the right side.
template <class C, int kColumns, class Left>
class Product {
 public:
  static constexpr int kReadAhead = C::kPolicy.read_ahead;
  static constexpr int kOperands = Left::kOperands;
  static constexpr int kParts = Accumulator<C, kColumns>::kParts;
  static constexpr bool kWaitsInPairs = C::kPolicy.waits_in_pairs && kParts % 2 == 0;

  FLASH_INLINE Product(Accumulator<C, kColumns>& sums, const Left& left)
      : sums_(sums), left_(left) {}

  // Makes the left operand for the n-th fragment. kParts consecutive fragments share one.
  FLASH_INLINE void prepare(int n, int round) {
    if (n % kParts != 0) return;
    FLASH_FOR(matrix, C::kStacked) {
      operands_[matrix] = left_.operand(matrix, n / kParts);
      if constexpr (Arch::kRounds > 1) {
        operands_[matrix] = C::Family::in_round(operands_[matrix], round);
      }
    }
  }

  FLASH_INLINE void add(int n, Arch::Fragment right) {
    FLASH_FOR(instruction, kProductInstructions) add(n, right, instruction);
  }

  FLASH_INLINE void add(int n, Arch::Fragment right, int instruction) {
    constexpr typename C::Element type;
    FLASH_FOR(matrix, C::kStacked) {
      Arch::Accumulator& sums = sums_.parts[matrix][n % kParts];
      if constexpr (kProductInstructions > 1) {
        sums = C::Family::multiply_add(type, operands_[matrix], right, sums, instruction);
      } else {
        sums = C::Family::multiply_add(type, operands_[matrix], right, sums);
      }
    }
  }

  // These three are for kHasAsyncProducts. The compiler must leave the registers of a product alone
  // while it runs, so they are pinned before it starts and after it has ended.
  FLASH_INLINE auto pinned_left() {
    pin_sums();
    struct {
      decltype(left_.operand(0, 0)) operands[kOperands];
    } left;
    FLASH_FOR(n, kOperands) C::Family::pin(left.operands[n] = left_.operand(0, n));
    return left;
  }

  FLASH_INLINE void start(const auto& left, const auto& right) {
    FLASH_FOR(n, kOperands) {
      C::Family::template start_multiply_add<kParts>(typename C::Element{}, left.operands[n],
                                                     right(n * kStrip, 0), sums_.parts[0]);
    }
  }

  FLASH_INLINE void pin_sums() { FLASH_FOR(part, kParts) C::Family::pin(sums_.parts[0][part]); }

  // A loop of whole tiles has no branch between its products that would keep them in place.
  FLASH_INLINE void finish() const {
    if constexpr (C::kPolicy.has_whole_tile_loop && !C::kPolicy.interleaves) sums_.compute_here();
  }

 private:
  Accumulator<C, kColumns>& sums_;
  const Left& left_;
  Arch::Operand operands_[C::kStacked];
};

// Matrix instructions do a product in one round. Chips without them take Arch::kRounds, each of
// which sums over its share of every strip.
template <class Right, class First, class... Rest>
FLASH_INLINE void multiply_round(int round, Right right, First first, Rest... rest) {
  constexpr int kFragments = First::kOperands * First::kParts;
  constexpr int kAhead = min(First::kReadAhead, kFragments);
  const auto read = [&](int n) {
    const int depth =
        n / First::kParts * kProductStrips * kStrip + round * (kStrip / Arch::kRounds);
    return right(depth, n % First::kParts * Arch::kMatrixColumns);
  };
  // The first fragments are read ahead. The compiler would otherwise save registers by reading each
  // just before its use, and every product would wait for LDS.
  Arch::Fragment fragments[kFragments];
  FLASH_FOR(n, kAhead) fragments[n] = read(n);
  // Reads from LDS finish in order. So if two fragments go to different accumulators, multiplying
  // the later one first lets one wait cover both.
  constexpr int kTogether = First::kWaitsInPairs ? 2 : 1;
  FLASH_FOR(group, kFragments / kTogether) {
    const int n = group * kTogether;
    first.prepare(n, round);
    (rest.prepare(n, round), ...);
    FLASH_FOR(i, kTogether) {
      if (n + i + kAhead < kFragments) fragments[n + i + kAhead] = read(n + i + kAhead);
    }
    FLASH_FOR(i, kTogether) {
      const int next = n + kTogether - 1 - i;
      matrix_scheduling_fence();
      first.add(next, fragments[next]);
      (rest.add(next, fragments[next]), ...);
    }
    matrix_scheduling_fence();
  }
}

// For kHasAsyncProducts: starts a product, calls meanwhile(), and waits for the product.
template <class C, int kColumns, class Left>
FLASH_INLINE void multiply_async(const auto& right, Product<C, kColumns, Left> product,
                                 auto meanwhile) {
  const auto left = product.pinned_left();
  C::Family::begin_products();
  product.start(left, right);
  C::Family::end_products();
  meanwhile();
  C::Family::wait_for_products();
  product.pin_sums();
}

// Runs products that have one shape and the same right side, and reads each fragment once for all
// of them. right(depth, column) reads the fragment that starts at that row and column of the right
// side.
template <class Right, class... Products>
FLASH_INLINE void multiply_by(Right right, Products... products) {
  if constexpr (kHasAsyncProducts) {
    (multiply_async(right, products, [] {}), ...);
  } else if constexpr (Arch::kRounds == 1) {
    multiply_round(0, right, products...);
    (products.finish(), ...);
  } else {
#pragma nounroll
    for (int round = 0; round < Arch::kRounds; ++round) multiply_round(round, right, products...);
  }
}

// sums += left * right
template <class C, int kColumns, class Left, class Right>
FLASH_INLINE void multiply_add(Accumulator<C, kColumns>& sums, const Left& left, Right right) {
  multiply_by(right, Product<C, kColumns, Left>(sums, left));
}

}  // namespace flash
