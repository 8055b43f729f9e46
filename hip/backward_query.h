// The dQ phase of the backward pass. A wave owns queries, and keys and values stream past.
//
// dS = P * (dP - delta) has rows that sum to zero, which cancels whatever the keys have in common.
// Two things break that: delta is only estimated, from the rounded output, and dS is rounded for
// its product with K. So this phase measures the row sum that is left, and takes that multiple of
// the mean key P * K out of dQ. The sum before rounding makes delta exact for the dK/dV phase.
#pragma once

#include "pipeline.h"
#include "range.h"
#include "softmax.h"

namespace flash {

template <class C>
struct QueryRow {
  SavedSoftmax<C> softmax;
  int lift;        // The exponent by which dO, and so all that follows from it, is scaled.
  float estimate;  // Of delta, lifted.
  // This lane's shares of the row sum of dS, before and after it is scaled and rounded.
  float residual = 0;
  float rounded_residual = 0;
};

// Reads a row's saved state, lifts its dO, and writes the row terms that are known beforehand.
template <class C>
FLASH_INLINE QueryRow<C> begin_row(const Params& p, const Work& work, int row, Input<C>& dout) {
  float bound = 0;
  FLASH_FOR(i, dout.kStrips * kChunk) bound = fmax(bound, fabs(dout(row, i)));
  bound = max_across_row(bound);
  const float estimate = plain_nan(OwnedRows<C>(p, p.out, work).dot(row, dout));
  const OwnedValues<C> terms(p.row_terms, work, row), state(p.state, work, row);
  terms.store(kEstimate, estimate);
  terms.store(kDoutBound, bound);

  const int lift = kLiftsDout<C> ? lift_for(bound) : 0;
  if constexpr (kLiftsDout<C>) dout.change_pairs(row, C::Family::pair_scaler(lift));
  return {.softmax = {SavedSoftmax<C>::maximum_from(state.load(kMaximum)),
                      SavedSoftmax<C>::log2_gain_from(state.load(kSum))},
          .lift = lift,
          .estimate = estimate * power_of_two(lift)};
}

template <class C>
using QueryMemory = BlockMemory<C, KeyStream<C, kBothWays, kByRows>>;

template <class C>
FLASH_INLINE void backward_query(const Params& p) {
  using Stream = typename QueryMemory<C>::Stream;
  const QueryMemory<C> lds;
  const Work work = find_queries<C>(p);
  const Mask mask = Mask::of_queries(p);

  QueryRow<C> rows[C::kLaneRows];
  Input<C> lifted_dout = OwnedRows<C>(p, p.dout, work).load();
  FLASH_FOR(row, C::kLaneRows) rows[row] = begin_row<C>(p, work, row, lifted_dout);
  const auto dout = lds.keep_second(lifted_dout);
  const auto q = lds.keep_first(times_sign<C>(OwnedRows<C>(p, p.q, work).load(), p.scale_sign));

  Stream stream(p, work, mask.seen_by_any(work.block_rows));
  GradientScale<C> ds_scale;
  Tile<C, C::kSliceDim> dq, mean_key;

  for_each_step<C>(lds.stages, stream, mask, work, [&](Step step) {
    Tile<C, C::kStepRows> weights, ds;
    multiply_add(weights, q, stream.k.transposed(step));
    mask.apply(weights, work.wave_rows, step.first);
    weights.assign([&](int row, int i) {
      return rows[row].softmax.probability(weights(row, i), p.log2_factor);
    });

    ds.assign([&](int row, int) { return -rows[row].estimate; });
    multiply_add(ds, dout, stream.v.transposed(step));
    ds.assign([&](int row, int i) { return weights(row, i) * ds(row, i); });
    FLASH_FOR(row, C::kLaneRows) rows[row].residual += ds.lane_sum(row);

    ds_scale.fit(ds, [&](int row, float factor) {
      dq.scale_row(row, factor);
      rows[row].rounded_residual *= factor;
    });
    const auto rounded_ds = rounded(ds), rounded_weights = rounded(weights);
    FLASH_FOR(row, C::kLaneRows) rows[row].rounded_residual += rounded_ds.lane_sum(row);
    multiply_by(stream.k.slice(step), Product(dq, rounded_ds), Product(mean_key, rounded_weights));
  });

  // With only a part of the keys, the caller corrects dQ once it has all the parts.
  const bool is_partial = p.mean_key.data != 0;
  const float scale = p.scale_sign * p.scale_magnitude;
  const float ungain = power_of_two(-SavedSoftmax<C>::kLog2Gain);
  FLASH_FOR(row, C::kLaneRows) {
    const float unlift = ungain * power_of_two(-rows[row].lift);
    const float unscale = unlift * ds_scale.inverse(row);
    const float rounded_residual = sum_across_row(rows[row].rounded_residual);
    const OwnedValues<C> terms(p.row_terms, work, row);
    terms.store(kResidual, sum_across_row(rows[row].residual) * unlift);
    terms.store(kRoundedResidual, rounded_residual * unscale);

    const float correction = is_partial ? 0 : -rounded_residual * ungain;
    FLASH_FOR(i, dq.kValues) dq.set(row, i, fma(correction, mean_key(row, i), dq(row, i)));
    dq.scale_row(row, unscale * scale);
  }
  OwnedRows<C>(p, p.dq, work).store(dq);
  if (is_partial) {
    FLASH_FOR(row, C::kLaneRows) mean_key.scale_row(row, ungain * scale);
    OwnedRows<C>(p, p.mean_key, work).store(mean_key);
  }
}

}  // namespace flash
