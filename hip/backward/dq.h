// The dQ phase of the backward pass. A wave owns queries, and keys and values stream past.
// query_row.h says why it also needs the mean key.
#pragma once

#include "backward/delta.h"
#include "block/unused_rows.h"
#include "scores/scale_sign.h"

namespace flash {

// Writes the row terms that are known beforehand.
template <class C>
FLASH_INLINE QueryRow<C> begin_row(const Params& p, const Work& work, int row, Input<C>& dout) {
  float bound = 0;
  FLASH_FOR(i, dout.kStrips * kChunk) bound = fmax(bound, fabs(dout(row, i)));
  bound = max_across_row(bound);
  const float estimate = plain_nan(OwnedRows<C>(p.out, work).dot(row, dout));
  QueryRow<C> query(p, work, row, bound, estimate, dout);
  const float dlse = query.dlse(p, work, row);
  query.ds_dlse = dlse * kept_share<C>(p);
  const OwnedValues<C> terms(p.row_terms, work, row);
  terms.store(kEstimate, estimate - dlse);
  terms.store(kDoutBound, bound);
  return query;
}

template <class C>
using QueryMemory = BlockMemory<C, KeyStream<C, kBothWays, kByRows>>;

template <class C>
FLASH_INLINE void backward_query(const Params& p) {
  using Stream = typename QueryMemory<C>::Stream;
  const QueryMemory<C> lds;
  const Work work = find_work<C>(p);
  if (const UnusedRows<C> unused(work); FLASH_RARELY(unused.exist())) {
    unused.clear(p.dq);
    unused.clear(p.mean_key);
    FLASH_FOR(term, kRowTerms) unused.fill(p.row_terms, term, 0);
  }
  if (work.has_none_of(p.dq.columns)) return;

  QueryRow<C> rows[C::kLaneRows];
  Input<C> lifted_dout = OwnedRows<C>(p.dout, work).load();
  FLASH_FOR(row, C::kLaneRows) rows[row] = begin_row<C>(p, work, row, lifted_dout);
  bool has_offset = false;
  FLASH_FOR(row, C::kLaneRows) has_offset |= rows[row].exponent.offset != 0;
  const bool has_offsets = Exponent<C>::any(has_offset);
  const auto dout = lds.keep_second(lifted_dout);
  const auto q = lds.keep_first(times_sign<C>(OwnedRows<C>(p.q, work).load(), p.scale_sign));

  const Mask<C> mask(p, work);
  Stream stream(p, work, mask.streamed);
  const Logits<C> logits(p, work);
  const Dropout<C> dropout(p, work);
  // A load from `p` inside the loop would wait for every read of LDS in flight.
  const float log2_factor = p.log2_factor;
  GradientScale<C> ds_scale;
  // The slope of a saturated softcap takes the weights of the mean key far below fp16's range.
  GradientScale<C> capped_weight_scale;
  RowSums<C> sums[C::kLaneRows];
  LongSum<C> dq_sum;
  Tile<C, C::kSliceDim> mean_key;
  const auto dq_rows = [&] { return OwnedRows<C>(p.dq, recall<C>(p, work)); };

  for_each_step(lds.stages, stream, mask, [&](Step step) {
    Scores<C> weights, ds;
    multiply_add(weights, q, stream.k.transposed(step));
    const Cap<C> cap = logits.apply(weights, step);
    mask.apply(weights, step.first);
    if (FLASH_RARELY(has_offsets)) {
      keep_branch();
      weights.assign([&](int row, int i) { return weights(row, i) - rows[row].exponent.offset; });
    }
    weights.assign([&](int row, int i) {
      return exp2(fma(weights(row, i), log2_factor, rows[row].exponent.addend));
    });

    const Kept<C> kept = dropout.draw(step);
    const auto minus_estimate = [&](int row, int) { return -rows[row].estimate; };
    ds.assign(minus_estimate);
    multiply_add(ds, dout, stream.v.transposed(step));
    kept.replace_dropped(ds, minus_estimate);
    ds.assign([&](int row, int i) { return weights(row, i) * ds(row, i); });
    FLASH_FOR(row, C::kLaneRows) sums[row].ds += ds.lane_sum(row);
    if (is_capped<C>(p)) {
      cap.pull_back(ds);
      cap.pull_back(weights);
      FLASH_FOR(row, C::kLaneRows) sums[row].capped_ds += ds.lane_sum(row);
      FLASH_FOR(row, C::kLaneRows) sums[row].capped_weights += weights.lane_sum(row);
      capped_weight_scale.fit(weights, step.first,
                              [&](int row, float factor) { mean_key.scale_row(row, factor); });
    }

    ds_scale.fit(ds, step.first, [&](int row, float factor) {
      dq_sum.scale_row(row, factor);
      sums[row].rounded_ds *= factor;
    });
    auto rounded_ds = rounded(ds), rounded_p = rounded_weights(weights);
    FLASH_FOR(row, C::kLaneRows) sums[row].rounded_ds += rounded_ds.lane_sum(row);
    if constexpr (kAddsDlseToDs<C>) {
      ds.assign(
          [&](int row, int i) { return fma(rows[row].ds_dlse, weights(row, i), ds(row, i)); });
      rounded_ds = rounded(ds);
    }
    multiply_by(stream.k.slice(step), Product(dq_sum, rounded_ds), Product(mean_key, rounded_p));
    dq_sum.end_step(dq_rows);
  });

  auto dq = dq_sum.total(dq_rows);
  const Work done = recall<C>(p, work);
  const auto mean_key_unit = [&](int row) {
    const float unscale = is_capped<C>(p) ? capped_weight_scale.inverse(row) : 1;
    return unscale * power_of_two(-kProbabilityLog2Gain<C>);
  };
  FLASH_FOR(row, C::kLaneRows) {
    const float excess = settle_row<C>(p, done, row, rows[row], sums[row], ds_scale.inverse(row));
    dq.scale_row(row, rows[row].ds_unit(p) * ds_scale.inverse(row));
    const float factor = -excess * mean_key_unit(row);
    FLASH_FOR(i, dq.kValues) dq.set(row, i, fma(factor, mean_key(row, i), dq(row, i)));
    dq.scale_row(row, p.scale);
  }
  OwnedRows<C>(p.dq, done).store(dq);
  if (p.mean_key.data) {
    FLASH_FOR(row, C::kLaneRows) mean_key.scale_row(row, mean_key_unit(row) * p.scale);
    OwnedRows<C>(p.mean_key, done).store(mean_key);
  }
}

}  // namespace flash
