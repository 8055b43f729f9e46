// Causal masks and sliding windows. An owned row sees a band of streamed rows around the diagonal,
// cut off at the sequence's end.
#pragma once

#include "block/step.h"
#include "block/work.h"
#include "tile/accumulator.h"

namespace flash {

// Sets the scores outside `seen` to `hidden`, in one row of the step that starts at `first`.
template <class C>
FLASH_INLINE void hide_outside(Scores<C>& scores, int row, Span seen, int first,
                               float hidden = -kInfinity) {
  const u32 width = seen.is_empty() ? 0 : seen.end - seen.begin;
  const int lane_first = opaque(first + column_of(0) - seen.begin);
  FLASH_FOR(i, scores.kValues) {
    if (u32(lane_first + column_step(i)) >= width) scores.set(row, i, hidden);
  }
}

// Waves that issue their products together must also skip them together. So here they count as one
// wave, with all their rows.
template <class C>
class Mask {
  static constexpr int kRows = kProductWaves * C::kWaveRows;

 public:
  // Steps start at multiples of `alignment`, since dropout and the bias work on whole chunks.
  FLASH_INLINE Mask(const Params& p, const Work& work, int alignment = kChunk) {
    // On a route, each tile must lie within one square.
    if (C::kFollowsRoute && p.routes.headers) alignment = C::kTileRows;
    const Reach reach(p, work.sequence, C::kOwnsKeys);
    const Span seen = reach.from(work.block_rows, work.streamed.length);
    streamed = {seen.is_empty() ? seen.begin : seen.begin & -alignment, seen.end};
    if (C::kMaySplit && FLASH_RARELY(p.splits.of_rows > 1)) {
      const u32 share = uniform(work.split % p.splits.of_rows);
      streamed = streamed.share(share, p.splits.of_rows, kSplitGranule);
    }
    const Span rows = {work.wave_rows.begin - rows_of_earlier_waves(), work.wave_rows.end};
    low_ = rows.begin + reach.low;
    // A wave without rows gets a bound that no step reaches, so that it skips them all.
    high_ = rows.meets(work.block_rows) ? rows.begin + reach.high : -kRows;
    unmasked_starts_ = {low_ + kRows - 1, min(high_ + 1, streamed.end) - C::kStepRows + 1};
    unmasked_starts_.end = max(unmasked_starts_.end, unmasked_starts_.begin);
  }

  // The streamed rows that any row of the block sees, within its split.
  Span streamed;

  FLASH_INLINE void narrow_to(Span rows) {
    streamed = streamed.within(rows);
    unmasked_starts_.end =
        max(min(unmasked_starts_.end, streamed.end - C::kStepRows + 1), unmasked_starts_.begin);
  }

  // Whether the wave sees any of the step that starts at `first`.
  FLASH_INLINE bool sees_any(int first) const {
    if (!FLASH_RARELY(!sees_all(first))) return true;
    return first + C::kStepRows > low_ && first < min(high_ + kRows, streamed.end);
  }

  // Whether the wave sees all of the tile that starts at `first`. Two tiles never count, since they
  // need branches of their own: the first in a pipelined loop, which has no tile before it, and the
  // last of a head's queries, after which the stream may turn to the next head. Nor do those
  // that start at `limit` or later.
  FLASH_INLINE bool sees_whole_tile(int first, int limit) const {
    const int begin = max(low_ + kRows - 1, streamed.begin + C::kIsPipelined);
    const int end = min(min(high_ + 1, streamed.end - C::kOwnsKeys) - C::kTileRows + 1, limit);
    return u32(first) - u32(begin) < u32(max(end, begin)) - u32(begin);
  }

  // Whether some of the step is hidden from the wave.
  FLASH_INLINE bool cuts(Step step) const {
    return !step.is_whole && FLASH_RARELY(!sees_all(step.first));
  }

  // Sets the scores that the rows do not see to `hidden`.
  FLASH_INLINE void apply(Scores<C>& scores, Step step, float hidden = -kInfinity) const {
    if (!cuts(step)) return;
    FLASH_FOR(row, C::kLaneRows) {
      const int rows_down = opaque(C::row_in_wave(row)) + rows_of_earlier_waves();
      const Span seen = Span{low_ + rows_down, high_ + rows_down + 1}.within({0, streamed.end});
      hide_outside<C>(scores, row, seen, step.first, hidden);
    }
  }

  // Whether this very wave sees any of `rows`, whatever the others of its product see.
  FLASH_INLINE bool alone_sees_any(Span rows) const {
    const int down = rows_of_earlier_waves();
    return rows.meets(Span{low_ + down, high_ + down + C::kWaveRows}.within({0, streamed.end}));
  }

 private:
  static FLASH_INLINE int rows_of_earlier_waves() {
    return kProductWaves == 1 ? 0 : u32(wave_index()) % kProductWaves * C::kWaveRows;
  }

  FLASH_INLINE bool sees_all(int first) const {
    if constexpr (C::kPolicy.recomputes_work) {
      // The same test as below, without holding `unmasked_starts_` in registers.
      return first >= low_ + kRows - 1 && first + C::kStepRows <= min(high_ + 1, streamed.end);
    }
    return u32(first) - u32(unmasked_starts_.begin) <
           u32(unmasked_starts_.end) - u32(unmasked_starts_.begin);
  }

  // The first and the last row that the wave's first row sees.
  int low_, high_;
  // The wave sees all of a step that starts in this range.
  Span unmasked_starts_;
};

}  // namespace flash
