// Matrix products of a tile in registers and a tile in LDS.
#pragma once

#include "tile/accumulator.h"

namespace flash {

// One product, sums += left * right, whose right side is yet to be named.
template <class C, int kColumns, class Left>
class Product {
 public:
  static constexpr int kReadAhead = C::kPolicy.read_ahead;
  static constexpr int kOperands = Left::kOperands;
  static constexpr int kParts = Tile<C, kColumns>::kParts;
  static constexpr bool kWaitsInPairs = C::kPolicy.waits_in_pairs && kParts % 2 == 0;

  FLASH_INLINE Product(Tile<C, kColumns>& sums, const Left& left) : sums_(sums), left_(left) {}

  // Gets ready for the n-th fragment. Fragments come operand by operand.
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
    FLASH_FOR(matrix, C::kStacked) {
      Arch::Accumulator& sums = sums_.parts[matrix][n % kParts];
      sums = Arch::multiply_add(typename C::Element{}, operands_[matrix], right, sums);
    }
  }

 private:
  Tile<C, kColumns>& sums_;
  const Left& left_;
  Arch::Operand operands_[C::kStacked];
};

// One round of multiply_by, over its share of the terms in every strip.
template <class Right, class First, class... Rest>
FLASH_INLINE void multiply_round(int round, Right right, First first, Rest... rest) {
  constexpr int kFragments = First::kOperands * First::kParts;
  constexpr int kAhead = min(First::kReadAhead, kFragments);
  const auto read = [&](int n) {
    const int depth =
        n / First::kParts * kProductStrips * kStrip + round * (kStrip / Arch::kRounds);
    return right(depth, n % First::kParts * Arch::kMatrixColumns);
  };
  // Left alone, the compiler saves registers by reading each fragment just before its use, and
  // every product waits for LDS.
  Arch::Fragment fragments[kFragments];
  FLASH_FOR(n, kAhead) fragments[n] = read(n);
  // Of two fragments for different sums, taking the later one first saves a wait.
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

// Runs products of one shape that share their right side, reading each of its fragments once.
// right(depth, column) is the fragment that starts there.
template <class Right, class... Products>
FLASH_INLINE void multiply_by(Right right, Products... products) {
  if constexpr (Arch::kRounds == 1) {
    multiply_round(0, right, products...);
  } else {
#pragma nounroll
    for (int round = 0; round < Arch::kRounds; ++round) multiply_round(round, right, products...);
  }
}

// sums += left * right
template <class C, int kColumns, class Left, class Right>
FLASH_INLINE void multiply_add(Tile<C, kColumns>& sums, const Left& left, Right right) {
  multiply_by(right, Product<C, kColumns, Left>(sums, left));
}

}  // namespace flash
