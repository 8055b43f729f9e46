// What streams past the keys in the dK/dV kernel: Q, dO and a few numbers per query, for each query
// head of the group in turn, or of its split's share of the group.
#pragma once

#include "backward/fp16_scaling.h"
#include "backward/row_numbers.h"

namespace flash {

template <class C>
class QueryStream {
  using Tensors = TensorPair<C, kBothWays, kBothWays>;
  using Numbers = Either<C::kWorksOnBand, PreparedNumbers<C>, SavedNumbers<C>>;

 public:
  static constexpr int kStageBytes = Tensors::kBytes + Numbers::kBytes;

  u32 head;
  typename Tensors::First q;
  typename Tensors::Second dout;
  Span remaining;
  RouteOf<C> route;

  FLASH_INLINE QueryStream(const Params& p, const Work& work, Span queries)
      : head(first_head(p, work)),
        q(p.q, work, head),
        dout(p.dout, work, head),
        remaining(queries),
        route(p, work),
        p_(p),
        extent_(work.streamed),
        first_query_(held_alone<C>(queries.begin)),
        last_head_(head + heads_per_split(p) - 1),
        numbers_(p, work.streamed, head) {
    route.start(head, remaining.begin);
    if constexpr (C::kFollowsRoute) leave_finished_heads();
  }

  // Chooses the power of two that dO is scaled by. dV sums over the whole stream, so there is one
  // for all of it. Call this before the first fetch. It overwrites the start of `scratch`.
  FLASH_INLINE int choose_dout_log2_scale(Lds scratch) {
    if constexpr (kScalesDout<C>) {
      const int own = dout_log2_scale_for(thread_dout_bound());
      int log2_scale = dout_log2_scale_for(0);
      while (vote_any(own < log2_scale)) --log2_scale;  // The minimum over the wave.
      const Lds own_slot = scratch + wave_index() * 4;
      if (Arch::lane() == 0) lds_store(own_slot, log2_scale);
      barrier();
      FLASH_FOR(wave, C::kWaves) log2_scale = min(log2_scale, lds_load<int>(scratch + wave * 4));
      barrier();
      dout_log2_scale_ = uniform(log2_scale);
    }
    return dout_log2_scale_;
  }

  FLASH_INLINE bool is_at_start_of_head() const { return remaining.begin == first_query_; }

  // A head's last tile never counts as whole.
  FLASH_INLINE void advance(bool is_whole) {
    route.advance(remaining.begin, is_whole);
    if (!is_whole) leave_finished_heads();
  }

  FLASH_INLINE void fetch(Lds stage, auto part) {
    q.fetch(stage, remaining, part, 0);
    dout.fetch(stage, remaining, part, 1);
    if (part.is_at(2, 8)) numbers_.fetch(head, remaining);
  }

  FLASH_INLINE void commit(Lds stage) {
    if constexpr (!C::kPolicy.takes_turns) scale_second();
    q.commit(stage);
    dout.commit(stage);
    numbers_.commit(p_, stage + Tensors::kBytes, power_of_two(dout_log2_scale_));
  }

  // For take_turn.
  FLASH_INLINE auto& first() { return q; }
  FLASH_INLINE void scale_second() {
    if constexpr (kScalesDout<C>) dout.change_words(C::Family::pair_scaler(dout_log2_scale_));
  }

  static FLASH_INLINE StepNumbers<C> numbers(Step step) {
    return {step.stage + Tensors::kBytes, step};
  }

 private:
  // On a route, a head may have no queries at all for these keys.
  FLASH_INLINE void leave_finished_heads() {
    while (FLASH_RARELY(remaining.is_empty() && head < last_head_)) {
      remaining.begin = first_query_;
      ++head;
      q.next_head();
      dout.next_head();
      numbers_.next_head(p_);
      route.start(head, remaining.begin);
      if constexpr (!C::kFollowsRoute) break;
    }
  }

  static FLASH_INLINE u32 heads_per_split(const Params& p) {
    return uniform(p.heads / (p.kv_heads * p.splits.of_heads));
  }

  static FLASH_INLINE u32 first_head(const Params& p, const Work& work) {
    const u32 share = uniform(work.split / p.splits.of_rows);
    return (work.kv_head * p.splits.of_heads + share) * heads_per_split(p);
  }

  // The largest magnitude in dO, over this thread's share of the whole stream.
  FLASH_INLINE float thread_dout_bound() const {
    float bound = 0;
    for (u32 member = head; member <= last_head_; ++member) {
      route.for_each_run(member, {first_query_, remaining.end}, [&](Span rows) {
#pragma unroll 4
        for (int row = rows.begin + thread_index(); row < rows.end; row += C::kThreads) {
          bound =
              fmax(bound,
                   global_load<float>(address_in(p_.row_terms, extent_, member, row, kDoutBound)));
        }
      });
    }
    return bound;
  }

  const Params& p_;
  Extent extent_;
  int first_query_;
  u32 last_head_;
  int dout_log2_scale_ = 0;
  Numbers numbers_;
};

}  // namespace flash
