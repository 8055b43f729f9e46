// Softmax: online in the forward pass, and from the saved state in the backward pass.
#pragma once

#include "block/owned_rows.h"
#include "tile/long_sum.h"

namespace flash {

FLASH_INLINE float exp2_of_gap(float score, float reference, float log2_factor, float log2_gain) {
  return exp2(fma(score - reference, log2_factor, log2_gain));
}

// Turns a row's scores into 2^((score - reference) * log2_factor + log2_gain).
//
// One multiply-add can do that, but its addend holds the scaled reference, rounded. For a small one
// the error is far below that of a 16-bit weight, and common to the row. For a huge one it would
// overflow the exponential, so then the reference is subtracted first.
template <class C>
struct Exponent {
  static constexpr float kLargestAddend = 128;

  float offset;  // 0, unless the reference has to be subtracted.
  float addend;

  static FLASH_INLINE Exponent of(float reference, float log2_factor, float log2_gain) {
    const float addend = fma(-reference, log2_factor, log2_gain);
    const bool is_small = !C::kIsFp32 && fabs(addend) <= kLargestAddend;
    return {is_small ? 0 : reference, is_small ? addend : log2_gain};
  }

  FLASH_INLINE float weight(float score, float log2_factor) const {
    return exp2_of_gap(score, offset, log2_factor, addend);
  }

  // Whether any lane has an offset.
  static FLASH_INLINE bool any(bool has_offset) { return C::kIsFp32 || vote_any(has_offset); }
};

// v_fma_mix multiplies and rounds to fp16 in one instruction, where converting and packing take
// one and a half. So where a chip has it, this multiplies by 1.
template <class C>
FLASH_INLINE auto rounded_weights(Scores<C> weights) {
  if constexpr (C::kIsFp16 && requires { C::Family::fusing_one(); }) {
    FLASH_FOR(row, C::kLaneRows) weights.scale_row(row, C::Family::fusing_one());
  }
  return rounded(weights);
}

// A row's largest score, and the sum of its weights relative to that.
struct RowState {
  float maximum = -kInfinity;
  float sum = 0;

  FLASH_INLINE float lse(float score_unit) const {
    constexpr float kLn2 = 0.693147180559945f;
    return fma(maximum, score_unit, log2(sum) * kLn2);
  }
};

// Where the forward pass keeps its weights within the range of the element type, in powers of two.
struct WeightRange {
  // The weight of a score that equals the row's reference.
  float log2_gain;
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

// Weights are relative to a reference score for each row. The reference moves only when a step's
// largest score leaves the WeightRange around it, since each move rescales the output.
//
// In fp16 and fp8 it moves down as well as up. Behind an attention sink, every other weight may be
// too small for those types, while thousands of them together are not negligible.
template <class C>
class OnlineSoftmax {
  static constexpr WeightRange kRange = weight_range<C>();
  static constexpr float kLog2Gain = kRange.log2_gain;
  static constexpr bool kFollowsDown = kRange.log2_fall < kInfinity;
  // The reference stays this close to the row's maximum, which keeps the sums finite in fp32. Even
  // a million weights that far down are only 2^-20 of the largest.
  static constexpr float kLog2Depth = 40;

 public:
  FLASH_INLINE explicit OnlineSoftmax(float log2_factor) : log2_factor_(log2_factor) {}

  // Turns scores into weights, and brings `out` to their reference before they are added to it.
  FLASH_INLINE void absorb(Scores<C>& scores, LongSum<C>& out) {
    // Of this lane's share. A reference that only rises needs no more than the running maximum.
    float tops[C::kLaneRows];
    float addends[C::kLaneRows];
    bool is_out_of_range = false, is_huge = false;
    FLASH_FOR(row, C::kLaneRows) {
      Row& state = rows_[row];
      // Taking one score twice makes their number odd, so that v_max3 alone can reduce them.
      tops[row] = kFollowsDown ? scores(row, scores.kValues - 1) : state.maximum;
      FLASH_FOR(i, scores.kValues) tops[row] = fmax(tops[row], scores(row, i));
      state.maximum = kFollowsDown ? fmax(state.maximum, tops[row]) : tops[row];
      addends[row] = C::kIsFp32 ? kLog2Gain : fma(-state.reference, log2_factor_, kLog2Gain);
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
        [&](int row, int i) { return exp2(fma(scores(row, i), log2_factor_, addends[row])); });
    FLASH_FOR(row, C::kLaneRows) rows_[row].sum += scores.lane_sum(row);
  }

  // Takes in a sink, normalises a row of `out` and multiplies it by `gain`.
  FLASH_INLINE RowState normalise(int row, float sink, float gain,
                                  Tile<C, C::kSliceDim>& out) const {
    float maximum = max_across_row(rows_[row].maximum);
    const float total = sum_across_row(rows_[row].sum);
    // The same weight that the maximum got in `total`.
    const float top_weight = exponent_from(rows_[row].reference).weight(maximum, log2_factor_);
    float sum = total == 0 ? 0 : total / top_weight;
    float factor = total == 0 ? 0 : gain / total;

    if (sink != -kInfinity) {
      const float top = fmax(maximum, sink);
      const float of_keys = sum * exp2_of_gap(maximum, top, log2_factor_, 0);
      maximum = top;
      sum = of_keys + exp2_of_gap(sink, top, log2_factor_, 0);
      factor *= of_keys / sum;
    }
    out.scale_row(row, plain_nan(factor));
    return {maximum, sum};
  }

 private:
  struct Row {
    // Shared by the row's lanes. It starts finite so that a hidden score gives 0, not NaN; no
    // finite score lies below it.
    float reference = -__FLT_MAX__;
    // Of this lane's share, so the steady state needs no exchange between lanes.
    float maximum = -kInfinity;
    RowSum<C> sum{};
  };

  FLASH_INLINE Exponent<C> exponent_from(float reference) const {
    return Exponent<C>::of(reference, log2_factor_, kLog2Gain);
  }

  FLASH_INLINE bool leaves_range(float top, float reference) const {
    if constexpr (!kFollowsDown) return (top - reference) * log2_factor_ > kRange.log2_rise;
    // One comparison tests both ends, by the distance from the middle of the range.
    constexpr float kHalfWidth = (kRange.log2_rise + kRange.log2_fall) / 2;
    return fabs(fma(top - reference, log2_factor_, kHalfWidth - kRange.log2_rise)) > kHalfWidth;
  }

  // Moves only the rows that need it, so that no row's bits depend on its neighbours.
  FLASH_INLINE void move_references(const float* tops, LongSum<C>& out) {
    float references[C::kLaneRows];
    bool moves_any = false;
    FLASH_FOR(row, C::kLaneRows) {
      Row& state = rows_[row];
      const float top = max_across_row(tops[row]);
      bool moves = leaves_range(top, state.reference);
      if constexpr (kFollowsDown) {
        moves &= (max_across_row(state.maximum) - top) * log2_factor_ <= kLog2Depth;
      }
      references[row] = moves ? top : state.reference;
      moves_any |= moves;
    }
    // A lane's share of a row can fall out of range while the row as a whole does not.
    if (kFollowsDown && !vote_any(moves_any)) return;
    FLASH_FOR(row, C::kLaneRows) {
      Row& state = rows_[row];
      const Exponent<C> from = exponent_from(state.reference), to = exponent_from(references[row]);
      const float factor =
          exp2_of_gap(from.offset, to.offset, log2_factor_, to.addend - from.addend);
      state.reference = references[row];
      state.sum *= factor;
      out.scale_row(row, factor);
    }
  }

  float log2_factor_;
  Row rows_[C::kLaneRows];
};

// Probabilities never pass 1, so fp16 can use the top of its range.
template <class C>
constexpr int kProbabilityLog2Gain = C::kIsFp16 ? 15 : 0;

// From a query's saved state to its probabilities, times 2^kProbabilityLog2Gain. A row that saw no
// key has saved (-inf, 0), and gets an addend of -inf.
template <class C>
FLASH_INLINE Exponent<C> saved_exponent(RowState saved, float log2_factor) {
  const float maximum = saved.maximum == -kInfinity ? 0 : plain_nan(saved.maximum);
  const float log2_gain =
      saved.sum == 0 ? -kInfinity : plain_nan(kProbabilityLog2Gain<C> - log2(saved.sum));
  return Exponent<C>::of(maximum, log2_factor, log2_gain);
}

}  // namespace flash
