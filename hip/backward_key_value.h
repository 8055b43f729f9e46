// The dK/dV phase of the backward pass. A wave owns keys, and the queries of all the heads that
// share them stream past, so each gradient is one fp32 sum in a fixed order.
//
// Scores and dP - estimate are computed exactly as in the dQ phase. The residual from there then
// cancels their rounding too, even where one key takes nearly all of a query's attention.
#pragma once

#include "query_stream.h"

namespace flash {

template <class C>
using KeyValueMemory = BlockMemory<C, QueryStream<C>>;

template <class C>
FLASH_INLINE void backward_key_value(const Params& p) {
  using Stream = typename KeyValueMemory<C>::Stream;
  const KeyValueMemory<C> lds;
  const Work work = find_keys<C>(p);
  const Mask mask = Mask::of_keys(p);
  const auto k = lds.keep_first(times_sign<C>(OwnedRows<C>(p, p.k, work).load(), p.scale_sign));
  const auto v = lds.keep_second(OwnedRows<C>(p, p.v, work).load());

  Stream stream(p, work, mask.seen_by_any(work.block_rows));
  const int lift = stream.choose_lift(lds.stages);
  GradientScale<C> ds_scale;
  Tile<C, C::kSliceDim> dk, dv;

  for_each_step<C>(lds.stages, stream, mask, work, [&](Step step) {
    Tile<C, C::kStepRows> weights, ds;
    multiply_add(weights, k, stream.q.transposed(step));
    mask.apply(weights, work.wave_rows, step.first);
    const auto maximum = stream.read(step, Stream::kRowMaximum);
    const auto log2_gain = stream.read(step, Stream::kRowLog2Gain);
    weights.assign([&](int row, int i) {
      const SavedSoftmax<C> softmax = {maximum[i], log2_gain[i]};
      return softmax.probability(weights(row, i), p.log2_factor);
    });

    const auto minus_estimate = stream.read(step, Stream::kMinusEstimate);
    ds.assign([&](int, int i) { return minus_estimate[i]; });
    multiply_add(ds, v, stream.dout.transposed(step));
    const auto residual = stream.read(step, Stream::kRowResidual);
    ds.assign([&](int row, int i) { return weights(row, i) * (ds(row, i) - residual[i]); });
    ds_scale.fit(ds, [&](int row, float factor) { dk.scale_row(row, factor); });

    multiply_add(dk, rounded(ds), stream.q.slice(step));
    multiply_add(dv, rounded(weights), stream.dout.slice(step));
  });

  const float unlift = power_of_two(-SavedSoftmax<C>::kLog2Gain - lift);
  FLASH_FOR(row, C::kLaneRows) {
    dk.scale_row(row, unlift * ds_scale.inverse(row) * (p.scale_sign * p.scale_magnitude));
    dv.scale_row(row, unlift);
  }
  OwnedRows<C>(p, p.dk, work).store(dk);
  OwnedRows<C>(p, p.dv, work).store(dv);
}

}  // namespace flash
