// Products with other work between their matrix instructions.
//
// On CDNA the vector unit can run while a matrix instruction does, but a wave issues its
// instructions in order. So the two overlap only if they alternate in the code, and the compiler
// does not arrange that by itself.
#pragma once

#include "tile/product.h"

namespace flash {

// The right side of a product, kDepth by kColumns, as a list of fragments. read(depth, column)
// reads the one that starts there.
template <class C, int kDepth, int kColumns, class Read>
class Fragments {
  static constexpr int kAcross = kColumns / Arch::kMatrixColumns;
  static constexpr int kFragmentDepth = kProductStrips * kStrip;

 public:
  static constexpr int kCount = kDepth / kFragmentDepth * kAcross;
  static constexpr int kAhead = min(C::kPolicy.read_ahead, kCount);

  FLASH_INLINE explicit Fragments(Read read) : read_(read) {}

  FLASH_INLINE Arch::Fragment operator()(int depth, int column) const {
    return read_(depth, column);
  }

  // Call this beside the product before. Towards the end of that, it reads the first fragments, so
  // that the matrix unit need not wait for LDS between the two.
  FLASH_INLINE void read_ahead(auto part) {
    if constexpr (C::kPolicy.interleaves) {
      FLASH_FOR(n, kAhead) {
        if (part.is_at(kCount - kAhead + n, kCount)) ahead_[n] = read(n);
      }
      has_read_ahead_ = true;
    }
  }

  FLASH_INLINE Arch::Fragment operator[](int n) const {
    return n < kAhead && has_read_ahead_ ? ahead_[n] : read(n);
  }

 private:
  FLASH_INLINE Arch::Fragment read(int n) const {
    return read_(n / kAcross * kFragmentDepth, n % kAcross * Arch::kMatrixColumns);
  }

  Read read_;
  bool has_read_ahead_ = false;
  Arch::Fragment ahead_[max(kAhead, 1)];
};

// sums += left * right, and beside(part) for all Parts of a step. That work must not depend on the
// product. Where the policy interleaves, a share of it follows each matrix instruction. Elsewhere
// all of it comes first.
template <class C, int kColumns, class Left, class Right>
FLASH_INLINE void multiply_add(Accumulator<C, kColumns>& sums, const Left& left, const Right& right,
                               auto beside) {
  if constexpr (!C::kPolicy.interleaves) {
    beside(AllValues<C>{});
    multiply_add(sums, left, right);
  } else if constexpr (kHasAsyncProducts) {
    multiply_async(right, Product(sums, left), [&]() FLASH_FLATTEN { beside(AllValues<C>{}); });
  } else {
    Product<C, kColumns, Left> product(sums, left);
    constexpr int kInstructions = Right::kCount * kProductInstructions;
    Arch::Fragment fragments[Right::kCount];
    FLASH_FOR(n, Right::kAhead) fragments[n] = right[n];
    for_each_constant<kInstructions>([&](auto index) FLASH_FLATTEN {
      constexpr int n = index / kProductInstructions, instruction = index % kProductInstructions;
      // As in multiply_round, the later of two fragments goes first.
      constexpr int next = product.kWaitsInPairs ? n ^ 1 : n;
      if constexpr (instruction == 0) product.prepare(n, 0);
      scheduling_fence();
      product.add(next, fragments[next], instruction);
      scheduling_fence();
      if constexpr (instruction == 0 && n + Right::kAhead < Right::kCount) {
        fragments[n + Right::kAhead] = right[n + Right::kAhead];
      }
      do_share<C, index, kInstructions>(beside);
    });
    scheduling_fence();
  }
}

// The same, where start() first sets the sums. That comes as late as it can, to save registers.
template <class C, int kColumns, class Left, class Right>
FLASH_INLINE void multiply_from(auto start, Accumulator<C, kColumns>& sums, const Left& left,
                                const Right& right, auto beside) {
  if constexpr (C::kPolicy.interleaves) {
    start();
    multiply_add(sums, left, right, beside);
  } else {
    beside(AllValues<C>{});
    start();
    multiply_add(sums, left, right);
  }
}

}  // namespace flash
