// The dK/dV phase of the backward pass. A wave owns keys, and the queries of all the heads that
// share them stream past, so each gradient is one fp32 sum in a fixed order.
//
// Scores and dP - estimate are computed exactly as in the dQ phase. The residual from there then
// cancels their rounding too, even where one key takes nearly all of a query's attention.
#pragma once

#include "backward/query_stream.h"
#include "block/unused_rows.h"
#include "scores/logits.h"
#include "scores/scale_sign.h"

namespace flash {

template <class C>
using KeyValueMemory = BlockMemory<C, QueryStream<C>>;

template <class C>
FLASH_INLINE void backward_key_value(const Params& p) {
  using Stream = typename KeyValueMemory<C>::Stream;
  const KeyValueMemory<C> lds;
  const Work work = find_work<C>(p);
  if (const UnusedRows<C> unused(work); FLASH_RARELY(unused.exist())) {
    unused.clear(p.dk);
    unused.clear(p.dv);
  }
  if (work.has_none_of(max(p.dk.columns, p.dv.columns))) return;

  const auto k = lds.keep_first(times_sign<C>(OwnedRows<C>(p.k, work).load(), p.scale_sign));
  const auto v = lds.keep_second(OwnedRows<C>(p.v, work).load());

  const Mask<C> mask(p, work);
  Stream stream(p, work, mask.streamed);
  const int lift = stream.choose_lift(lds.stages);
  const Logits<C> logits(p, work);
  const Dropout<C> dropout(p, work);
  const float log2_factor = p.log2_factor;
  GradientScale<C> ds_scale;
  LongSum<C> dk_sum, dv_sum;
  const auto dk_rows = [&] { return OwnedRows<C>(p.dk, recall<C>(p, work)); };
  const auto dv_rows = [&] { return OwnedRows<C>(p.dv, recall<C>(p, work)); };

  for_each_step(lds.stages, stream, mask, [&](Step step) {
    Scores<C> weights, ds;
    multiply_add(weights, k, stream.q.transposed(step));
    const Cap<C> cap = logits.apply(weights, step);
    mask.apply(weights, step.first);
    if (FLASH_RARELY(stream.has_offsets(step))) {
      const auto offset = stream.read(step, Stream::kRowOffset);
      weights.assign([&](int row, int i) { return weights(row, i) - offset[i]; });
    }
    const auto addend = stream.read(step, Stream::kRowAddend);
    weights.assign(
        [&](int row, int i) { return exp2(fma(weights(row, i), log2_factor, addend[i])); });

    const Kept<C> kept = dropout.draw(step);
    // Rounded for dV now, so that the cap can change the weights in place.
    Scores<C> kept_weights = weights;
    kept.clear_dropped(kept_weights);
    const auto rounded_p = rounded_weights(kept_weights);
    if (is_capped<C>(p)) cap.pull_back(weights);

    const auto minus_estimate = stream.read(step, Stream::kMinusEstimate);
    ds.assign([&](int, int i) { return minus_estimate[i]; });
    multiply_add(ds, v, stream.dout.transposed(step));
    if (kept.drops_any) {
      // Read again, rather than held in registers through the product.
      const auto alone = stream.read(step, Stream::kMinusEstimate);
      kept.replace_dropped(ds, [&](int, int i) { return alone[i]; });
    }
    const auto residual = stream.read(step, Stream::kRowResidual);
    ds.assign([&](int row, int i) { return weights(row, i) * (ds(row, i) - residual[i]); });
    ds_scale.fit(ds, step.first, [&](int row, float factor) { dk_sum.scale_row(row, factor); });

    multiply_add(dk_sum, rounded(ds), stream.q.slice(step));
    multiply_add(dv_sum, rounded_p, stream.dout.slice(step));
    dk_sum.end_step(dk_rows);
    dv_sum.end_step(dv_rows);
  });

  auto dk = dk_sum.total(dk_rows), dv = dv_sum.total(dv_rows);
  const Work done = recall<C>(p, work);
  const float unlift = power_of_two(-kProbabilityLog2Gain<C> - lift) * kept_gain<C>(p);
  FLASH_FOR(row, C::kLaneRows) {
    dk.scale_row(row, unlift * ds_scale.inverse(row) * p.scale);
    dv.scale_row(row, unlift);
  }
  OwnedRows<C>(p.dk, done).store(dk);
  OwnedRows<C>(p.dv, done).store(dv);
}

}  // namespace flash
