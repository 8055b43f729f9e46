// The forward pass. A wave owns queries, and keys and values stream past.
#pragma once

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

// The product of the descales of q and k, kept from underflowing. Softmax is already flat there.
FLASH_INLINE float product_scale_of(const Params& p, const Work& work) {
  constexpr float kLeastUnit = 1e-30f;
  const float product = fp8_scale(p.q_descale, work.sequence.index, work.kv_head) *
                        fp8_scale(p.k_descale, work.sequence.index, work.kv_head);
  return max(product, max(kLeastUnit / p.score_unit, __FLT_MIN__));
}

template <class C>
FLASH_INLINE void forward(const Params& p) {
  using Stream = typename ForwardMemory<C>::Stream;
  const ForwardMemory<C> lds;
  const Work work = find_work<C>(p);
  if (const UnusedRows<C> unused(work); FLASH_RARELY(unused.exist())) {
    unused.clear(p.out);
    unused.fill(p.lse, 0, -kInfinity);
    unused.fill(p.state, kMaximum, -kInfinity);
    unused.fill(p.state, kSum, 0);
  }
  if (work.has_none_of(p.out.columns)) return;

  const auto q = lds.keep_first(times_sign<C>(OwnedRows<C>(p.q, work).load(), p.scale_sign));
  const Mask<C> mask(p, work);
  Stream stream(p, work, mask.streamed);
  const Logits<C> logits(p, work);
  const Dropout<C> dropout(p, work);
  // The scales of fp8 inputs go into softmax's own, and so cost nothing per score.
  const float product_scale = C::kIsFp8 ? product_scale_of(p, work) : 1;
  OnlineSoftmax<C> softmax(p.log2_factor * product_scale);
  LongSum<C> weighted_values;
  const auto out_rows = [&] { return OwnedRows<C>(p.out, recall<C>(p, work)); };

  for_each_step(lds.stages, stream, mask, [&](Step step) {
    Scores<C> scores;
    multiply_add(scores, q, stream.k.transposed(step));
    logits.apply(scores, step);
    mask.apply(scores, step.first);
    softmax.absorb(scores, weighted_values);
    dropout.draw(step).clear_dropped(scores);
    multiply_add(weighted_values, rounded_weights(scores), stream.v.slice(step));
    weighted_values.end_step(out_rows);
  });

  auto out = weighted_values.total(out_rows);
  const Work done = recall<C>(p, work);
  const float sink = sink_score(p, done.head, product_scale);
  const float gain =
      C::kIsFp8 ? fp8_scale(p.v_descale, done.sequence.index, done.kv_head) : kept_gain<C>(p);
  FLASH_FOR(row, C::kLaneRows) {
    RowState state = softmax.normalise(row, sink, gain, out);
    state.maximum *= product_scale;
    const OwnedValues<C> saved(p.state, done, row);
    saved.store(kMaximum, state.maximum);
    saved.store(kSum, state.sum);
    OwnedValues<C>(p.lse, done, row).store(0, state.lse(p.score_unit));
  }
  OwnedRows<C>(p.out, done).store(out);
}

}  // namespace flash
