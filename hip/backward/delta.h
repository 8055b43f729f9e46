// One owned query in the backward pass: what is known of it, and the sums that correct its dQ.
//
// dS = P * (dP - delta) has rows that sum to zero, which cancels whatever the keys have in common.
// Two things break that: delta is only estimated, from the rounded output, and dS is rounded for
// its product with K. So the dQ phase measures what the row sums to, and takes the excess times the
// mean key P * K out of dQ. The sum before rounding makes delta exact for the other phases.
#pragma once

#include "backward/fp16_scaling.h"
#include "scores/dropout.h"
#include "scores/logits.h"
#include "scores/sink.h"
#include "scores/softmax.h"

namespace flash {

// A gradient on the LSE adds that many mean keys to dQ. The mean key is a plain sum, too coarse for
// fp32's results over a long row, so there dS gains dlse * P and takes it through dQ's LongSum.
template <class C>
constexpr bool kAddsDlseToDs = C::kIsFp32;

template <class C>
struct QueryRow {
  Exponent<C> exponent;
  int lift;           // The exponent by which dO, and so all that follows from it, is scaled.
  float estimate;     // Of delta, in the units of dO * V: lifted, and without dropout's gain.
  float ds_dlse = 0;  // For kAddsDlseToDs: the gradient of the LSE, without dropout's gain.

  // Reads the row's saved state, and lifts its dO.
  FLASH_INLINE QueryRow(const Params& p, const Work& work, int row, float dout_bound,
                        float true_estimate, Input<C>& dout)
      : lift(kLiftsDout<C> ? lift_for(dout_bound) : 0),
        estimate(true_estimate * power_of_two(lift) * kept_share<C>(p)) {
    const OwnedValues<C> state(p.state, work, row);
    exponent = saved_exponent<C>({state.load(kMaximum), state.load(kSum)}, p.log2_factor);
    if constexpr (kLiftsDout<C>) dout.change_words(row, C::Family::pair_scaler(lift));
  }

  QueryRow() = default;

  // The gradient of the LSE. An empty row gives 0: autograd may have made its gradient NaN.
  FLASH_INLINE float dlse(const Params& p, const Work& work, int row) const {
    if (!p.dlse.data) return 0;
    const float given = OwnedValues<C>(p.dlse, work, row).load(0);
    return exponent.addend == -kInfinity ? 0 : plain_nan(given);
  }

  // The true value of a dS of 1.
  FLASH_INLINE float ds_unit(const Params& p) const {
    return power_of_two(-kProbabilityLog2Gain<C> - lift) * kept_gain<C>(p);
  }
};

// This lane's shares of sums along a row, in the units of the main loop.
template <class C>
struct RowSums {
  RowSum<C> ds{};          // Before the cap's derivative J.
  RowSum<C> rounded_ds{};  // As it is multiplied by K, and so also in the scale of its row.
  // Only under a softcap.
  RowSum<C> capped_ds{};     // dS * J
  float capped_weights = 0;  // P * J
};

// Writes the row's residuals, and returns how many mean keys its dQ holds too many.
//
// `ds_unscale` undoes the row's GradientScale.
template <class C>
FLASH_INLINE float settle_row(const Params& p, const Work& work, int row, const QueryRow<C>& query,
                              RowSums<C> sums, float ds_unscale) {
  const float unit = query.ds_unit(p);
  // The sink has a dS too, with a dP of zero.
  float sink_weight = 0, sink_ds = 0;
  if (p.sinks.data) {
    sink_weight = query.exponent.weight(sink_score(p, work.head), p.log2_factor);
    sink_ds = plain_nan(-sink_weight * query.estimate * unit);
  }
  const float residual = sum_across_row(sums.ds) * unit + sink_ds;
  const float rounded = sum_across_row(sums.rounded_ds) * (unit * ds_unscale);

  // `shared` adds up over parts of the keys, and `own` concerns these keys alone.
  float shared = rounded + sink_ds, own = 0;
  if (is_capped<C>(p)) {
    // The mean key is weighted by P * J, which does not sum to 1. The sink counts too, or a few
    // light keys would each get the others' rounding.
    const float mass = (sum_across_row(sums.capped_weights) + sink_weight) *
                       power_of_two(-kProbabilityLog2Gain<C>);
    const float rounding = rounded - sum_across_row(sums.capped_ds) * unit;
    shared = residual;
    own = mass > 0 ? rounding / mass : 0;
  }
  // The gradient of the LSE by q is the mean key.
  if constexpr (!kAddsDlseToDs<C>) own -= query.dlse(p, work, row);

  const OwnedValues<C> terms(p.row_terms, work, row);
  terms.store(kResidual, residual);
  terms.store(kRoundedResidual, shared);
  // With only a part of the keys, the caller corrects dQ once it has all the parts.
  return p.mean_key.data ? own : own + shared;
}

}  // namespace flash
