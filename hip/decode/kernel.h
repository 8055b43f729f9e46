// The forward pass for few queries, and for any call over a KV cache (Flash-Decoding). A wave owns
// rows of the heads that share a key head, and one split of the keys streams past.
// utility/combine.hip merges the splits.
//
// The rows of a token or two fill only one wave. So for those a block is one wave, and every wave
// works on a split of its own. Longer queries take blocks of four waves, which share their keys.
//
// The kernel for a latent cache is the same, but for its stream.
#pragma once

#include "decode/latent_stream.h"
#include "decode/loop.h"
#include "scores/logits.h"
#include "scores/scale_sign.h"
#include "scores/sink.h"
#include "scores/softmax.h"

namespace flash {

template <class C>
using DecodeMemory = BlockMemory<C, Either<C::kIsLatent, LatentStream<C>, CacheStream<C>>>;

// As Logits, where each row has its own head.
template <class C>
class GroupLogits {
 public:
  FLASH_INLINE GroupLogits(const Params& p, const GroupWork& work, const GroupRows<C>& rows,
                           float key_scale)
      : p_(p), work_(work), factor_(p.product_factor * key_scale) {
    if (!p.alibi_slopes.data) return;
    FLASH_FOR(row, C::kLaneRows) {
      const u64 address = p.alibi_slopes.address(work.sequence, rows.head[row], 0, 0);
      slopes_[row] = canonical_nan(global_load<float>(address));
    }
  }

  FLASH_INLINE void apply(Scores<C>& scores, const SlotMask<C>& mask, Step step) const {
    FLASH_FOR(row, C::kLaneRows) scores.scale_row(row, factor_);
    if (!FLASH_RARELY(has_options_)) return;
    if (is_capped<C>(p_)) apply_cap<C>(scores, p_.softcap);
    if (p_.alibi_slopes.data) {
      FLASH_FOR(row, C::kLaneRows) {
        add_slope<C>(scores, row, slopes_[row], step.first + column_of(0) - mask.on_diagonal[row]);
      }
    }
    // Only a call without a cache has these. Its slots are its keys.
    const auto line_of = [&](const Elements& tensor, int row) {
      const GroupRows<C> rows(work_, work_.block_rows);
      return tensor.address(work_.sequence, rows.head[row], rows.position[row], 0);
    };
    const ScoreLines<C, decltype(line_of)> lines = {line_of, mask.streamed.end};
    apply_bias_and_mask<C>(p_, scores, lines, step.first);
  }

 private:
  const Params& p_;
  const GroupWork& work_;
  bool has_options_ =
      p_.softcap != 0 || p_.alibi_slopes.data || p_.bias.elements.data || p_.mask.elements.data;
  float factor_;
  float slopes_[C::kLaneRows] = {};
};

template <class C>
FLASH_INLINE auto output_of(const DecodeParams& p, const GroupRows<C>& rows) {
  return typename GroupRows<C>::Output(rows, p.out);
}

template <class C>
FLASH_INLINE void store_results(const DecodeParams& p, const GroupRows<C>& rows,
                                const Accumulator<C, C::kSliceDim>& out,
                                const SoftmaxState* states) {
  output_of(p, rows).store(out);
  FLASH_FOR(row, C::kLaneRows) {
    rows.store(p.state, row, kRowMax, states[row].row_max);
    rows.store(p.state, row, kRowSum, states[row].row_sum);
    rows.store(p.lse, row, 0, states[row].lse(p.logit_scale));
  }
}

// The sink goes to the first split only. A split that has met an index out of range gets a NaN as
// its sink, which makes the whole row NaN. Call this after the main loop, since the loop may still
// find a bad page number.
FLASH_INLINE float sink_of_split(const Params& p, const GroupWork& work, const Slots& slots,
                                 u32 head) {
  if (!slots.is_valid) return __builtin_nanf("");
  if (!p.sinks.data || work.split > 0) return -kInfinity;
  return sink_as_score(global_load<float>(p.sinks.address(0, head, 0, 0)), p.logit_scale);
}

template <class C>
FLASH_INLINE void decode(const Either<C::kIsLatent, LatentParams, DecodeParams>& p) {
  const DecodeMemory<C> lds;
  const GroupWork work = find_group_work<C>(p);
  SoftmaxState states[C::kLaneRows];
  if (FLASH_RARELY(!work.unused_rows.is_empty())) {
    store_results(p, GroupRows<C>(work, work.unused_rows), {}, states);
  }
  if (work.block_rows.is_empty()) return;

  const Format format = p.cache.format;
  const auto scale_of = [&](const Elements& scales) {
    const float scale = fp8_descale(scales, work.sequence, work.kv_head);
    return is_fp8(format) ? scale * Fp8Widener<C>::descale(format) : 1;
  };
  const GroupRows<C> rows(work, work.block_rows);
  const auto q =
      lds.place_score_input(times_sign<C>(rows.load(p.q, work.slice_begin), p.scale_sign));
  Slots slots = slots_of(p, work.sequence);
  const SlotMask<C> mask(p, work, rows, slots.used);
  const GroupLogits<C> logits(p, work, rows, scale_of(p.k_descale));
  OnlineSoftmax<C> softmax(p.logit_scale_log2);
  LongSum<C> weighted_values;
  const auto out_rows = [&] { return output_of(p, GroupRows<C>(work, work.block_rows)); };

  const auto carry = [&]() FLASH_FLATTEN { softmax.carry(weighted_values, out_rows()); };
  const auto find_scores = [&](const auto& keys) FLASH_FLATTEN {
    Scores<C> scores;
    lds.team.multiply(scores, q, keys);
    return scores;
  };
  const auto find_weights = [&](Step step, Scores<C> scores, auto hide) FLASH_FLATTEN {
    logits.apply(scores, mask, step);
    hide(scores);
    mask.apply(scores, step.first);
    softmax.update(scores, weighted_values);
    return rounded_weights(scores);
  };
  const auto add_values = [&](const auto& weights, const auto& values)
                              FLASH_FLATTEN { multiply_add(weighted_values, weights, values); };
  if constexpr (C::kIsLatent) {
    const auto q_rest =
        times_sign<KeyRest<C>>(rows.template load<KeyRest<C>>(p.q, C::kHeadDim), p.scale_sign);
    const auto attend = [&](auto stream) FLASH_FLATTEN {
      for_each_latent_step(lds.stages, stream, q_rest, carry, find_scores, find_weights,
                           add_values);
    };
    constexpr bool kMayBeScaled = kSame<typename C::Element, bf16>;
    if (kMayBeScaled && p.is_scaled) {
      attend(LatentStream<C, kMayBeScaled>(p, work, mask.streamed));
    } else {
      attend(LatentStream<C, false>(p, work, mask.streamed));
    }
  } else {
    const auto attend = [&](auto stream) FLASH_FLATTEN {
      for_each_cached_step(lds.stages, stream, mask, carry, find_scores, find_weights, add_values);
    };
    if (is_fp8(format)) {
      attend(CacheStream<C, true>(p, slots, work, mask.streamed));
    } else {
      attend(CacheStream<C, false>(p, slots, work, mask.streamed));
    }
  }

  auto out = softmax.total(weighted_values, out_rows);
  // Recomputed after the loop, so that they need no registers during it.
  const GroupRows<C> done(work, work.block_rows);
  FLASH_FOR(row, C::kLaneRows) {
    const float sink = sink_of_split(p, work, slots, done.head[row]);
    states[row] = softmax.normalise(row, sink, scale_of(p.v_descale), out);
  }
  store_results(p, done, out, states);
}

}  // namespace flash
