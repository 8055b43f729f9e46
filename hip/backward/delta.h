// Delta, and the two corrections that keep the gradients at the rounding floor.
//
// Each row of dS = P * (dP - delta) should sum to zero, and then an offset that all keys share
// cancels out of dQ = dS * K. Two roundings break that: delta = dO . O comes from the saved output,
// which was rounded, and dS is rounded for its product with K.
//
// So the dQ kernel measures what each row of dS really sums to. The sum after rounding, times the
// mean key P * K, is subtracted from dQ. The sum before rounding is the correction that makes delta
// exact, for the dK/dV and dbias kernels.
#pragma once

#include "backward/fp16_scaling.h"
#include "backward/split_terms.h"
#include "scores/dropout.h"
#include "scores/logits.h"
#include "scores/sink.h"
#include "scores/softmax.h"

namespace flash {

// A gradient on the LSE adds dLSE times the mean key to dQ. The mean key is an uncompensated sum,
// too coarse for fp32 results over a long row. So in fp32, dLSE * P is added to dS instead, and
// goes through dQ's LongSum.
template <class C>
constexpr bool kAddsDlseToDs = C::kIsFp32;

template <class C>
using OwnedDout = Input<OfValues<C>>;

template <class C>
struct QueryRow {
  Exponent<C> exponent;
  // dO is multiplied by 2 to this power, and so are dP, delta and dS. See fp16_scaling.h.
  int dout_log2_scale;
  // From the saved output, scaled like the main loop's dP: by dO's scale, and by 1 - p.
  float delta;
  float ds_dlse = 0;  // For kAddsDlseToDs: dLSE times 1 - p.

  // Reads the row's saved softmax state, and scales its dO in place.
  FLASH_INLINE QueryRow(const Params& p, const Work& work, int row, float dout_bound,
                        float true_delta, OwnedDout<C>& dout)
      : dout_log2_scale(kScalesDout<C> ? dout_log2_scale_for(dout_bound) : 0),
        delta(true_delta * power_of_two(dout_log2_scale) * keep_probability<C>(p)) {
    const OwnedValues<C> state(p.state, work, row);
    exponent = saved_exponent<C>({state.load(kRowMax), state.load(kRowSum)}, p.logit_scale_log2);
    if constexpr (kScalesDout<C>) dout.change_words(row, C::Family::pair_scaler(dout_log2_scale));
  }

  QueryRow() = default;

  // The gradient of the LSE. It counts as 0 in an empty row, where autograd may have made it NaN.
  FLASH_INLINE float dlse(const Params& p, const Work& work, int row) const {
    if (!p.dlse.data) return 0;
    const float given = OwnedValues<C>(p.dlse, work, row).load(0);
    return exponent.addend == -kInfinity ? 0 : canonical_nan(given);
  }

  // Multiplying the main loop's dS by this gives the true dS.
  FLASH_INLINE float ds_descale(const Params& p) const {
    return power_of_two(-kLog2ProbabilityScale<C> - dout_log2_scale) * dropout_scale<C>(p);
  }
};

// The largest magnitude in a row of dO.
template <class C>
FLASH_INLINE float dout_bound(const Team<C>& team, const OwnedDout<C>& dout, int row) {
  float bound = 0;
  FLASH_FOR(i, dout.kStrips * kChunk) bound = fmax(bound, fabs(dout(row, i)));
  return team.largest(max_across_row(bound));
}

// Takes that bound and the row's `delta`, which is dO . O, and writes the row terms that follow.
template <class C>
FLASH_INLINE QueryRow<C> begin_row(const Params& p, const Work& work, int row, float bound,
                                   float delta, OwnedDout<C>& dout) {
  QueryRow<C> query(p, work, row, bound, delta, dout);
  const float dlse = query.dlse(p, work, row);
  query.ds_dlse = dlse * keep_probability<C>(p);
  const Work results = in_results(p, work);
  const OwnedValues<C> terms(p.row_terms, results, row);
  terms.store(kDelta, delta - dlse);
  terms.store(kDoutBound, bound);
  return query;
}

// Sums over the values that this lane holds of a row, scaled as in the main loop.
template <class C>
struct RowSums {
  RowSum<C> ds{};  // With the softcap's derivative J.
  // As the product with K sees it: rounded, and times the row's GradientScale.
  RowSum<C> rounded_ds{};
  // Only under a softcap.
  RowSum<C> uncapped_ds{};   // Without J.
  float capped_weights = 0;  // P * J
};

// Writes the row's corrections to the row terms. Returns the multiple of the mean key that has to
// be subtracted from its dQ.
//
// `inverse_ds_scale` undoes the row's GradientScale.
template <class C>
FLASH_INLINE float finish_row(const Params& p, const Work& work, int row, const QueryRow<C>& query,
                              RowSums<C> sums, float inverse_ds_scale) {
  const float descale = query.ds_descale(p);
  // The sink has a dS too, with a dP of zero.
  float sink_weight = 0, sink_ds = 0;
  if (p.sinks.data && work.split == 0) {
    sink_weight = query.exponent.weight(sink_score(p, work.head), p.logit_scale_log2);
    sink_ds = canonical_nan(-sink_weight * query.delta * descale);
  }
  const float correction =
      sum_across_row(is_capped<C>(p) ? sums.uncapped_ds : sums.ds) * descale + sink_ds;
  const float rounded = sum_across_row(sums.rounded_ds) * (descale * inverse_ds_scale);

  const Work results = in_results(p, work);
  const OwnedValues<C> terms(p.row_terms, results, row);

  // If the call has only some of the keys, `shared` must be summed over all the calls before it is
  // applied. `own` applies to this call alone.
  float shared = rounded + sink_ds, own = 0;
  if (is_capped<C>(p)) {
    // The mean key is weighted by P * J, which does not sum to 1, so the rounding is divided by
    // that sum. The sum includes the sink, or a few light keys would each be charged with the
    // rounding of the others.
    const float mass = (sum_across_row(sums.capped_weights) + sink_weight) *
                       power_of_two(-kLog2ProbabilityScale<C>);
    const float rounding = rounded - sum_across_row(sums.ds) * descale;
    shared = correction;
    if (p.splits.count() > 1) {
      terms.store(kCappedRounding, rounding);
      terms.store(kCappedMass, mass);
    } else {
      own = mass > 0 ? rounding / mass : 0;
    }
  }
  // The derivative of the LSE by q is the mean key.
  if constexpr (!kAddsDlseToDs<C>) own -= query.dlse(p, work, row);

  terms.store(kDeltaCorrection, correction);
  terms.store(kDqCorrection, shared);
  // With only a part of the keys, the caller corrects dQ once it has all the parts.
  return p.mean_key.data ? own : own + shared;
}

}  // namespace flash
