// From products of q and k to logits: the softcap, ALiBi, a bias, a mask and block lists, in that
// order. Each costs one scalar branch when it is absent, and the plain kernels have none of it.
#pragma once

#include "scores/bit_masks.h"
#include "scores/prefetch.h"

namespace flash {

// tanh, and its derivative 1 - tanh^2.
struct Tanh {
  float value, slope;
};

// An odd polynomial, within an ulp of tanh up to kTanhSeriesEnd.
constexpr float kTanhSeriesEnd = 0.625f;
FLASH_INLINE Tanh tanh_near_zero(float x) {
  constexpr float kTerms[] = {-0.00570497433f, 0.0206390753f, -0.0537397111f, 0.133314421f,
                              -0.333332819f};
  float sum = kTerms[0];
  FLASH_FOR(n, 4) sum = fma(sum, x * x, kTerms[n + 1]);
  const float value = fma(sum * (x * x), x, x);
  return {value, fma(-value, value, 1)};
}

// tanh from an exponential. This form is not used near zero, where it cancels and a large cap would
// multiply its error. The slope is computed from the distance to 1, which is still accurate where
// the value itself has rounded to 1.
FLASH_INLINE Tanh tanh_far_from_zero(float x) {
  constexpr float kTwiceLog2E = 2.88539008f;
  const float half_distance = reciprocal(exp2(fabs(x) * kTwiceLog2E) + 1);
  return {__builtin_copysignf(fma(-2, half_distance, 1), x),
          half_distance * fma(-4, half_distance, 4)};
}

// The derivative of the softcap at each score, for the backward pass.
template <class C>
struct SoftcapSlopes {
  Scores<C> slopes;

  // Applies the chain rule.
  FLASH_INLINE void multiply(Scores<C>& values) const {
    values.assign([&](int row, int i) { return values(row, i) * slopes(row, i); });
  }
};

// Replaces each x by softcap * tanh(x). Most scores lie far below the cap, and a step with only
// such scores needs no exponential.
template <class C>
FLASH_INLINE SoftcapSlopes<C> apply_cap(Scores<C>& x, float softcap) {
  SoftcapSlopes<C> cap;
  Scores<C> tanh;
  float largest = 0;
  FLASH_FOR(row, C::kLaneRows) FLASH_FOR(i, x.kValues) {
    largest = fmax(largest, fabs(x(row, i)));
    const Tanh near = tanh_near_zero(x(row, i));
    tanh.set(row, i, near.value);
    cap.slopes.set(row, i, near.slope);
  }
  if (vote_any(largest > kTanhSeriesEnd)) {
    FLASH_FOR(row, C::kLaneRows) FLASH_FOR(i, x.kValues) {
      const Tanh far = tanh_far_from_zero(x(row, i));
      const bool is_far = fabs(x(row, i)) > kTanhSeriesEnd;
      tanh.set(row, i, is_far ? far.value : tanh(row, i));
      cap.slopes.set(row, i, is_far ? far.slope : cap.slopes(row, i));
    }
  }
  x.assign([&](int row, int i) { return tanh(row, i) * softcap; });
  return cap;
}

// Adds ALiBi to one row. `distance` is that of the lane's first score from the diagonal.
template <class C>
FLASH_INLINE void add_slope(Scores<C>& scores, int row, float slope, float distance) {
  FLASH_FOR(i, scores.kValues) {
    scores.set(row, i, fma(-slope, fabs(distance + column_step(i)), scores(row, i)));
  }
}

template <class C>
FLASH_INLINE bool is_capped(const Params& p) {
  return C::kIsGeneral && p.softcap != 0;
}

// A general kernel's whole tiles have no option but a bias or a mask: see prefetch.h.
template <class C>
FLASH_INLINE bool is_capped(const Params& p, Step step) {
  return !step.is_whole && is_capped<C>(p);
}

// Adds the bias and applies the mask, if the call has them. Adding the bias multiplies by `factor`.
template <class C>
FLASH_INLINE void apply_bias_and_mask(const Params& p, Scores<C>& scores, const auto& lines,
                                      int first, float factor = 1) {
  if (p.bias.elements.data) {
    if (C::kIsFp32 || p.bias.is_f32) {
      apply_per_score<u32>(scores, p.bias, lines, first, [&](float score, u32 bias) {
        return add_bias(score, factor, bit_cast<float>(bias));
      });
    } else if constexpr (!C::kIsFp32) {
      apply_per_score<u16>(scores, p.bias, lines, first, [&](float score, u16 bias) {
        return add_bias(score, factor, Arch::widen(typename C::Element{}, bias, 0));
      });
    }
  }
  if (p.mask.elements.data) {
    apply_per_score<u8>(scores, p.mask, lines, first,
                        [](float score, u8 is_seen) { return is_seen ? score : -kInfinity; });
  }
}

template <class C>
class Logits {
 public:
  FLASH_INLINE Logits(const Params& p, const Work& work)
      : prefetcher(p, work), p_(p), work_(work) {}

  PerScorePrefetcher<C> prefetcher;

  FLASH_INLINE SoftcapSlopes<C> apply(Scores<C>& scores, Step step) {
    SoftcapSlopes<C> cap;
    if constexpr (C::kIsGeneral && C::kPolicy.has_whole_tile_loop) {
      if (step.is_whole) {
        prefetcher.apply(scores, step);
        return cap;
      }
    }
    if constexpr (C::kIsGeneral) {
      // The product must not move past the branches that follow.
      scores.compute_here();
      // If nothing comes between them, the factor and the bias take one multiply-add.
      const bool is_fused = p_.bias.elements.data && !is_capped<C>(p_) && !p_.alibi_slopes.data;
      FLASH_FOR(row, C::kLaneRows) scores.scale_row(row, is_fused ? 1 : p_.product_factor);
      if (is_capped<C>(p_)) cap = apply_cap<C>(scores, p_.softcap);
      if (p_.alibi_slopes.data) add_alibi(scores, step);
      apply_bias_and_mask<C>(p_, scores, score_lines<C>(work_, step.head), step.first,
                             is_fused ? p_.product_factor : 1);
    }
    if constexpr (C::kFollowsRoute) {
      if (FLASH_RARELY(step.sight == kPart))
        apply_block_lists<C>(read_here(p_.lists), work_, step, scores);
    }
    return cap;
  }

 private:
  FLASH_INLINE void add_alibi(Scores<C>& scores, Step step) const {
    const float slope = canonical_nan(
        uniform_load<float>(p_.alibi_slopes.address(work_.sequence.index, step.head, 0, 0)));
    const int diagonal = work_.sequence.diagonal(p_);
    FLASH_FOR(row, C::kLaneRows) {
      const int owned = opaque(work_.wave_rows.begin + C::row_in_wave(row));
      add_slope<C>(scores, row, slope,
                   step.first + column_of(0) - owned - (C::kOwnsKeys ? -diagonal : diagonal));
    }
  }

  const Params& p_;
  const Work& work_;
};

}  // namespace flash
