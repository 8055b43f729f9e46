// The main loop of the decode kernels.
#pragma once

#include "decode/cache_stream.h"
#include "decode/slot_mask.h"

namespace flash {

// Calls find_scores(keys), find_weights(step, scores, hide) and add_values(weights, values) for
// each step of the stream. hide(logits) hides those keys that only the stream knows to be missing.
//
// A block of several waves shares each tile among them, as in every other kernel. A block of one
// wave has its keys to itself and waits for nobody, so its barriers only order its own use of LDS.
// There, and with the widest heads, the keys and the values take turns in one buffer.
template <class C>
FLASH_INLINE void for_each_cached_step(Lds stages, auto stream, const SlotMask<C>& mask, auto carry,
                                       auto find_scores, auto find_weights, auto add_values) {
  const auto weights_of = [&](Step step) FLASH_FLATTEN {
    return find_weights(step, find_scores(stream.k.by_rows(step)), [](auto&) {});
  };
  if constexpr (C::kWaves > 1 && !C::kPolicy.takes_turns) {
    for_each_step(stages, stream, mask, NoPrefetcher{}, carry, [&](Step step, auto&) FLASH_FLATTEN {
      add_values(weights_of(step), stream.v.by_columns(step));
    });
  } else {
    static_assert(C::kStepRows == C::kTileRows && C::kBuffers == 1);
    if (stream.remaining.is_empty()) return;
    // Moves one tensor from the registers to LDS, and starts the loads that will refill them.
    const auto hand_over = [&](auto& ready, auto& next, const TilePages<C>& pages) FLASH_FLATTEN {
      barrier();
      stream.commit(ready, stages);
      barrier();
      scheduling_fence();
      stream.fetch(next, pages);
      scheduling_fence();
    };
    // Fetching early keeps both tensors in flight, which takes twice the registers.
    constexpr bool kEarly = C::kPolicy.fetches_early;
    TilePages<C> pages = stream.next_pages();
    stream.fetch(stream.k, pages);
    if constexpr (kEarly) stream.fetch(stream.v, pages);
    do {
      const Step step = {stages, 0, stream.remaining.begin, stream.head};
      stream.advance(false);
      const TilePages<C> next = stream.next_pages();
      kEarly ? hand_over(stream.k, stream.k, next) : hand_over(stream.k, stream.v, pages);
      const auto weights = weights_of(step);
      kEarly ? hand_over(stream.v, stream.v, next) : hand_over(stream.v, stream.k, next);
      add_values(weights, stream.v.by_columns(step));
      pages = next;
      carry_if_due<C>(stream, carry);
    } while (!stream.remaining.is_empty());
  }
}

}  // namespace flash
