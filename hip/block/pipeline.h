// The main loop: tiles stream through LDS, the next one loading while this one is multiplied.
#pragma once

#include "block/carry_schedule.h"
#include "block/mask.h"
#include "block/stream.h"
#include "block/team.h"

namespace flash {

// The distance between a stream's stages.
template <class C, class Stream>
constexpr int stage_pitch() {
  if constexpr (requires { C::Family::kLdsAlignment; }) {
    return ceil_div(Stream::kStageBytes, C::Family::kLdsAlignment) * C::Family::kLdsAlignment;
  }
  return Stream::kStageBytes;
}

// A kernel's LDS: the stream's stages, the owned inputs that are placed in LDS, and its teams'
// sums. It has at least kReused bytes, for a kernel that reuses it after the main loop.
template <class C, class Streams, int kReused = 0>
struct BlockMemory {
  using Stream = Streams;
  static constexpr int kScoreInput = C::kBuffers * stage_pitch<C, Stream>();
  static constexpr int kDpInput = kScoreInput + lds_bytes_for<C>(C::kPolicy.score_input);
  static constexpr int kTeams = kDpInput + lds_bytes_for<OfValues<C>>(C::kPolicy.dp_input);
  static constexpr int kBytes = max(kTeams + Team<C>::kBytes, kReused);

  Lds stages = lds_allocate<kBytes>();
  Team<C> team{stages + kTeams};

  FLASH_INLINE auto place_score_input(const Input<C>& input) const {
    return place<C, C::kPolicy.score_input>(input, stages + kScoreInput);
  }

  FLASH_INLINE auto place_dp_input(const Input<OfValues<C>>& input) const {
    return place<OfValues<C>, C::kPolicy.dp_input>(input, stages + kDpInput);
  }
};

// Finishes loading a stage. The block can multiply it after the next barrier.
template <class C>
FLASH_INLINE void commit_stage(auto& stream, Lds stage) {
  stream.commit(stage);
  if constexpr (kHasAsyncProducts) C::Family::publish_lds();
}

// The tile after the one that is being multiplied. The main loop loads it. But where the policy
// interleaves, that happens beside the products of a whole tile, so the kernel says when.
template <class C, class Stream>
class NextTile {
 public:
  // At the mask's edge a wave may skip its products, but it must still load its share.
  FLASH_INLINE NextTile(Stream& stream, Lds stage, bool is_whole)
      : stream_(stream), stage_(stage), is_interleaved_(C::kPolicy.interleaves && is_whole) {
    if (C::kPolicy.fetches_early && !C::kPolicy.takes_turns && !is_interleaved_)
      stream_.fetch(stage_, AllValues<C>{});
    if constexpr (kEarly > 0) {
      if (is_interleaved_) stream_.fetch(stage_, Part<C, 0, kEarly>{});
    }
    scheduling_fence();
  }

  // A kernel whose policy interleaves must call this beside its first product.
  FLASH_INLINE void fetch(Step step, auto part) {
    if constexpr (C::kPolicy.interleaves) {
      if (is_interleaved_ && step.row_in_tile == 0 && !part.starts_before(kEarly))
        stream_.fetch(stage_, part);
    }
  }

  // A kernel that stores beside its last product calls this there first. CDNA counts loads and
  // stores together, so waiting for the tile after the stores would wait for them too.
  FLASH_INLINE void commit_early(Step step, auto part) {
    const bool is_last_step = step.row_in_tile == C::kTileRows - C::kStepRows;
    if (is_interleaved_ && C::kBuffers == 2 && is_last_step && part.kIsFirst) {
      commit_stage<C>(stream_, stage_);
      is_committed_ = true;
    }
  }

  FLASH_INLINE void finish() {
    // With turns, the last of them has started these loads.
    if constexpr (!C::kPolicy.fetches_early && !C::kPolicy.takes_turns)
      stream_.fetch(stage_, AllValues<C>{});
    if constexpr (C::kBuffers == 1) barrier();
    if (!is_committed_) commit_stage<C>(stream_, stage_);
  }

 private:
  static constexpr int kEarly = C::kPolicy.early_quarters * kLaneScores<C> / 4;

  Stream& stream_;
  Lds stage_;
  bool is_interleaved_;
  bool is_committed_ = false;
};

// A general kernel's loops for whole tiles, which its prefetcher enters: see scores/prefetch.h.
enum GeneralLoop { kBiasLoop, kMaskLoop, kGeneralLoops };
struct NoPrefetcher {};

// Whether a sparse kernel's loop of whole tiles may take the next one. It leaves a tile that a
// carry follows to the other loop, and the last of a head too.
template <class C>
FLASH_INLINE bool is_whole_on_route(const auto& stream, const Mask<C>& mask) {
  const auto [row, end] = stream.remaining;
  bool is_whole = mask.sees_whole_tile(row, __INT_MAX__) & (stream.route.sight() == kWhole);
  if constexpr (kTermsPerCarry<C> > 0)
    is_whole &= (stream.route.rows_seen() + C::kTileRows) % kTermsPerCarry<C> != 0;
  if constexpr (C::kOwnsKeys) is_whole &= !stream.route.ends_after(row, end);
  return is_whole;
}

// Between two trips of a pipelined loop on a route: whether the wave has found the scores of the
// last tile, so that their weights wait for its values.
template <template <class> class Masks, class C>
FLASH_INLINE bool has_weights(const auto& stream, const Masks<C>& mask) {
  if constexpr (C::kIsPipelined && C::kFollowsRoute) {
    return stream.route.saw_last_tile() && mask.sees_any(stream.values_begin());
  }
  return false;
}

// Calls compute(step, next_tile) with the first step of each tile of the stream, and carry()
// between two tiles when that is due.
//
// The loop also fetches one tile past the last. That needs no branch, since loads past the end read
// nothing.
template <template <class> class Masks, class C, class Stream>
FLASH_INLINE void for_each_tile(Lds stages, Stream& stream, const Masks<C>& mask, auto&& prefetcher,
                                auto carry, auto compute) {
  if (stream.remaining.is_empty()) return;
  stream.fetch(stages, AllValues<C>{});
  commit_stage<C>(stream, stages);
  int offset = 0;
  const auto trip = [&](bool is_whole, int loop = 0) FLASH_FLATTEN {
    barrier();
    Step step = {stages + offset, 0, stream.remaining.begin, stream.head, is_whole, loop};
    if constexpr (C::kFollowsRoute) {
      if (!is_whole) step.sight = stream.route.sight();
      step.rows_before = stream.route.rows_seen();
      step.follows_weights = has_weights(stream, mask);
    }
    if constexpr (C::kBuffers == 2) offset = stage_pitch<C, Stream>() - offset;
    stream.advance(is_whole);
    NextTile<C, Stream> next_tile(stream, stages + offset, is_whole);
    compute(step, next_tile);
    next_tile.finish();
  };
  const auto is_done = [&] {
    if constexpr (C::kIsPipelined) return stream.values_begin() >= stream.remaining.end;
    return stream.remaining.is_empty();
  };
  do {
    // The waves of a block may be in different loops. A trip has the same barriers in all.
    if constexpr (C::kPolicy.has_whole_tile_loop && C::kIsSparse) {
      if (is_whole_on_route(stream, mask) && (!C::kIsPipelined || has_weights(stream, mask))) {
        // With the test in front, clang would merge this loop with the outer one.
        do {
          trip(true);
        } while (is_whole_on_route(stream, mask));
      }
      if (is_done()) break;
    } else if constexpr (C::kPolicy.has_whole_tile_loop) {
      int limit = next_carry_limit<C>(stream);
      if constexpr (C::kFollowsRoute) limit = min(limit, stream.route.whole_tile_limit());
      const auto is_whole = [&] { return mask.sees_whole_tile(stream.remaining.begin, limit); };
      if constexpr (C::kIsGeneral) {
        for_each_constant<kGeneralLoops>([&](auto loop) FLASH_FLATTEN {
          if (!is_whole() || !prefetcher.enter(loop, stream.remaining.begin, stream.head)) return;
          while (is_whole()) trip(true, loop);
        });
      } else {
        while (is_whole()) trip(true);
      }
      if (is_done()) break;
    }
    trip(false);
    carry_if_due<C>(stream, carry);
  } while (!is_done());
}

// The same for each step of the stream, skipping those that the mask hides from this wave.
template <template <class> class Masks, class C, class Stream>
FLASH_INLINE void for_each_step(Lds stages, Stream& stream, const Masks<C>& mask, auto&& prefetcher,
                                auto carry, auto compute) {
  const auto each_step = [&](Step tile, auto& next_tile) FLASH_FLATTEN {
    FLASH_FOR(n, C::kTileRows / C::kStepRows) {
      Step step = tile;
      step.row_in_tile = n * C::kStepRows;
      step.first += step.row_in_tile;
      step.rows_before += step.row_in_tile;
      if (C::kIsInLockstep || step.is_whole || (step.sight != kHidden && mask.sees_any(step.first)))
        compute(step, next_tile);
    }
  };
  for_each_tile(stages, stream, mask, prefetcher, carry, each_step);
}

// Runs the five stages of the forward pass on each step, in the order of the arguments. The two
// products are given their streamed factor, and a function that does one Part of other work.
//
// A pipelined loop overlaps two tiles, so that each product has vector work beside it:
//
//   matrix unit:   find_scores(t)        add_values(t - 1)
//   vector unit:   find_weights(t - 1)   find_exponents(t)   rescale(t)
template <class C, class Stream>
FLASH_INLINE void for_each_step(Lds stages, Stream& stream, const Mask<C>& mask, auto&& prefetcher,
                                auto carry, auto find_scores, auto find_exponents, auto rescale,
                                auto find_weights, auto add_values) {
  const auto first_half = [&](Step step, auto beside) FLASH_FLATTEN {
    find_scores(step, stream.k.by_rows(step), beside);
    find_exponents(AllValues<C>{});
    rescale();
  };
  const auto second_half = [&](Step step) FLASH_FLATTEN {
    find_weights(step, AllValues<C>{});
    take_turn<C, kByColumns>(stream, stream.v, step);
    add_values(stream.v.by_columns(step), NoWork{});
  };
  if constexpr (!C::kIsPipelined) {
    const auto both_halves = [&](Step step, auto& next_tile) FLASH_FLATTEN {
      first_half(step, [&](auto part) FLASH_FLATTEN { next_tile.fetch(step, part); });
      second_half(step);
    };
    for_each_step(stages, stream, mask, prefetcher, carry, both_halves);
  } else {
    static_assert(C::kStepRows == C::kTileRows && C::kPolicy.has_whole_tile_loop);
    const auto overlap = [&](Step step, auto& next_tile) FLASH_FLATTEN {
      Step last = step;
      last.first -= kValueLag<C>;
      // In lockstep, the first trip has weights of zero for the tile before it.
      if (step.is_whole || C::kIsInLockstep) {
        auto values = stream.v.by_columns(last);
        find_scores(step, stream.k.by_rows(step), [&](auto part) FLASH_FLATTEN {
          find_weights(last, part);
          if constexpr (C::kPolicy.takes_turns) {
            stream.v.template load<kByColumns>(part);
          } else {
            next_tile.fetch(step, part);
            values.read_ahead(part);
          }
        });
        take_turn<C, kByColumns>(stream, stream.v, step);
        add_values(values, [&](auto part) FLASH_FLATTEN {
          find_exponents(part);
          if constexpr (C::kPolicy.takes_turns) stream.fetch(step.stage, part);
        });
        rescale();
      } else {
        if (C::kFollowsRoute ? step.follows_weights
                             : last.first >= mask.streamed.begin && mask.sees_any(last.first))
          second_half(last);
        if (step.sight != kHidden && mask.sees_any(step.first)) first_half(step, NoWork{});
      }
    };
    for_each_tile(stages, stream, mask, prefetcher, carry, overlap);
  }
}

}  // namespace flash
