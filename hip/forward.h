// The forward pass. A wave owns queries, and keys and values stream past.
#pragma once

#include "block/residual.h"
#include "block/unused_rows.h"
#include "scores/dropout.h"
#include "scores/logits.h"
#include "scores/scale_sign.h"
#include "scores/sink.h"
#include "scores/softmax.h"
#include "tile/fp8.h"

namespace flash {

template <class C>
using ForwardMemory = BlockMemory<C, KeyStream<C, kByRows, kByColumns>>;

// For fp8 inputs: the product of the descales of q and k, raised to a floor so that it cannot
// underflow. At that floor softmax is already uniform.
FLASH_INLINE float product_scale_of(const Params& p, const Work& work) {
  constexpr float kMinLogitScale = 1e-30f;
  const float product = fp8_descale(p.q_descale, work.sequence.index, work.kv_head) *
                        fp8_descale(p.k_descale, work.sequence.index, work.kv_head);
  return max(product, max(kMinLogitScale / p.logit_scale, __FLT_MIN__));
}

template <class C>
FLASH_INLINE void forward(const Params& p) {
  using Output = OwnedRows<OfValues<C>>;
  using Stream = typename ForwardMemory<C>::Stream;
  const ForwardMemory<C> lds;
  const Work work = find_work<C>(p);
  if (const UnusedRows<C> unused(in_results(p, work)); FLASH_RARELY(unused.exist())) {
    unused.clear(p.out);
    if constexpr (C::kSavesResidual) unused.clear(p.residual);
    unused.fill(p.lse, 0, -kInfinity);
    unused.fill(p.state, kRowMax, -kInfinity);
    unused.fill(p.state, kRowSum, 0);
  }
  if (has_none_of<C>(work, p.out.columns)) return;

  const auto q = lds.place_score_input(times_sign<C>(OwnedRows<C>(p.q, work).load(), p.scale_sign));
  const Mask<C> mask(p, work);
  Stream stream(p, work, mask.streamed);
  Logits<C> logits(p, work);
  const Dropout<C> dropout(p, work);
  // The descales of fp8 inputs are folded into the softmax scale, and so cost nothing per score.
  const float product_scale = C::kIsFp8 ? product_scale_of(p, work) : 1;
  OnlineSoftmax<C> softmax(p.logit_scale_log2 * product_scale);
  WeightedValues<C> weighted_values;
  const auto out_rows = [&] { return Output(p.out, in_results(p, work_after_loop<C>(p, work))); };

  // In a pipelined loop, a team adds up its scores beside the second product.
  constexpr bool kAddsTeamLate = C::kIsPipelined && C::kTeam > 1;
  Scores<C> scores, partners_scores, weights;
  if constexpr (C::kIsPipelined && C::kIsInLockstep)
    weights.assign([](int, int) { return -kInfinity; });
  RoundedScores<C> rounded_p;
  const auto find_scores = [&](Step step, const auto& keys, auto beside) {
    scores = {};
    if constexpr (kAddsTeamLate) {
      partners_scores = lds.team.multiply_apart(scores, q, keys, beside);
      mask.apply(partners_scores, step, 0);
    } else {
      lds.team.multiply(scores, q, keys, beside);
    }
    logits.apply(scores, step);
    mask.apply(scores, step);
  };
  const auto find_exponents = [&](auto part) {
    if constexpr (kAddsTeamLate)
      scores.assign(part, [&](int row, int i) { return scores(row, i) + partners_scores(row, i); });
    softmax.find_exponents(scores, weights, part);
  };
  const auto rescale = [&] { softmax.follow_scores(scores, weights, weighted_values); };
  const auto find_weights = [&](Step step, auto part) {
    softmax.exponentiate(weights, part);
    dropout.draw(step).clear_dropped(weights);
    round_weights(rounded_p, weights, part);
  };
  const auto add_values = [&](const auto& values, auto beside) {
    multiply_add(weighted_values, rounded_p, values, [&](auto part) FLASH_FLATTEN {
      softmax.add_up(weights, rounded_p, part);
      beside(part);
    });
  };
  const auto carry = [&]() FLASH_FLATTEN { softmax.carry(weighted_values, out_rows()); };
  for_each_step(lds.stages, stream, mask, logits.prefetcher, carry, find_scores, find_exponents,
                rescale, find_weights, add_values);

  auto out = softmax.total(weighted_values, out_rows);
  const Work done = in_results(p, work_after_loop<C>(p, work));
  float sink = done.split == 0 ? sink_score(p, done.head, product_scale) : -kInfinity;
  // A sink of NaN makes the whole row NaN, and by way of its state its gradients too.
  if (has_broken_lists<C>(p, work_after_loop<C>(p, work))) sink = __builtin_nanf("");
  const float out_scale =
      C::kIsFp8 ? fp8_descale(p.v_descale, done.sequence.index, done.kv_head) : dropout_scale<C>(p);
  FLASH_FOR(row, C::kLaneRows) {
    SoftmaxState state = softmax.normalise(row, sink, out_scale, out);
    state.row_max *= product_scale;
    const OwnedValues<C> saved(p.state, done, row);
    saved.store(kRowMax, state.row_max);
    saved.store(kRowSum, state.row_sum);
    OwnedValues<C>(p.lse, done, row).store(0, state.lse(p.logit_scale));
  }
  out = in_chunks(out);
  Output(p.out, done).store_in_chunks(out);
  if constexpr (C::kSavesResidual) {
    const auto gap_of = [&](int row) { return softmax.rounding_gap(row); };
    if (p.splits.of_rows == 1) return store_residual(Output(p.residual, done), out, gap_of);
    // A split leaves the residual to the kernel that merges it.
    FLASH_FOR(row, C::kLaneRows) {
      OwnedValues<C>(p.state, done, row).store(kRoundingGap, gap_of(row));
    }
  }
}

}  // namespace flash
