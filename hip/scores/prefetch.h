// Fetching a bias or a mask a step ahead of its use.
//
// Loads that are in flight across the branches of a general kernel's options would be waited for at
// every branch. So such a kernel has a loop of whole tiles for each of the two commonest calls,
// whose one option is a 16-bit bias or a mask. Those loops have no branch. Other calls, and the
// tiles at the edges, load their elements when they need them.
#pragma once

#include "scores/per_score.h"

namespace flash {

template <class C>
class PerScorePrefetcher {
  static constexpr int kValues = Scores<C>::kValues;

 public:
  FLASH_INLINE PerScorePrefetcher(const Params& p, const Work& work) : p_(p), work_(work) {}

  // If a loop suits the call, fetches for its first step and returns true.
  FLASH_INLINE bool enter(int loop, int first, u32 head) {
    const PerScore &own = loop == kBiasLoop ? p_.bias : p_.mask,
                   &other = loop == kBiasLoop ? p_.mask : p_.bias;
    const bool has_more =
        other.elements.data || p_.softcap != 0 || p_.alibi_slopes.data || p_.dropout.threshold != 0;
    if (!own.elements.data || has_more || own.is_f32 || !(C::kOwnsKeys || own.is_in_chunks))
      return false;
    const auto lines = score_lines<C>(work_, head);
    stride_ = C::kOwnsKeys ? lines.stride(own) : loop == kBiasLoop ? sizeof(u16) : sizeof(u8);
    factor_ = p_.product_factor;
    FLASH_FOR(row, C::kLaneRows) {
      addresses_[row] = lines.line_of(own.elements, row) + u32(first + column_of(0)) * stride_;
    }
    loop == kBiasLoop ? fetch<u16>() : fetch<u8>();
    return true;
  }

  // Turns a whole step's products into scores, with the very bits that Logits would give them.
  FLASH_INLINE void apply(Scores<C>& scores, Step step) {
    if (step.loop == kBiasLoop) {
      scores.assign([&](int row, int i) {
        return add_bias(scores(row, i), factor_,
                        Arch::widen(typename C::Element{}, at<u16>(row, i), 0));
      });
    } else {
      // Without a bias or a softcap, the factor is 1.
      scores.assign([&](int row, int i) { return at<u8>(row, i) ? scores(row, i) : -kInfinity; });
    }
    // If the next step is not all within the sequence, this fetches the present one again.
    const bool has_next = step.first + 2 * C::kStepRows <= work_.streamed.length;
    FLASH_FOR(row, C::kLaneRows) addresses_[row] += has_next ? C::kStepRows * stride_ : 0;
    // Otherwise the new elements would get registers of their own, and be copied on arrival.
    FLASH_FOR(row, C::kLaneRows) FLASH_FOR(i, kValues) compute_here(scores(row, i));
    scheduling_fence();
    step.loop == kBiasLoop ? fetch<u16>() : fetch<u8>();
    scheduling_fence();
  }

 private:
  template <class Element>
  FLASH_INLINE void fetch() {
    using Loaded = ElementChunk<Element>;
    FLASH_FOR(row, C::kLaneRows) {
      u64 address = addresses_[row];
      FLASH_FOR(chunk, kValues / kChunk) {
        if constexpr (C::kOwnsKeys) {
          FLASH_FOR(n, kChunk) {
            words_[row][chunk * kChunk + n] = global_load<Element>(address);
            address += n < kChunk - 1 ? stride_ : (kStrip - kChunk + 1) * stride_;
          }
        } else {
          Loaded::load(address + chunk * kStrip * sizeof(Element),
                       &words_[row][chunk * Loaded::kWords]);
        }
      }
    }
  }

  template <class Element>
  FLASH_INLINE Element at(int row, int i) const {
    return C::kOwnsKeys ? words_[row][i] : ElementChunk<Element>::at(words_[row], i);
  }

  const Params& p_;
  const Work& work_;
  float factor_;
  i64 stride_;
  u64 addresses_[C::kLaneRows];
  // In the dK/dV kernel, elements are loaded one by one and take a word each.
  u32 words_[C::kLaneRows][kValues];
};

}  // namespace flash
