// Softmax: online in the forward pass, and from the saved state in the backward pass.
#pragma once

#include "block/owned_rows.h"
#include "scores/softmax_state.h"
#include "tile/long_sum.h"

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
FLASH_INLINE auto rounded_weights(Scores<C> weights) {
  if constexpr (C::kIsFp16 && requires { C::Family::fusing_one(); }) {
    FLASH_FOR(row, C::kLaneRows) weights.scale_row(row, C::Family::fusing_one());
  }
  return rounded(weights);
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

  // Turns a step's scores into weights. If the reference moves, this rescales `out` to match.
  FLASH_INLINE void update(Scores<C>& scores, LongSum<C>& out) {
    // The largest of this lane's scores in the step. If the reference only rises, it is enough to
    // use the running row max, which saves an instruction.
    float tops[C::kLaneRows];
    float addends[C::kLaneRows];
    bool is_out_of_range = false, is_huge = false;
    FLASH_FOR(row, C::kLaneRows) {
      Row& state = rows_[row];
      // Starting from one of the scores makes the number of values odd, so that the reduction is
      // all v_max3.
      tops[row] = kFollowsDown ? scores(row, scores.kValues - 1) : state.row_max;
      FLASH_FOR(i, scores.kValues) tops[row] = fmax(tops[row], scores(row, i));
      state.row_max = kFollowsDown ? fmax(state.row_max, tops[row]) : tops[row];
      addends[row] = C::kIsFp32 ? kLog2WeightScale
                                : fma(-state.reference, logit_scale_log2_, kLog2WeightScale);
      is_out_of_range |= leaves_range(tops[row], state.reference);
      is_huge |= !(fabs(addends[row]) <= Exponent<C>::kLargestAddend);
    }
    const auto subtract_offsets = [&] {
      FLASH_FOR(row, C::kLaneRows) {
        const Exponent<C> exponent = exponent_from(rows_[row].reference);
        FLASH_FOR(i, scores.kValues) scores.set(row, i, scores(row, i) - exponent.offset);
        addends[row] = exponent.addend;
      }
    };
    if (FLASH_RARELY(vote_any(is_out_of_range | is_huge))) {
      if (vote_any(is_out_of_range)) move_references(tops, out);
      if constexpr (!C::kIsFp32) subtract_offsets();
    }
    if constexpr (C::kIsFp32) subtract_offsets();
    scores.assign(
        [&](int row, int i) { return exp2(fma(scores(row, i), logit_scale_log2_, addends[row])); });
    FLASH_FOR(row, C::kLaneRows) rows_[row].row_sum += scores.lane_sum(row);
  }

  // Finishes a row: adds the sink to its state, divides `out` by the row sum, and multiplies it by
  // `out_scale`.
  FLASH_INLINE SoftmaxState normalise(int row, float sink, float out_scale,
                                      Accumulator<C, C::kSliceDim>& out) const {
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
  };

  FLASH_INLINE Exponent<C> exponent_from(float reference) const {
    return Exponent<C>::of(reference, logit_scale_log2_, kLog2WeightScale);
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
  FLASH_INLINE void move_references(const float* tops, LongSum<C>& out) {
    float references[C::kLaneRows];
    bool moves_any = false;
    FLASH_FOR(row, C::kLaneRows) {
      Row& state = rows_[row];
      const float top = max_across_row(tops[row]);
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
      out.scale_row(row, factor);
    }
  }

  float logit_scale_log2_;
  Row rows_[C::kLaneRows];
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
