// Softmax: online in the forward pass, and from the saved state in the backward pass.
#pragma once

#include "block/owned_rows.h"
#include "scores/softmax_state.h"
#include "tile/lane_sums.h"
#include "tile/long_sum.h"
#include "tile/spread_over_lanes.h"

namespace flash {

// Turns a row's scores into weights, each of which is 2 to the power of `(score - reference) *
// logit_scale_log2 + log2_weight_scale`.
//
// One multiply-add per score can do that, if the reference is folded into its addend. The addend is
// rounded, though. For a small one the error is far below that of a 16-bit weight, and common to
// the row. For a huge one it would overflow the exponential, so then the reference is subtracted
// from each score first.
template <class C>
struct Exponent {
  static constexpr float kLargestAddend = 128;

  float offset;  // Subtracted from each score: 0, or a huge reference.
  float addend;

  static FLASH_INLINE Exponent of(float reference, float logit_scale_log2,
                                  float log2_weight_scale) {
    const float addend = fma(-reference, logit_scale_log2, log2_weight_scale);
    const bool is_small = !C::kIsFp32 && fabs(addend) <= kLargestAddend;
    return {is_small ? 0 : reference, is_small ? addend : log2_weight_scale};
  }

  FLASH_INLINE float weight(float score, float logit_scale_log2) const {
    return exp2_of_difference(score, offset, logit_scale_log2, addend);
  }

  // Whether any lane has an offset.
  static FLASH_INLINE bool any(bool has_offset) { return C::kIsFp32 || vote_any(has_offset); }
};

// Rounds P for its matrix product. v_fma_mix multiplies and rounds to fp16 in one instruction per
// value, where converting and packing take one and a half. So on a chip that has it, this
// multiplies by 1 to make the compiler use it.
template <class C>
FLASH_INLINE void round_weights(RoundedScores<C>& rounded, const Scores<C>& weights, auto part) {
  rounded.assign(part, [&](int row, int i) {
    if constexpr (C::kIsFp16 && requires { C::Family::fusing_one(); }) {
      return weights(row, i) * C::Family::fusing_one();
    } else {
      return weights(row, i);
    }
  });
}

template <class C>
FLASH_INLINE auto rounded_weights(const Scores<C>& weights) {
  RoundedScores<C> rounded;
  round_weights(rounded, weights, AllValues<C>{});
  return rounded;
}

// How the forward pass keeps its weights within the range of the element type. All three are
// exponents of 2.
struct WeightRange {
  // The weight of a score that equals the row's reference.
  float log2_weight_scale;
  // How far a step's largest score may lie above the reference before its weight would overflow.
  float log2_rise;
  // How far below the reference it may lie before the step's smaller weights would underflow.
  float log2_fall = kInfinity;
};

template <class C>
constexpr WeightRange weight_range() {
  if constexpr (C::kIsFp8) return {C::Family::kFp8Format == kFp8Fnuz ? 7.0f : 8.0f, 0.75f, 6};
  return C::kIsFp16 ? WeightRange{13, 2.75f, 12} : WeightRange{0, 8};
}

template <class C>
using WeightedValues = LongSum<OfValues<C>>;

// Online softmax with lazy rescaling. Weights are relative to a reference score for each row, which
// stands in for the running row max. Each move of the reference rescales the output, so it moves
// only when a step's largest score leaves the WeightRange around it.
//
// In fp16 and fp8 it moves down as well as up. Behind an attention sink, every other weight may be
// too small for those types, while thousands of them together are not negligible.
template <class C>
class OnlineSoftmax {
  static constexpr WeightRange kRange = weight_range<C>();
  static constexpr float kLog2WeightScale = kRange.log2_weight_scale;
  static constexpr bool kFollowsDown = kRange.log2_fall < kInfinity;
  // The reference's weight is at least 2^-40 of the row max's, which keeps the sums finite in fp32.
  // Even a million weights that far down add only 2^-20 of the largest.
  static constexpr float kLog2Depth = 40;

 public:
  FLASH_INLINE explicit OnlineSoftmax(float logit_scale_log2)
      : logit_scale_log2_(logit_scale_log2) {}

  // The next three functions turn a step's scores into its weights, by way of their exponents.

  // Finds the largest score. A pipelined loop also computes the exponents here, where they run
  // beside a product, on the bet that the reference will stay.
  FLASH_INLINE void find_exponents(const Scores<C>& scores, Scores<C>& exponents, auto part) {
    if constexpr (part.kIsFirst) {
      FLASH_FOR(row, C::kLaneRows) {
        // If the reference only rises, it is enough to use the running row max, which saves an
        // instruction.
        // Otherwise any score will do for a start, except in a team, which is still adding them up.
        const float any_score = C::kTeam > 1 ? -kInfinity : scores(row, scores.kValues - 1);
        tops_[row] = kFollowsDown ? any_score : rows_[row].row_max;
        addends_[row] = C::kIsFp32
                            ? kLog2WeightScale
                            : fma(-rows_[row].reference, logit_scale_log2_, kLog2WeightScale);
      }
    }
    // Two scores at a time make one v_max3.
    part.for_each([&](int row, int i) {
      if (i % 2 == 1) tops_[row] = fmax(fmax(tops_[row], scores(row, i - 1)), scores(row, i));
    });
    if constexpr (C::kIsPipelined) {
      set_exponents(scores, exponents, part);
      part.for_each([&](int row, int i) { compute_here(exponents(row, i)); });
      FLASH_FOR(row, C::kLaneRows) compute_here(tops_[row]);
    }
  }

  // Moves the reference if the step needs that, and rescales `out` to match.
  FLASH_INLINE void follow_scores(Scores<C>& scores, Scores<C>& exponents, WeightedValues<C>& out) {
    bool is_out_of_range = false, is_huge = false;
    FLASH_FOR(row, C::kLaneRows) {
      Row& state = rows_[row];
      state.row_max = kFollowsDown ? fmax(state.row_max, tops_[row]) : tops_[row];
      is_out_of_range |= leaves_range(tops_[row], state.reference);
      is_huge |= !(fabs(addends_[row]) <= Exponent<C>::kLargestAddend);
    }
    const auto subtract_offsets = [&] {
      FLASH_FOR(row, C::kLaneRows) {
        const Exponent<C> exponent = exponent_from(rows_[row].reference);
        FLASH_FOR(i, scores.kValues) scores.set(row, i, scores(row, i) - exponent.offset);
        addends_[row] = exponent.addend;
      }
    };
    if (FLASH_RARELY(vote_any(is_out_of_range | is_huge))) {
      if (vote_any(is_out_of_range)) move_references(out);
      if constexpr (!C::kIsFp32) subtract_offsets();
      if constexpr (C::kIsPipelined) set_exponents(scores, exponents, AllValues<C>{});
    }
    if constexpr (C::kIsFp32) subtract_offsets();
    if constexpr (!C::kIsPipelined) set_exponents(scores, exponents, AllValues<C>{});
  }

  // Turns the exponents into weights, in place.
  FLASH_INLINE void exponentiate(Scores<C>& weights, auto part) {
    weights.assign(part, [&](int row, int i) { return exp2(weights(row, i)); });
    if constexpr (!C::kIsPipelined) add_to_row_sums(weights, part);
  }

  // Adds up the weights as their product sees them. A pipelined loop also adds up the unrounded
  // ones here, since it has more time beside that product than beside the exponentials.
  FLASH_INLINE void add_up(const Scores<C>& weights, const RoundedScores<C>& rounded, auto part) {
    if constexpr (C::kIsPipelined) add_to_row_sums(weights, part);
    if constexpr (C::kSavesResidual) {
      rounded_step_sums_.add(rounded, part);
      if constexpr (part.kIsLast) {
        FLASH_FOR(row, C::kLaneRows) rows_[row].rounded_sum += rounded_step_sums_[row];
      }
    }
  }

  // From scores to weights in one go.
  FLASH_INLINE void update(Scores<C>& scores, WeightedValues<C>& out) {
    static_assert(!C::kIsPipelined);
    find_exponents(scores, scores, AllValues<C>{});
    follow_scores(scores, scores, out);
    exponentiate(scores, AllValues<C>{});
  }

  // Carries `out`. In 16 bits the row sums so far become the unit of its bulk, which sets them
  // aside too, for no further register. In fp32 they are compensated sums already.
  FLASH_INLINE void carry(WeightedValues<C>& out, const auto& out_rows) {
    out.carry(
        out_rows, [&](int row) { return bulk_units_(row); },
        [&](int row) {
          float unit = 1;
          if constexpr (!C::kIsFp32) {
            const float latest = rows_[row].row_sum;
            unit = bulk_units_(row) + sum_across_row(latest);
            rows_[row].row_sum = 0;
            rows_[row].rounded_sum -= latest;
          }
          bulk_units_.set(row, unit);
          return unit;
        });
  }

  // After the main loop: takes back what `carry` has set aside, and gives the whole of `out`.
  FLASH_INLINE auto total(const WeightedValues<C>& out, auto find_out_rows) {
    if constexpr (!C::kIsFp32 && kTermsPerCarry<C> > 0) {
      FLASH_FOR(row, C::kLaneRows) {
        rows_[row].row_sum += bulk_units_(row) / Arch::kLanesPerRow;
        rows_[row].rounded_sum += bulk_units_(row) / Arch::kLanesPerRow;
      }
    }
    return out.total(find_out_rows, [&](int row) { return bulk_units_(row); });
  }

  // By what share of itself a row's output would grow, if it were divided by the sum of the rounded
  // weights instead.
  FLASH_INLINE float rounding_gap(int row) const {
    const float rounded = sum_across_row(rows_[row].rounded_sum);
    const float exact = sum_across_row(rows_[row].row_sum);
    return rounded == 0 ? 0 : (exact - rounded) / rounded;
  }

  // Finishes a row: adds the sink to its state, divides `out` by the row sum, and multiplies it by
  // `out_scale`.
  FLASH_INLINE SoftmaxState normalise(int row, float sink, float out_scale, auto& out) const {
    float row_max = max_across_row(rows_[row].row_max);
    const float total = sum_across_row(rows_[row].row_sum);
    // `total` is relative to the reference. Dividing by the row max's own weight makes it relative
    // to the row max.
    const float top_weight = exponent_from(rows_[row].reference).weight(row_max, logit_scale_log2_);
    float sum = total == 0 ? 0 : total / top_weight;
    float factor = total == 0 ? 0 : out_scale / total;

    if (sink != -kInfinity) {
      const float top = fmax(row_max, sink);
      const float of_keys = SoftmaxState{row_max, sum}.sum_relative_to(top, logit_scale_log2_);
      row_max = top;
      sum = of_keys + SoftmaxState{sink, 1}.sum_relative_to(top, logit_scale_log2_);
      factor *= of_keys / sum;
    }
    out.scale_row(row, canonical_nan(factor));
    return {row_max, sum};
  }

 private:
  struct Row {
    // The same in all lanes of the row. It starts at the lowest finite value, not at -inf, so that
    // a hidden score gives a weight of 0, not NaN.
    float reference = -__FLT_MAX__;
    // These two cover only this lane's values, so that the usual path needs no exchange between
    // lanes.
    float row_max = -kInfinity;
    RowSum<C> row_sum{};
    float rounded_sum = 0;  // Only for kSavesResidual.
  };

  FLASH_INLINE Exponent<C> exponent_from(float reference) const {
    return Exponent<C>::of(reference, logit_scale_log2_, kLog2WeightScale);
  }

  FLASH_INLINE void add_to_row_sums(const Scores<C>& weights, auto part) {
    step_sums_.add(weights, part);
    if constexpr (part.kIsLast) FLASH_FOR(row, C::kLaneRows) rows_[row].row_sum += step_sums_[row];
  }

  FLASH_INLINE void set_exponents(const Scores<C>& scores, Scores<C>& exponents, auto part) const {
    exponents.assign(part, [&](int row, int i) {
      return fma(scores(row, i), logit_scale_log2_, addends_[row]);
    });
  }

  FLASH_INLINE bool leaves_range(float top, float reference) const {
    if constexpr (!kFollowsDown) return (top - reference) * logit_scale_log2_ > kRange.log2_rise;
    // One comparison tests both ends, by the distance from the middle of the range.
    constexpr float kHalfWidth = (kRange.log2_rise + kRange.log2_fall) / 2;
    return fabs(fma(top - reference, logit_scale_log2_, kHalfWidth - kRange.log2_rise)) >
           kHalfWidth;
  }

  // Moves the reference only in the rows that need it, so that no row's result depends on its
  // neighbours.
  FLASH_INLINE void move_references(WeightedValues<C>& out) {
    float references[C::kLaneRows];
    bool moves_any = false;
    FLASH_FOR(row, C::kLaneRows) {
      Row& state = rows_[row];
      const float top = max_across_row(tops_[row]);
      bool moves = leaves_range(top, state.reference);
      if constexpr (kFollowsDown) {
        moves &= (max_across_row(state.row_max) - top) * logit_scale_log2_ <= kLog2Depth;
      }
      references[row] = moves ? top : state.reference;
      moves_any |= moves;
    }
    // One lane's values can fall out of range while its row as a whole does not.
    if (kFollowsDown && !vote_any(moves_any)) return;
    FLASH_FOR(row, C::kLaneRows) {
      Row& state = rows_[row];
      const Exponent<C> from = exponent_from(state.reference), to = exponent_from(references[row]);
      const float factor =
          exp2_of_difference(from.offset, to.offset, logit_scale_log2_, to.addend - from.addend);
      state.reference = references[row];
      state.row_sum *= factor;
      state.rounded_sum *= factor;
      out.scale_row(row, factor);
      if constexpr (kTermsPerCarry<C> > 0) bulk_units_.scale(row, factor);
    }
  }

  float logit_scale_log2_;
  Row rows_[C::kLaneRows];
  SpreadOverLanes<C> bulk_units_;  // Of the output's LongSum.
  // Of the lane's values in the current step: the largest score, the addend of their exponents, and
  // the sums of their weights.
  float tops_[C::kLaneRows], addends_[C::kLaneRows];
  LaneSums<C> step_sums_, rounded_step_sums_;
};

// The backward pass scales P by 2 to this power. P is at most 1, so in fp16 that uses the top of
// the range, and keeps small probabilities from underflowing.
template <class C>
constexpr int kLog2ProbabilityScale = C::kIsFp16 ? 15 : 0;

// The Exponent that turns a query's scores into its scaled P, from its saved state. A row that saw
// no key has saved (-inf, 0), and gets an addend of -inf, so its P is 0.
template <class C>
FLASH_INLINE Exponent<C> saved_exponent(SoftmaxState saved, float logit_scale_log2) {
  const float row_max = saved.row_max == -kInfinity ? 0 : canonical_nan(saved.row_max);
  const float log2_weight_scale =
      saved.row_sum == 0 ? -kInfinity
                         : canonical_nan(kLog2ProbabilityScale<C> - log2(saved.row_sum));
  return Exponent<C>::of(row_max, logit_scale_log2, log2_weight_scale);
}

}  // namespace flash
