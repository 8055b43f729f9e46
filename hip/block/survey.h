// Finds the squares of scores that a mask, or a bias of -inf, hides altogether.
#pragma once

#include "block/work.h"

namespace flash {

constexpr int kSurveySquares = 8, kSurveyKeys = kSurveySquares * kSquare;

// Some rows of a tensor that has an element for each score.
struct ScoreRows {
  u32 sequence;
  Span heads, queries;
};

// Bit n says whether `tensor` shows any of the rows a key in the nth square from `keys.begin` on.
// An element with `hiding_bits` shows nothing. All lanes of a wave take part.
//
// It stops once all squares are shown, so a dense tensor costs only its first row.
template <class Element>
FLASH_INLINE u32 shown_squares(const Elements& tensor, Element hiding_bits, ScoreRows rows,
                               Span keys) {
  constexpr int kLoadsPerSquare = kSquare / Arch::kWaveSize;
  const int squares = min(ceil_div(keys.end - keys.begin, kSquare), kSurveySquares);
  const u32 all = (1 << squares) - 1;
  const int last_head = tensor.head_stride ? rows.heads.end - 1 : rows.heads.begin;
  const int last_query = tensor.row_stride ? rows.queries.end - 1 : rows.queries.begin;
  u32 shown = 0;
  for (int head = rows.heads.begin; head <= last_head && shown != all; ++head) {
    for (int query = rows.queries.begin; query <= last_query && shown != all; ++query) {
      const u64 line = tensor.address(rows.sequence, head, query, 0);
      const int first = opaque(keys.begin + Arch::lane());
      u32 own = 0;
      FLASH_FOR(n, kSurveySquares * kLoadsPerSquare) {
        const u32 key = min(first + n * Arch::kWaveSize, keys.end - 1);
        const Element element = global_load<Element>(line + key * tensor.column_stride);
        own |= u32(element != hiding_bits) << n / kLoadsPerSquare;
      }
      FLASH_FOR(n, kSurveySquares) shown |= u32(vote_any(own >> n & 1)) << n & all;
    }
  }
  return shown;
}

}  // namespace flash
