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

  // Work that has nothing to do with the scores picks its moment by this. Of all the parts of a
  // step, exactly one has the value that lies `n / of` of the way through.
  static constexpr bool is_at(int n, int of) {
    return kBegin <= n * kLaneScores<C> / of && n * kLaneScores<C> / of < kEnd;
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
