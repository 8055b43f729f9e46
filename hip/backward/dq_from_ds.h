// The dQ kernel of the five-product backward pass: one product, dQ = dS * K, over the dS that the
// dK/dV kernel has stored. A wave owns queries. Memory limits its speed, which leaves the vector
// unit time for the correction in reference_key.h.
#pragma once

#include "backward/ds_stream.h"
#include "backward/fp16_scaling.h"
#include "backward/memory_bound.h"
#include "backward/reference_key.h"
#include "block/pipeline.h"
#include "block/unused_rows.h"
#include "scores/softmax.h"

namespace flash {

template <class C>
using BandDqMemory = BlockMemory<C, DsStream<C>>;

template <class C>
FLASH_INLINE void backward_dq_from_ds(const Params& p) {
  const BandDqMemory<C> lds;
  const Work work = find_work<C>(p);
  if (const UnusedRows<C> unused(work); FLASH_RARELY(unused.exist())) unused.clear(p.dq);
  if (has_none_of<C>(work, p.dq.columns)) return;

  const Mask<C> mask(p, work, kPatchRows);
  DsStream<C> stream(p, work, mask.streamed);
  ReferenceKey<C> reference;
  // In fp16, the stored dS has a scale for each key, and this product needs one for each query.
  GradientScale<C> ds_scale;
  float row_sums[C::kLaneRows] = {};
  Accumulator<C, C::kSliceDim> dq;

  const auto no_carry = [] {};
  const auto add_step = [&](Step step, auto&) {
    Scores<C> ds = stream.widened(step);
    mask.apply(ds, step, 0);
    reference.consider(ds, step.first);
    ds_scale.fit(ds, step.first, [&](int row, float factor) {
      dq.scale_row(row, factor);
      reference.scale_row(row, factor);
      row_sums[row] *= factor;
    });
    // These values have been rounded before, so this changes none but those that underflow.
    const auto rounded_ds = C::kIsFp16 || !step.is_whole ? rounded(ds) : stream.stored(step);
    FLASH_FOR(row, C::kLaneRows) {
      row_sums[row] += C::kIsFp16 ? rounded_ds.lane_sum(row) : ds.lane_sum(row);
    }
    multiply_add(dq, rounded_ds, stream.k.by_columns(step));
    reference.sample(rounded_ds, step, stream.k);
  };
  for_each_step(lds.stages, stream, mask, NoPrefetcher{}, no_carry, add_step);

  const Work done = work_after_loop<C>(p, work);
  float factors[C::kLaneRows];
  FLASH_FOR(row, C::kLaneRows) {
    const float descale = ds_scale.inverse(row) * power_of_two(-kLog2ProbabilityScale<C>);
    dq.scale_row(row, descale);
    reference.scale_row(row, ds_scale.inverse(row));
    // The more weight a sink takes, the less the row cancels, and the less exact its true sum is.
    // So the correction fades with the keys' share.
    const OwnedValues<C> terms(p.row_terms, done, row);
    const float excess = sum_across_row(row_sums[row]) * descale - terms.load(kTrueRowSum);
    const float key_mass = terms.load(kKeyMass);
    factors[row] = canonical_nan(-excess * fabs(key_mass));
    // Where the first key has nearly all the weight, the excess is the error of its dS.
    const bool is_saturated = key_mass < 0;
    if (!vote_any(is_saturated)) continue;
    const float stored =
        stream.of_first_key(p, done, row) * power_of_two(-kLog2ProbabilityScale<C>);
    if (is_saturated) {
      reference.keep_to_first_key(row);
      terms.store(kFirstKeyDs, stored - excess);
    }
  }
  reference.add_to(dq, factors, p, done);
  FLASH_FOR(row, C::kLaneRows) dq.scale_row(row, p.scale);
  OwnedRows<C>(p.dq, done).store_in_chunks(dq);
}

}  // namespace flash
