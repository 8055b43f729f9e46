// When a kernel's LongSums carry: between two tiles, and never in a loop of whole tiles, which thus
// pays nothing for it. It follows from the stream's position, so no register counts the terms,
// except on a route.
#pragma once

#include "block/work.h"
#include "tile/long_sum.h"

namespace flash {

// From the stream's next tile on, the tiles that start before this row are followed by no carry.
template <class C>
FLASH_INLINE int next_carry_limit(const auto& stream) {
  constexpr int kTerms = kTermsPerCarry<C>;
  const int first = stream.remaining.begin;
  if constexpr (kTerms == 0) {
    return __INT_MAX__;
  } else if constexpr (C::kFollowsRoute) {
    return first + kTerms - stream.route.rows_seen() % kTerms - C::kTileRows;
  } else {
    return (first | (kTerms - 1)) + 1 - C::kTileRows;
  }
}

// Call this between two tiles. It carries whenever the stream has passed a multiple of
// kTermsPerCarry: within a head, or in the rows of all the heads so far.
template <class C>
FLASH_INLINE void carry_if_due(const auto& stream, auto carry) {
  if constexpr (constexpr u32 kTerms = kTermsPerCarry<C>; kTerms > 0) {
    const Span rows = stream.remaining;
    bool is_due = rows.begin % kTerms < C::kTileRows;
    if constexpr (C::kFollowsRoute) {
      is_due = stream.route.saw_last_tile() && stream.route.rows_seen() % kTerms == 0;
    } else if constexpr (requires { stream.last_tile; }) {
      // This stream may have passed over the multiple.
      is_due = u32(stream.last_tile) / kTerms != u32(rows.begin) / kTerms;
    } else if constexpr (C::kOwnsKeys) {
      const u32 head_rows = rows.end - rows.begin;
      if (stream.is_at_start_of_head()) is_due = stream.head * head_rows % kTerms < head_rows;
    }
    if (FLASH_RARELY(is_due && !rows.is_empty())) carry();
  }
}

}  // namespace flash
