// The mask of the decode kernel: which slots each row sees, within this block's split.
#pragma once

#include "block/mask.h"
#include "decode/shown_keys.h"

namespace flash {

template <class C>
class SlotMask {
 public:
  FLASH_INLINE SlotMask(const DecodeParams& p, const GroupWork& work, const GroupRows<C>& rows,
                        Span used)
      : left_(p.left), right_(p.right) {
    const int diagonal = p.is_bottom_right ? used.end - work.queries.length : used.begin;
    const auto slot_under = [&](int row) { return diagonal + uniform(u32(row) / work.group); };
    const auto seen_by_any = [&](Span group_rows) {
      return Span{slot_under(group_rows.begin) - left_,
                  slot_under(group_rows.end - 1) + right_ + 1};
    };
    Span seen = seen_by_any(work.block_rows).within(used);
    // Then each tile lies within one square.
    if (!C::kIsLatent && may_hide_keys(p) && !seen.is_empty()) seen.begin &= -C::kTileRows;
    streamed = split_of(seen, work.split, p.splits.of_rows);

    const Span wave_rows =
        Span{work.wave_first, work.wave_first + C::kWaveRows}.within(work.block_rows);
    any_ = wave_rows.is_empty() ? Span{0, 0} : seen_by_any(wave_rows).within(streamed);
    all_ = Span{slot_under(wave_rows.end - 1) - left_, slot_under(wave_rows.begin) + right_ + 1}
               .within(streamed);
    FLASH_FOR(row, C::kLaneRows) on_diagonal[row] = diagonal + rows.position[row];
  }

  // The slots that any row of the block sees.
  Span streamed;
  // The slot on the diagonal of each of the lane's rows.
  int on_diagonal[C::kLaneRows];

  // Whether the wave sees any of the step that starts at `first`.
  FLASH_INLINE bool sees_any(int first) const { return any_.meets({first, first + C::kStepRows}); }

  FLASH_INLINE void apply(Scores<C>& scores, int first) const {
    if (!FLASH_RARELY(first < all_.begin || first + C::kStepRows > all_.end)) return;
    FLASH_FOR(row, C::kLaneRows) {
      const int slot = opaque(on_diagonal[row]);
      hide_outside<C>(scores, row, Span{slot - left_, slot + right_ + 1}.within(streamed), first);
    }
  }

 private:
  // Splits have whole tiles, from the start of a granule on.
  static FLASH_INLINE Span split_of(Span seen, u32 split, u32 splits) {
    if (seen.is_empty()) return {0, 0};
    return Span{seen.begin & -kGranule, seen.end}.share(split, splits, C::kTileRows).within(seen);
  }

  int left_, right_;
  // The slots that any row of the wave sees, and those that all of them see.
  Span any_, all_;
};

}  // namespace flash
