// The first kernel of the five-product backward pass. It takes linear time, and leaves in the row
// terms all that the others need to know about each query.
#pragma once

#include "backward/delta.h"
#include "backward/memory_bound.h"
#include "block/residual.h"
#include "block/unused_rows.h"
#include "scores/scale_sign.h"

namespace flash {

// A row of dS sums to zero, unless a sink takes a share of P or a gradient arrives on the LSE.
template <class C>
FLASH_INLINE void store_prepared_terms(const Params& p, const Work& work, int row,
                                       const QueryRow<C>& query, float delta) {
  float sink_weight = 0;
  if (p.sinks.data) {
    sink_weight = query.exponent.weight(sink_score(p, work.head), p.logit_scale_log2) *
                  power_of_two(-kLog2ProbabilityScale<C>);
  }
  const OwnedValues<C> terms(p.row_terms, work, row);
  terms.store(kDeltaCorrection, 0);
  terms.store(kTrueRowSum, sink_weight * delta + (1 - sink_weight) * query.ds_dlse);
  // Rounding can take the sink's weight past 1, and a negative mass has another meaning.
  terms.store(kKeyMass, max(1 - sink_weight, 0.0f));
  terms.store(kExponentOffset, query.exponent.offset);
  terms.store(kExponentAddend, query.exponent.addend);
}

template <class C>
using PrepareMemory = BlockMemory<C, KeyStream<C, kByRows, kByRows>>;

template <class C>
FLASH_INLINE void backward_prepare(const Params& p) {
  const PrepareMemory<C> lds;
  const Work work = find_work<C>(p);
  if (const UnusedRows<C> unused(work); FLASH_RARELY(unused.exist())) {
    FLASH_FOR(term, kPreparedTerms) unused.fill(p.row_terms, term, 0);
  }
  if (work.block_rows.is_empty()) return;

  QueryRow<C> rows[C::kLaneRows];
  OwnedDout<C> dout = OwnedRows<OfValues<C>>(p.dout, work).load();
  FLASH_FOR(row, C::kLaneRows) {
    const float bound = kScalesDout<C> ? dout_bound<C>(lds.team, dout, row) : 0;
    const float delta =
        canonical_nan(lds.team.sum(dot_with_precise_output<OfValues<C>>(p, work, row, dout)));
    rows[row] = begin_row<C>(p, work, row, bound, delta, dout);
    store_prepared_terms<C>(p, work, row, rows[row], delta);
  }

  // The dS of key 0, for first_key.h. It takes the matrix instructions, although only one column is
  // wanted: a huge score must have the very bits that it had in the forward pass.
  Mask<C> mask(p, work);
  mask.narrow_to({0, 1});
  if (mask.streamed.is_empty()) return;
  typename PrepareMemory<C>::Stream stream(p, work, mask.streamed);
  stream.fetch(lds.stages, AllValues<C>{});
  commit_stage<C>(stream, lds.stages);
  barrier();
  const Step step = {lds.stages, 0, 0, work.head};
  Scores<C> scores, dp;
  const auto find_dp = [&]() FLASH_FLATTEN {
    take_turn<C, kByRows>(stream, stream.v, step);
    lds.team.multiply(dp, lds.place_dp_input(dout), stream.v.by_rows(step));
    dp.compute_here();
    scheduling_fence();
  };
  // That frees the registers of dO for Q, so it goes first unless it must wait for its turn.
  if constexpr (!C::kPolicy.takes_turns) find_dp();
  const auto q = lds.place_score_input(times_sign<C>(OwnedRows<C>(p.q, work).load(), p.scale_sign));
  lds.team.multiply(scores, q, stream.k.by_rows(step));
  scores.compute_here();
  if constexpr (C::kPolicy.takes_turns) find_dp();
  mask.apply(scores, step);
  FLASH_FOR(row, C::kLaneRows) {
    const QueryRow<C>& query = rows[row];
    const float weight = query.exponent.weight(scores(row, 0), p.logit_scale_log2);
    const float dlse = query.ds_dlse * power_of_two(query.dout_log2_scale);
    const float ds = weight * (dp(row, 0) - query.delta + dlse) * query.ds_descale(p);
    const OwnedValues<C> terms(p.row_terms, work, row);
    terms.store(kFirstKeyDs, ds);
    // If the key has nearly all the weight, its dP and delta cancel, and the error of delta is much
    // of what is left. The dQ kernel then takes this dS from the rest of the row instead.
    constexpr float kSaturated = 1 - (C::kIsFp16 ? 0x1p-6f : 0x1p-9f);
    if (weight * power_of_two(-kLog2ProbabilityScale<C>) > kSaturated) terms.store(kKeyMass, -1);
  }
}

}  // namespace flash
