// The dQ kernel of the backward pass. A wave owns queries, and keys and values stream past. delta.h
// explains the corrections, and why this also computes the mean key P * K.
#pragma once

#include "backward/delta.h"
#include "block/unused_rows.h"
#include "scores/scale_sign.h"

namespace flash {

// Computes a row's delta from the saved output, and writes the row terms that are known before the
// main loop.
template <class C>
FLASH_INLINE QueryRow<C> begin_row(const Params& p, const Work& work, int row, Input<C>& dout) {
  float bound = 0;
  FLASH_FOR(i, dout.kStrips * kChunk) bound = fmax(bound, fabs(dout(row, i)));
  bound = max_across_row(bound);
  const float delta = canonical_nan(OwnedRows<C>(p.out, work).dot(row, dout));
  QueryRow<C> query(p, work, row, bound, delta, dout);
  const float dlse = query.dlse(p, work, row);
  query.ds_dlse = dlse * keep_probability<C>(p);
  const OwnedValues<C> terms(p.row_terms, work, row);
  terms.store(kDelta, delta - dlse);
  terms.store(kDoutBound, bound);
  return query;
}

template <class C>
using DqMemory = BlockMemory<C, KeyStream<C, kBothWays, kByRows>>;

template <class C>
FLASH_INLINE void backward_dq(const Params& p) {
  using Stream = typename DqMemory<C>::Stream;
  const DqMemory<C> lds;
  const Work work = find_work<C>(p);
  if (const UnusedRows<C> unused(work); FLASH_RARELY(unused.exist())) {
    unused.clear(p.dq);
    unused.clear(p.mean_key);
    FLASH_FOR(term, kRowTerms) unused.fill(p.row_terms, term, 0);
  }
  if (work.has_none_of(p.dq.columns)) return;

  QueryRow<C> rows[C::kLaneRows];
  Input<C> scaled_dout = OwnedRows<C>(p.dout, work).load();
  FLASH_FOR(row, C::kLaneRows) rows[row] = begin_row<C>(p, work, row, scaled_dout);
  bool has_offset = false;
  FLASH_FOR(row, C::kLaneRows) has_offset |= rows[row].exponent.offset != 0;
  const bool has_offsets = Exponent<C>::any(has_offset);
  const auto dout = lds.place_dp_input(scaled_dout);
  const auto q = lds.place_score_input(times_sign<C>(OwnedRows<C>(p.q, work).load(), p.scale_sign));

  const Mask<C> mask(p, work);
  Stream stream(p, work, mask.streamed);
  const Logits<C> logits(p, work);
  const Dropout<C> dropout(p, work);
  // Loaded here. Scalar loads share a counter with LDS, so one inside the loop would wait for every
  // LDS read in flight.
  const float logit_scale_log2 = p.logit_scale_log2;
  GradientScale<C> ds_scale;
  // The slope of a saturated softcap takes the weights of the mean key far below fp16's range.
  GradientScale<C> capped_weight_scale;
  RowSums<C> sums[C::kLaneRows];
  LongSum<C> dq_sum;
  Accumulator<C, C::kSliceDim> mean_key;
  const auto dq_rows = [&] { return OwnedRows<C>(p.dq, work_after_loop<C>(p, work)); };

  for_each_step(lds.stages, stream, mask, [&](Step step) {
    Scores<C> weights, ds;
    multiply_add(weights, q, stream.k.by_rows(step));
    const SoftcapSlopes<C> cap = logits.apply(weights, step);
    mask.apply(weights, step.first);
    if (FLASH_RARELY(has_offsets)) {
      keep_branch();
      weights.assign([&](int row, int i) { return weights(row, i) - rows[row].exponent.offset; });
    }
    weights.assign([&](int row, int i) {
      return exp2(fma(weights(row, i), logit_scale_log2, rows[row].exponent.addend));
    });

    const KeepMask<C> kept = dropout.draw(step);
    const auto minus_delta = [&](int row, int) { return -rows[row].delta; };
    ds.assign(minus_delta);
    multiply_add(ds, dout, stream.v.by_rows(step));
    kept.replace_dropped(ds, minus_delta);
    ds.assign([&](int row, int i) { return weights(row, i) * ds(row, i); });
    FLASH_FOR(row, C::kLaneRows) sums[row].ds += ds.lane_sum(row);
    if (is_capped<C>(p)) {
      cap.multiply(ds);
      cap.multiply(weights);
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
    multiply_by(stream.k.by_columns(step), Product(dq_sum, rounded_ds),
                Product(mean_key, rounded_p));
    dq_sum.end_step(dq_rows);
  });

  auto dq = dq_sum.total(dq_rows);
  const Work done = work_after_loop<C>(p, work);
  const auto mean_key_descale = [&](int row) {
    const float inverse = is_capped<C>(p) ? capped_weight_scale.inverse(row) : 1;
    return inverse * power_of_two(-kLog2ProbabilityScale<C>);
  };
  FLASH_FOR(row, C::kLaneRows) {
    const float excess = finish_row<C>(p, done, row, rows[row], sums[row], ds_scale.inverse(row));
    dq.scale_row(row, rows[row].ds_descale(p) * ds_scale.inverse(row));
    const float factor = -excess * mean_key_descale(row);
    FLASH_FOR(i, dq.kValues) dq.set(row, i, fma(factor, mean_key(row, i), dq(row, i)));
    dq.scale_row(row, p.scale);
  }
  OwnedRows<C>(p.dq, done).store(dq);
  if (p.mean_key.data) {
    FLASH_FOR(row, C::kLaneRows) mean_key.scale_row(row, mean_key_descale(row) * p.scale);
    OwnedRows<C>(p.mean_key, done).store(mean_key);
  }
}

}  // namespace flash
