// The dQ kernel of the backward pass. A wave owns queries, and keys and values stream past. delta.h
// explains the corrections, and why this also computes the mean key P * K.
#pragma once

#include "backward/delta.h"
#include "block/unused_rows.h"
#include "scores/scale_sign.h"

namespace flash {

template <class C>
using DqMemory = BlockMemory<C, KeyStream<C, kBothWays, kByRows>>;

// Whether dQ is summed with the opposite sign after each carry. Where sums always drift down, the
// errors between carries would add up, and keys with a common offset make them large. With
// alternating signs they cancel. bf16's floor is high enough without that.
template <class C>
constexpr bool kAlternatesSign = C::kIsFp16 && requires { C::Family::kDriftsDown; };

template <class C>
FLASH_INLINE void backward_dq(const Params& p) {
  using Stream = typename DqMemory<C>::Stream;
  const DqMemory<C> lds;
  const Work work = find_work<C>(p);
  if (const UnusedRows<C> unused(in_results(p, work)); FLASH_RARELY(unused.exist())) {
    unused.clear(p.dq);
    unused.clear(p.mean_key);
    FLASH_FOR(term, kRowTerms) unused.fill(p.row_terms, term, 0);
    if (is_capped<C>(p) && p.splits.count() > 1) {
      unused.fill(p.row_terms, kCappedRounding, 0);
      unused.fill(p.row_terms, kCappedMass, 0);
    }
  }
  if (has_none_of<C>(work, p.dq.columns)) return;

  QueryRow<C> rows[C::kLaneRows];
  OwnedDout<C> scaled_dout = OwnedRows<OfValues<C>>(p.dout, work).load();
  FLASH_FOR(row, C::kLaneRows) {
    const float bound = dout_bound<C>(lds.team, scaled_dout, row);
    const float delta = lds.team.sum(OwnedRows<OfValues<C>>(p.out, work).dot(row, scaled_dout));
    rows[row] = begin_row<C>(p, work, row, bound, canonical_nan(delta), scaled_dout);
  }
  bool has_offset = false;
  FLASH_FOR(row, C::kLaneRows) has_offset |= rows[row].exponent.offset != 0;
  const bool has_offsets = Exponent<C>::any(has_offset);
  const auto dout = lds.place_dp_input(scaled_dout);
  const auto q = lds.place_score_input(times_sign<C>(OwnedRows<C>(p.q, work).load(), p.scale_sign));

  const Mask<C> mask(p, work);
  Stream stream(p, work, mask.streamed);
  Logits<C> logits(p, work);
  const Dropout<C> dropout(p, work);
  // Loaded here. Scalar loads share a counter with LDS, so one inside the loop would wait for every
  // LDS read in flight.
  const float logit_scale_log2 = p.logit_scale_log2;
  GradientScale<C, kAlternatesSign<C>> ds_scale;
  // The slope of a saturated softcap takes the weights of the mean key far below fp16's range.
  GradientScale<C> capped_weight_scale;
  RowSums<C> sums[C::kLaneRows];
  LongSum<C> dq_sum;
  Accumulator<C, C::kSliceDim> mean_key;
  const auto dq_rows = [&] {
    return OwnedRows<C>(p.dq, in_results(p, work_after_loop<C>(p, work)));
  };
  const auto dq_unit = [&](int row) { return C::kIsFp16 ? ds_scale.magnitude(row) : 1; };
  const auto rescale = [&](int row, float factor) {
    dq_sum.scale_row(row, factor);
    sums[row].rounded_ds *= factor;
  };
  const auto carry = [&]() FLASH_FLATTEN {
    if constexpr (kAlternatesSign<C>) {
      ds_scale.negate(rescale);
      // The bulk so far is read with a negative unit, which gives it the new sign.
      dq_sum.carry(dq_rows(), [&](int row) { return -dq_unit(row); }, dq_unit);
    } else {
      dq_sum.carry(dq_rows(), dq_unit);
    }
  };

  const auto add_step = [&](Step step, auto& next_tile) FLASH_FLATTEN {
    auto v_by_rows = stream.v.by_rows(step);
    auto k_by_columns = stream.k.by_columns(step);
    Scores<C> weights, ds;
    RoundedScores<C> rounded_p, rounded_ds;

    lds.team.multiply(weights, q, stream.k.by_rows(step), [&](auto part) {
      next_tile.fetch(step, part);
      v_by_rows.read_ahead(part);
    });
    const SoftcapSlopes<C> cap = logits.apply(weights, step);
    mask.apply(weights, step);
    if (FLASH_RARELY(has_offsets)) {
      keep_branch();
      weights.assign([&](int row, int i) { return weights(row, i) - rows[row].exponent.offset; });
    }

    KeepMask<C> kept;
    const auto minus_delta = [&](int row, int) { return -rows[row].delta; };
    take_turn<C, kByRows>(stream, stream.v, step);
    lds.team.multiply_from(
        [&] { ds.assign(minus_delta); }, ds, dout, v_by_rows,
        [&](auto part) {
          weights.assign(part, [&](int row, int i) {
            return exp2(fma(weights(row, i), logit_scale_log2, rows[row].exponent.addend));
          });
          if constexpr (C::kPolicy.interleaves) {
            round_weights(rounded_p, weights, part);
          } else {
            kept = dropout.draw(step);
          }
          k_by_columns.read_ahead(part);
        });
    if constexpr (C::kIsGeneral && C::kPolicy.interleaves) {
      // Its branch cannot go between matrix instructions.
      if (!step.is_whole) ds.compute_here();
      kept = dropout.draw(step);
    }
    kept.replace_dropped(ds, minus_delta);
    if (is_capped<C>(p, step)) {
      // From here on, the weights include the softcap's slope, and so does dS.
      FLASH_FOR(row, C::kLaneRows) {
        float sum = 0;
        FLASH_FOR(i, ds.kValues) sum += weights(row, i) * ds(row, i);
        sums[row].uncapped_ds += sum;
      }
      cap.multiply(weights);
      FLASH_FOR(row, C::kLaneRows) sums[row].capped_weights += weights.lane_sum(row);
      Scores<C> capped_weights = weights;
      capped_weight_scale.fit(capped_weights, step.rows_before,
                              [&](int row, float factor) { mean_key.scale_row(row, factor); });
      rounded_p = rounded_weights(capped_weights);
    } else if constexpr (!C::kPolicy.interleaves) {
      rounded_p = rounded_weights(weights);
    }

    LaneSums<C> ds_sums, rounded_ds_sums;
    const auto find_ds = [&](auto part) {
      ds.assign(part, [&](int row, int i) { return weights(row, i) * ds(row, i); });
      ds_sums.add(ds, part);
      ds_scale.round(rounded_ds, ds, step.rows_before, part, rescale);
    };
    if constexpr (C::kPolicy.interleaves) {
      multiply_add(mean_key, rounded_p, k_by_columns, find_ds);
      multiply_add(dq_sum, rounded_ds, k_by_columns, [&](auto part) {
        rounded_ds_sums.add(rounded_ds, part);
        next_tile.commit_early(step, part);
      });
    } else {
      // With nothing to overlap, the two products share their reads of K.
      find_ds(AllValues<C>{});
      rounded_ds_sums.add(rounded_ds, AllValues<C>{});
      if constexpr (kAddsDlseToDs<C>) {
        ds.assign(
            [&](int row, int i) { return fma(rows[row].ds_dlse, weights(row, i), ds(row, i)); });
        rounded_ds = rounded(ds);
      }
      take_turn<C, kByColumns>(stream, stream.k, step);
      multiply_by(k_by_columns, Product(dq_sum, rounded_ds), Product(mean_key, rounded_p));
    }
    FLASH_FOR(row, C::kLaneRows) {
      sums[row].ds += ds_sums[row];
      sums[row].rounded_ds += rounded_ds_sums[row];
    }
  };
  for_each_step(lds.stages, stream, mask, logits.prefetcher, carry, add_step);

  auto dq = dq_sum.total(dq_rows, dq_unit);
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
  OwnedRows<C>(p.dq, in_results(p, done)).store(dq);
  if (p.mean_key.data) {
    FLASH_FOR(row, C::kLaneRows) mean_key.scale_row(row, mean_key_descale(row) * p.scale);
    OwnedRows<C>(p.mean_key, in_results(p, done)).store(mean_key);
  }
}

}  // namespace flash
