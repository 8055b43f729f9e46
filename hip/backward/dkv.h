// The dK/dV kernel of the backward pass. A wave owns keys, and the queries of all the heads that
// share them stream past. So each gradient is one fp32 sum in a fixed order, with no atomics.
//
// The scores and dP - delta are computed exactly as in the dQ kernel. The correction of delta that
// was measured there thus cancels their rounding too, even where one key takes nearly all of a
// query's attention.
#pragma once

#include "backward/query_stream.h"
#include "block/unused_rows.h"
#include "scores/logits.h"
#include "scores/scale_sign.h"

namespace flash {

template <class C>
using DkvMemory = BlockMemory<C, QueryStream<C>>;

template <class C>
FLASH_INLINE void backward_dkv(const Params& p) {
  using Stream = typename DkvMemory<C>::Stream;
  const DkvMemory<C> lds;
  const Work work = find_work<C>(p);
  if (const UnusedRows<C> unused(work); FLASH_RARELY(unused.exist())) {
    unused.clear(p.dk);
    unused.clear(p.dv);
  }
  if (work.has_none_of(max(p.dk.columns, p.dv.columns))) return;

  const auto k = lds.place_score_input(times_sign<C>(OwnedRows<C>(p.k, work).load(), p.scale_sign));
  const auto v = lds.place_dp_input(OwnedRows<C>(p.v, work).load());

  const Mask<C> mask(p, work);
  Stream stream(p, work, mask.streamed);
  const int dout_log2_scale = stream.choose_dout_log2_scale(lds.stages);
  const Logits<C> logits(p, work);
  const Dropout<C> dropout(p, work);
  const float logit_scale_log2 = p.logit_scale_log2;
  GradientScale<C> ds_scale;
  LongSum<C> dk_sum, dv_sum;
  const auto dk_rows = [&] { return OwnedRows<C>(p.dk, work_after_loop<C>(p, work)); };
  const auto dv_rows = [&] { return OwnedRows<C>(p.dv, work_after_loop<C>(p, work)); };

  for_each_step(lds.stages, stream, mask, [&](Step step) {
    Scores<C> weights, ds;
    multiply_add(weights, k, stream.q.by_rows(step));
    const SoftcapSlopes<C> cap = logits.apply(weights, step);
    mask.apply(weights, step.first);
    if (FLASH_RARELY(stream.has_offsets(step))) {
      const auto offset = stream.read(step, Stream::kRowOffset);
      weights.assign([&](int row, int i) { return weights(row, i) - offset[i]; });
    }
    const auto addend = stream.read(step, Stream::kRowAddend);
    weights.assign(
        [&](int row, int i) { return exp2(fma(weights(row, i), logit_scale_log2, addend[i])); });

    const KeepMask<C> kept = dropout.draw(step);
    // P is rounded for dV now, since the softcap's slope is about to change `weights` in place.
    Scores<C> kept_weights = weights;
    kept.clear_dropped(kept_weights);
    const auto rounded_p = rounded_weights(kept_weights);
    if (is_capped<C>(p)) cap.multiply(weights);

    const auto minus_delta = stream.read(step, Stream::kMinusDelta);
    ds.assign([&](int, int i) { return minus_delta[i]; });
    multiply_add(ds, v, stream.dout.by_rows(step));
    if (kept.drops_any) {
      // Read from LDS again, so that it needs no registers during the product.
      const auto minus_delta_again = stream.read(step, Stream::kMinusDelta);
      kept.replace_dropped(ds, [&](int, int i) { return minus_delta_again[i]; });
    }
    const auto correction = stream.read(step, Stream::kRowCorrection);
    ds.assign([&](int row, int i) { return weights(row, i) * (ds(row, i) - correction[i]); });
    ds_scale.fit(ds, step.first, [&](int row, float factor) { dk_sum.scale_row(row, factor); });

    multiply_add(dk_sum, rounded(ds), stream.q.by_columns(step));
    multiply_add(dv_sum, rounded_p, stream.dout.by_columns(step));
    dk_sum.end_step(dk_rows);
    dv_sum.end_step(dv_rows);
  });

  auto dk = dk_sum.total(dk_rows), dv = dv_sum.total(dv_rows);
  const Work done = work_after_loop<C>(p, work);
  const float descale =
      power_of_two(-kLog2ProbabilityScale<C> - dout_log2_scale) * dropout_scale<C>(p);
  FLASH_FOR(row, C::kLaneRows) {
    dk.scale_row(row, descale * ds_scale.inverse(row) * p.scale);
    dv.scale_row(row, descale);
  }
  OwnedRows<C>(p.dk, done).store(dk);
  OwnedRows<C>(p.dv, done).store(dv);
}

}  // namespace flash
