// Dropout on a step's weights. The plain kernels have none of it.
//
// Kept weights are not divided by 1 - p here. Each result is instead, once, after the main loop.
#pragma once

#include "scores/keep_mask.h"
#include "scores/philox.h"

namespace flash {

template <class C>
FLASH_INLINE float keep_probability(const Params& p) {
  return C::kIsGeneral ? p.keep_probability : 1;
}

template <class C>
FLASH_INLINE float dropout_scale(const Params& p) {
  return C::kIsGeneral ? p.dropout_scale : 1;
}

template <class C>
class Dropout {
 public:
  FLASH_INLINE Dropout(const Params& p, const Work& work) : p_(p), work_(work) {}

  // A call with dropout has no whole tiles: see prefetch.h.
  FLASH_INLINE bool is_on(Step step) const {
    return C::kIsGeneral && !step.is_whole && p_.dropout.threshold != 0;
  }

  // Never call this between a product and the first use of its result: the compiler would move the
  // product past the branch here, and keep all its operands waiting in registers.
  FLASH_INLINE KeepMask<C> draw(Step step) const {
    KeepMask<C> kept;
    if constexpr (C::kIsGeneral) {
      kept.drops_any = is_on(step);
      if (kept.drops_any) {
        const Philox philox(p_.dropout);
        kept.gather(work_, step, [&](u32 query, u32 key_chunk) {
          return philox.kept(work_.sequence.index, step.head, query, key_chunk);
        });
      }
    }
    return kept;
  }

 private:
  const Params& p_;
  const Work& work_;
};

}  // namespace flash
