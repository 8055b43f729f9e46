// Parts of a step's scores. Vector work is written for a part, so that it can be dealt out between
// the matrix instructions of a product.
#pragma once

#include "tile/config.h"

namespace flash {

// How many of a step's scores a lane holds.
template <class C>
constexpr int kLaneScores = C::kLaneRows * C::kStepRows / Arch::kLanesPerRow;

// A lane's values from kBegin to kEnd, in the order in which a product consumes them.
template <class C, int kBegin, int kEnd>
struct Part {
  static constexpr bool kIsFirst = kBegin == 0, kIsLast = kEnd == kLaneScores<C>;

  static constexpr bool starts_before(int value) { return kBegin < value; }

  // Work that has nothing to do with the scores picks its moment by this. Of all the parts of a
  // step, exactly one has the value that lies `n / of` of the way through.
  static constexpr bool is_at(int n, int of) {
    return kBegin <= n * kLaneScores<C> / of && n * kLaneScores<C> / of < kEnd;
  }

  // For work that several products share: calls work(part) with as much of share number kShare as
  // this is of a whole step, unless that is nothing.
  template <int kShare, int kShares>
  static FLASH_INLINE void within_share(auto work) {
    constexpr int kBefore = kShare * kLaneScores<C>;
    constexpr int kFrom = ceil_div(kBefore + kBegin, kShares),
                  kTo = ceil_div(kBefore + kEnd, kShares);
    if constexpr (kFrom < kTo) work(Part<C, kFrom, kTo>{});
  }

  // Calls visit(row, i) for each value.
  static FLASH_INLINE void for_each(auto visit) {
    FLASH_FOR(n, kEnd - kBegin) {
      const int chunk = (kBegin + n) / kChunk;
      visit(chunk % C::kLaneRows, chunk / C::kLaneRows * kChunk + (kBegin + n) % kChunk);
    }
  }
};

template <class C>
using AllValues = Part<C, 0, kLaneScores<C>>;

// Calls work(part) with share number kShare of kShares, unless that is empty.
template <class C, int kShare, int kShares>
FLASH_INLINE void do_share(auto work) {
  constexpr int kBegin = ceil_div(kShare * kLaneScores<C>, kShares);
  constexpr int kEnd = ceil_div((kShare + 1) * kLaneScores<C>, kShares);
  if constexpr (kBegin < kEnd) work(Part<C, kBegin, kEnd>{});
}

struct NoWork {
  FLASH_INLINE void operator()(auto) const {}
};

}  // namespace flash
