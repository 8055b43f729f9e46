// Which streamed rows an owned row sees: a band around the diagonal, cut off at the sequence's end.
#pragma once

#include "block/work.h"
#include "tile/accumulator.h"

namespace flash {

// In one row of the step that starts at `first`.
template <class C>
FLASH_INLINE void hide_outside(Scores<C>& scores, int row, Span seen, int first) {
  const u32 width = seen.is_empty() ? 0 : seen.end - seen.begin;
  const int lane_first = opaque(first + column_of(0) - seen.begin);
  FLASH_FOR(i, scores.kValues) {
    if (u32(lane_first + column_step(i)) >= width) scores.set(row, i, -kInfinity);
  }
}

template <class C>
class Mask {
 public:
  // A step starts on a multiple of `alignment`. Dropout and the bias need whole chunks.
  FLASH_INLINE Mask(const Params& p, const Work& work, int alignment = kChunk) {
    // Owned row r sees the rows from r + low to r + high.
    const int diagonal = work.sequence.diagonal(p);
    const int low = C::kOwnsKeys ? -diagonal - p.right : diagonal - p.left;
    const int high = C::kOwnsKeys ? -diagonal + p.left : diagonal + p.right;
    const Span seen = Span{work.block_rows.begin + low, work.block_rows.end + high}.within(
        {0, work.streamed.length});
    streamed = {seen.is_empty() ? seen.begin : seen.begin & -alignment, seen.end};
    low_ = work.wave_rows.begin + low;
    // A wave without rows gets a bound that no step reaches, so shows_any is false.
    high_ = work.wave_rows.meets(work.block_rows) ? work.wave_rows.begin + high : -C::kWaveRows;
    whole_ = {low_ + C::kWaveRows - 1, min(high_ + 1, streamed.end) - C::kStepRows + 1};
    whole_.end = max(whole_.end, whole_.begin);
  }

  // What the block sees.
  Span streamed;

  FLASH_INLINE void narrow_to(Span rows) {
    streamed = streamed.within(rows);
    whole_.end = max(min(whole_.end, streamed.end - C::kStepRows + 1), whole_.begin);
  }

  // Whether the wave sees any of the step that starts at `first`.
  FLASH_INLINE bool shows_any(int first) const {
    if (!FLASH_RARELY(!shows_all(first))) return true;
    return first + C::kStepRows > low_ && first < min(high_ + C::kWaveRows, streamed.end);
  }

  // Sets hidden scores to -inf. Only steps on an edge pay.
  FLASH_INLINE void apply(Scores<C>& scores, int first) const {
    if (!FLASH_RARELY(!shows_all(first))) return;
    FLASH_FOR(row, C::kLaneRows) {
      const int rows_down = opaque(C::row_in_wave(row));
      const Span seen = Span{low_ + rows_down, high_ + rows_down + 1}.within({0, streamed.end});
      hide_outside<C>(scores, row, seen, first);
    }
  }

 private:
  FLASH_INLINE bool shows_all(int first) const {
    if constexpr (C::kPolicy.forgets_work) {
      // The same test, without holding whole_ in registers.
      return first >= low_ + C::kWaveRows - 1 &&
             first + C::kStepRows <= min(high_ + 1, streamed.end);
    }
    return u32(first) - u32(whole_.begin) < u32(whole_.end) - u32(whole_.begin);
  }

  // The first and the last row that the wave's first row sees.
  int low_, high_;
  // Where a step starts if the wave sees all of it.
  Span whole_;
};

}  // namespace flash
