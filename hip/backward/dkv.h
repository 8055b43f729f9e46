// The dK/dV kernel of the backward pass. A wave owns keys, and the queries of all the heads that
// share them stream past. So each gradient is one fp32 sum in a fixed order, with no atomics.
//
// In the two-phase pass, the scores and dP - delta are computed exactly as in the dQ kernel. The
// correction of delta that was measured there thus cancels their rounding too, even where one key
// takes nearly all of a query's attention.
//
// In the five-product pass, delta needs no correction, and this is the only kernel that computes
// the scores. It leaves dS in the workspace for dq_from_ds.h.
#pragma once

#include "backward/band_writer.h"
#include "backward/query_stream.h"
#include "block/unused_rows.h"
#include "scores/logits.h"
#include "scores/scale_sign.h"

namespace flash {

template <class C>
using DkvMemory = BlockMemory<C, QueryStream<C>>;

template <class C>
FLASH_INLINE void backward_dkv(const Params& p) {
  using V = OfValues<C>;
  using Stream = typename DkvMemory<C>::Stream;
  const DkvMemory<C> lds;
  const Work work = find_work<C>(p);
  if (const UnusedRows<C> unused(in_results(p, work)); FLASH_RARELY(unused.exist())) {
    unused.clear(p.dk);
    unused.clear(p.dv);
  }
  const auto as_wide_as_keys = [](int columns) {
    return kSame<C, V> ? columns : ceil_div(columns * C::kHeadDim, V::kHeadDim);
  };
  if (has_none_of<C>(work, max(p.dk.columns, as_wide_as_keys(p.dv.columns)))) return;

  Mask<C> mask(p, work, C::kWorksOnBand ? kPatchRows : kChunk);
  BandWriter<C> band(p, work, mask);
  if (!band.has_work) return;

  const auto k = lds.place_score_input(times_sign<C>(OwnedRows<C>(p.k, work).load(), p.scale_sign));
  const auto v = lds.place_dp_input(OwnedRows<V>(p.v, work).load());

  Stream stream(p, work, mask.streamed);
  const int dout_log2_scale = stream.choose_dout_log2_scale(lds.stages);
  Logits<C> logits(p, work);
  const Dropout<C> dropout(p, work);
  const float logit_scale_log2 = p.logit_scale_log2;
  GradientScale<C> ds_scale;
  const auto key_descale = [&](int row) {
    return ds_scale.inverse(row) * power_of_two(-dout_log2_scale);
  };
  LongSum<C> dk_sum;
  LongSum<V> dv_sum;
  const auto dk_unit = [&](int row) { return ds_scale.scaled(row, 1); };
  const auto results = [&]() FLASH_FLATTEN { return in_results(p, work_after_loop<C>(p, work)); };
  const auto dk_rows = [&]() FLASH_FLATTEN { return OwnedRows<C>(p.dk, results()); };
  const auto dv_rows = [&]() FLASH_FLATTEN { return OwnedRows<V>(p.dv, results()); };
  const auto carry = [&]() FLASH_FLATTEN {
    dk_sum.carry(dk_rows(), dk_unit);
    dv_sum.carry(dv_rows(), UnitOfOne{});
  };

  const auto add_step = [&](Step step, auto& next_tile) {
    auto dout_by_rows = stream.dout.by_rows(step);
    auto dout_by_columns = stream.dout.by_columns(step);
    auto q_by_columns = stream.q.by_columns(step);
    Scores<C> weights, ds;
    RoundedScores<C> rounded_p, rounded_ds;

    auto numbers = stream.numbers(step);
    lds.team.multiply(weights, k, stream.q.by_rows(step), [&](auto part) FLASH_FLATTEN {
      next_tile.fetch(step, part);
      numbers.read_ahead(part);
      dout_by_rows.read_ahead(part);
    });
    const SoftcapSlopes<C> cap = logits.apply(weights, step);
    mask.apply(weights, step);
    if (FLASH_RARELY(numbers.has_offsets())) {
      const auto offset = numbers.read(kRowOffset);
      weights.assign([&](int row, int i) { return weights(row, i) - offset[i]; });
    }

    const auto addend = numbers.addend();
    KeepMask<C> kept;
    const auto apply_options = [&]() FLASH_FLATTEN {
      kept = dropout.draw(step);
      // P is rounded for dV now, since the softcap's slope is about to change `weights` in place.
      Scores<C> kept_weights = weights;
      kept.clear_dropped(kept_weights);
      rounded_p = rounded_weights(kept_weights);
      if (is_capped<C>(p, step)) cap.multiply(weights);
    };
    const auto start_at_minus_delta = [&] {
      const auto minus_delta = numbers.minus_delta();
      ds.assign([&](int, int i) { return minus_delta[i]; });
    };
    take_turn<C, kByRows>(stream, stream.dout, step);
    lds.team.multiply_from(start_at_minus_delta, ds, v, dout_by_rows, [&](auto part) FLASH_FLATTEN {
      weights.assign(part, [&](int row, int i) {
        return exp2(fma(weights(row, i), logit_scale_log2, addend[i]));
      });
      if constexpr (C::kPolicy.interleaves) {
        round_weights(rounded_p, weights, part);
      } else {
        apply_options();
      }
      dout_by_columns.read_ahead(part);
    });
    if constexpr (C::kIsGeneral && C::kPolicy.interleaves) {
      // Their branches cannot go between matrix instructions, so P was rounded on the bet that
      // the call has none.
      if (!step.is_whole) ds.compute_here();
      if (dropout.is_on(step) || is_capped<C>(p, step)) apply_options();
    }
    if (kept.drops_any) {
      // Read from LDS again, so that it needs no registers during the product.
      const auto minus_delta_again = numbers.read(kMinusDelta);
      kept.replace_dropped(ds, [&](int, int i) { return minus_delta_again[i]; });
    }

    const auto correction = numbers.correction();
    take_turn<C, kByColumns>(stream, stream.dout, step);
    multiply_add(dv_sum, rounded_p, dout_by_columns, [&](auto part) {
      ds.assign(part,
                [&](int row, int i) { return weights(row, i) * (ds(row, i) - correction[i]); });
      ds_scale.round(rounded_ds, ds, step.rows_before, part,
                     [&](int row, float factor) { dk_sum.scale_row(row, factor); });
      q_by_columns.read_ahead(part);
    });

    // Otherwise both products would sink past the turns, and hold all their fragments meanwhile.
    if constexpr (C::kPolicy.takes_turns) dv_sum.compute_here();
    take_turn<C, kByColumns>(stream, stream.q, step);
    if (C::kWorksOnBand && mask.cuts(step)) {
      // The largest dS lie along the mask's edge, and a key's sum over them can cancel. So here dK
      // also gets what their rounding has left over.
      ds.assign(
          [&](int row, int i) { return ds_scale.scaled(row, ds(row, i)) - rounded_ds(row, i); });
      multiply_add(dk_sum, rounded(ds), stream.q.by_columns(step.for_reading_again()));
    }
    // With a band, the branch above does this.
    if constexpr (!C::kWorksOnBand) end_basic_block(step.first);
    multiply_add(dk_sum, rounded_ds, q_by_columns, [&](auto part) {
      next_tile.commit_early(step, part);
      band.store(step, mask, rounded_ds, key_descale, part);
    });
    if constexpr (C::kPolicy.takes_turns) dk_sum.compute_here();
  };
  for_each_step(lds.stages, stream, mask, logits.prefetcher, carry, add_step);

  auto dk = dk_sum.total(dk_rows, dk_unit);
  auto dv = dv_sum.total(dv_rows, UnitOfOne{});
  const Work done = results();
  const float descale =
      power_of_two(-kLog2ProbabilityScale<C> - dout_log2_scale) * dropout_scale<C>(p);
  FLASH_FOR(row, C::kLaneRows) {
    dk.scale_row(row, descale * ds_scale.inverse(row) * p.scale);
    dv.scale_row(row, descale);
  }
  if (band.complete(dk, p.band.dk_so_far, done)) OwnedRows<C>(p.dk, done).store(dk);
  if (band.complete(dv, p.band.dv_so_far, done)) OwnedRows<V>(p.dv, done).store(dv);
}

}  // namespace flash
