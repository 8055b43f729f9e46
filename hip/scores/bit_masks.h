// Hiding the scores that block lists do not show, in a step that the route does not vouch for.
#pragma once

#include "block/lists.h"
#include "scores/keep_mask.h"

namespace flash {

// A wave's step lies within one listed block, or within one that is not.
template <class C>
FLASH_INLINE void apply_block_lists(const BlockLists& lists, const Work& work, Step step,
                                    Scores<C>& scores) {
  // Rows past the end may have no list. Their scores are masked or never stored.
  const int owned = min(work.wave_rows.begin, work.owned.length - 1);
  const int streamed = min(step.first, work.streamed.length - 1);
  const BlockList list(lists, work.sequence.index, step.head, C::kOwnsKeys ? streamed : owned);
  const int mask = uniform(list.find(C::kOwnsKeys ? owned : streamed));

  KeepMask<C> shown = {.drops_any = mask != BlockList::kWholeBlock};
  if (mask >= 0) {
    const u32 last = (1 << read_here(lists.log2_size)) - 1;
    shown.gather(work, step, [&](u32 query, u32 key_chunk) {
      const u32 key = key_chunk * kChunk & last;
      const u8 byte = global_load<u8>(lists.bit_masks.address(mask, 0, query & last, key / 8));
      return u32(byte >> key % 8 & ((1 << kChunk) - 1));
    });
  }
  shown.replace_dropped(scores, [](int, int) { return -kInfinity; });
}

}  // namespace flash
