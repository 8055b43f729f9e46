// The gradient of the bias, which is dS summed over the axes that the bias is broadcast along.
//
// A block owns a patch of the gradient and keeps it in registers. It recomputes dS for every
// sequence, head and row that adds to the patch. So the sum has a fixed order. A small bias has
// too few patches to fill the GPU, and then splits share those sequences and heads.
#pragma once

#include "backward/delta.h"
#include "scores/scale_sign.h"

namespace flash {

// A share of the indices along one axis that add to a patch: its `own`, or all if it is broadcast.
FLASH_INLINE Span summed_range(bool is_broadcast, int own, int count, u32 share, u32 shares) {
  return (is_broadcast ? Span{0, count} : Span{own, own + 1}).share(share, shares, 1);
}

// The first packed sequence from `index` on that may have more than `rows` rows.
//
// Sequences that end within `rows` of where this one starts are all too short, and a binary search
// passes over them. Otherwise each patch of one long sequence would look at each of many short
// ones, in quadratic time. The result is at least `index`, even if the starts are garbage.
FLASH_INLINE u32 skip_short(const Params& p, const Side& side, u32 index, int rows) {
  const int reach = detail::start_of(p, side, index) + rows;
  if (detail::start_of(p, side, index + 1) > reach) return index;
  for (u32 beyond = p.sequences + 1; beyond - index > 1;) {
    const u32 middle = (index + beyond) / 2;
    if (detail::start_of(p, side, middle) <= reach) {
      index = middle;
    } else {
      beyond = middle;
    }
  }
  return index;
}

// A patch is kBlockRows queries by p.patch_keys keys of one head's gradient. It is held as one
// accumulator for each step of keys.
template <class C>
class BiasPatch {
  static constexpr int kSteps = kMaxPatchKeys / C::kStepRows;
  static_assert(kMinPatchKeys % C::kTileRows == 0);
  static constexpr int kPitch = (C::kStepRows + 1) * sizeof(float);

 public:
  static constexpr int kLdsBytes = C::kBlockRows * kPitch;

  u32 split, sequence, head, tile;
  int first_key;

  FLASH_INLINE explicit BiasPatch(const Params& p) : p_(p) {
    u32 index = block_index(p.grid);
    const auto next = [&](u32 count) {
      const u32 digit = uniform(index % count);
      index = uniform(index / count);
      return digit;
    };
    first_key = next(ceil_div(p.bias_keys, p.patch_keys)) * p.patch_keys;
    tile = next(ceil_div(p.bias_queries, C::kBlockRows));
    head = next(p.bias_heads);
    sequence = next(p.bias_sequences);
    split = index;
  }

  FLASH_INLINE Span keys() const {
    return {first_key, sums_keys() ? p_.keys.rows : first_key + p_.patch_keys};
  }

  // The first sequence from `index` on that may reach the patch.
  FLASH_INLINE u32 next_sequence(u32 index) const {
    if (!is_packed(p_) || p_.bias_sequences > 1) return index;
    return skip_short(p_, p_.keys, skip_short(p_, p_.queries, index, tile * C::kBlockRows),
                      first_key);
  }

  // The tiles of a sequence's queries that lie in the patch, and that see any of its keys.
  FLASH_INLINE Span tiles(const Sequence& of) const {
    const Span seen = keys().within({0, of.keys.length});
    const int diagonal = of.diagonal(p_), first_query = tile * C::kBlockRows;
    const int end = p_.bias_queries == 1 ? of.queries.length : first_query + C::kBlockRows;
    const Span seeing =
        Span{seen.begin - diagonal - p_.right, seen.end - diagonal + p_.left}.within(
            {first_query, min(end, of.queries.length)});
    if (seen.is_empty() || seeing.is_empty()) return {0, 0};
    return {seeing.begin / C::kBlockRows, (seeing.end - 1) / C::kBlockRows + 1};
  }

  // `first` is a multiple of kStepRows.
  FLASH_INLINE void add(const Scores<C>& ds, int first) {
    // With `n == step`, clang 16 indexes the array by `step`, and so moves it to scratch memory.
    const u32 step_bit = sums_keys() ? 1 : 1 << (first - first_key) / C::kStepRows;
    FLASH_FOR(n, kSteps) {
      if (step_bit & 1 << n)
        sums_[n].assign([&](int row, int i) { return sums_[n](row, i) + ds(row, i); });
    }
  }

  // Writes the patch by way of LDS. There any thread can sum along a broadcast axis, and
  // neighbouring threads can write neighbouring elements.
  FLASH_INLINE void store(Lds lds) {
    const int end = min(first_key + p_.patch_keys, p_.bias_keys);
    for (int first = first_key; first < end; first += C::kStepRows) {
      barrier();
      write_step(sums_[0], lds);
      FLASH_FOR(n, kSteps - 1) sums_[n] = sums_[n + 1];
      barrier();
      store_step(lds, first);
    }
  }

 private:
  FLASH_INLINE bool sums_keys() const { return p_.bias_keys == 1; }

  static FLASH_INLINE void write_step(const Scores<C>& sums, Lds lds) {
    // All members of a team have the same sums.
    if (C::member() != 0) return;
    const Lds first =
        lds + (C::team() * C::kWaveRows + C::row_in_wave(0)) * kPitch + column_of(0) * 4;
    FLASH_FOR(row, C::kLaneRows) FLASH_FOR(i, sums.kValues) {
      lds_store(first + (C::row_step(row) * kPitch + column_step(i) * 4), sums(row, i));
    }
  }

  FLASH_INLINE void store_step(Lds lds, int first) const {
    const int first_query = tile * C::kBlockRows;
    const int summed_rows = p_.bias_queries == 1 ? C::kBlockRows : 1;
    const int summed_columns = sums_keys() ? C::kStepRows : 1;
    const int column = thread_index() % C::kStepRows;
    if (first + column >= p_.bias_keys) return;
    const int rows = min(C::kBlockRows, p_.bias_queries - first_query);
    for (int row = thread_index() / C::kStepRows; row < rows; row += C::kThreads / C::kStepRows) {
      float sum = 0;
#pragma unroll 1
      for (int i = 0; i < summed_rows * summed_columns; ++i) {
        const int down = sums_keys() ? i / C::kStepRows : i,
                  across = sums_keys() ? i % C::kStepRows : 0;
        sum += lds_load<float>(lds + (row + down) * kPitch + (column + across) * 4);
      }
      store_element(p_.dbias.elements.address(split * p_.bias_sequences + sequence, head,
                                              first_query + row, first + column),
                    sum);
    }
  }

  FLASH_INLINE void store_element(u64 address, float value) const {
    if (C::kIsFp32 || p_.dbias.is_f32) {
      global_store(address, value);
    } else if constexpr (!C::kIsFp32) {
      global_store(address, u16(Arch::round(typename C::Element{}, canonical_nan(value), 0)));
    }
  }

  const Params& p_;
  Scores<C> sums_[kSteps];
};

template <class C>
using DbiasMemory = BlockMemory<C, KeyStream<C, kByRows, kByRows>, BiasPatch<C>::kLdsBytes>;

// Adds the dS of one tile of queries.
template <class C>
FLASH_INLINE void add_to_patch(const Params& p, const DbiasMemory<C>& lds, const Work& work,
                               BiasPatch<C>& patch) {
  Mask<C> mask(p, work, C::kStepRows);
  mask.narrow_to(patch.keys());
  if (work.block_rows.is_empty() || mask.streamed.is_empty()) return;
  typename DbiasMemory<C>::Stream stream(p, work, mask.streamed);
  if (stream.remaining.is_empty()) return;
  // Other waves may still be reading the tiles of the last call.
  barrier();

  QueryRow<C> rows[C::kLaneRows];
  float corrections[C::kLaneRows];
  OwnedDout<C> scaled_dout = OwnedRows<OfValues<C>>(p.dout, work).load();
  FLASH_FOR(row, C::kLaneRows) {
    const OwnedValues<C> terms(p.row_terms, work, row);
    rows[row] = QueryRow<C>(p, work, row, terms.load(kDoutBound), terms.load(kDelta), scaled_dout);
    corrections[row] =
        terms.load(kDeltaCorrection) * power_of_two(rows[row].dout_log2_scale) * p.keep_probability;
  }
  const auto dout = lds.place_dp_input(scaled_dout);
  const auto q = lds.place_score_input(times_sign<C>(OwnedRows<C>(p.q, work).load(), p.scale_sign));

  Logits<C> logits(p, work);
  const Dropout<C> dropout(p, work);

  const auto no_carry = [] {};
  const auto add_step = [&](Step step, auto&) {
    Scores<C> scores, ds;
    lds.team.multiply(scores, q, stream.k.by_rows(step));
    logits.apply(scores, step);
    mask.apply(scores, step);

    const KeepMask<C> kept = dropout.draw(step);
    const auto minus_delta = [&](int row, int) { return -rows[row].delta; };
    take_turn<C, kByRows>(stream, stream.v, step);
    lds.team.multiply_from([&] { ds.assign(minus_delta); }, ds, dout, stream.v.by_rows(step),
                           NoWork{});
    kept.replace_dropped(ds, minus_delta);
    ds.assign([&](int row, int i) {
      const float weight = rows[row].exponent.weight(scores(row, i), p.logit_scale_log2);
      return weight * (ds(row, i) - corrections[row]) * rows[row].ds_descale(p);
    });
    patch.add(ds, step.first);
  };
  for_each_step(lds.stages, stream, mask, logits.prefetcher, no_carry, add_step);
}

template <class C>
FLASH_INLINE void backward_dbias(const Params& p) {
  const DbiasMemory<C> lds;
  BiasPatch<C> patch(p);
  const Span sequences = summed_range(p.bias_sequences == 1, patch.sequence, p.sequences,
                                      patch.split % p.splits.of_rows, p.splits.of_rows);
  const Span heads = summed_range(p.bias_heads == 1, patch.head, p.heads,
                                  patch.split / p.splits.of_rows, p.splits.of_heads);
  for (int index = sequences.begin; index < sequences.end; ++index) {
    index = patch.next_sequence(index);
    if (index >= sequences.end) break;
    const Sequence sequence = sequence_at(p, index);
    const Span tiles = patch.tiles(sequence);
    if (tiles.is_empty()) continue;
    for (int head = heads.begin; head < heads.end; ++head) {
      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
        add_to_patch<C>(p, lds, work_on<C>(p, sequence, head, tile), patch);
      }
    }
  }
  patch.store(lds.stages);
}

}  // namespace flash
