// The tensors that stream past a block's owned rows, a tile at a time.
//
// A stream has `remaining`, the rows from its next tile on, `head` and `route`.
// advance(is_whole) moves on by one tile, fetch(stage, part) starts loading that, and commit(stage)
// finishes.
#pragma once

#include "block/route.h"
#include "block/turns.h"

namespace flash {

// In a pipelined loop, a stage holds the keys of one tile and the values of the tile before.
template <class C>
constexpr int kValueLag = C::kIsPipelined ? C::kTileRows : 0;

// The keys and values that a block of queries sees.
template <class C, Reading kKeyReading, Reading kValueReading>
class KeyStream {
  using Tensors = TensorPair<C, kKeyReading, kValueReading>;

 public:
  static constexpr int kStageBytes = Tensors::kBytes;

  typename Tensors::First k;
  typename Tensors::Second v;
  u32 head;
  Span remaining;
  RouteOf<C> route;
  int first_key = remaining.begin;

  FLASH_INLINE KeyStream(const Params& p, const Work& work, Span keys)
      : k(p.k, work, work.kv_head),
        v(p.v, work, work.kv_head),
        head(work.head),
        remaining(keys),
        route(p, work) {
    route.start(head, remaining.begin);
    last_on_route_ = remaining.begin;
  }

  FLASH_INLINE void advance(bool is_whole) {
    last_on_route_ = remaining.begin;
    route.advance(remaining.begin, is_whole);
  }

  // The first row of the tile whose values go with the next tile's keys.
  FLASH_INLINE int values_begin() const {
    return C::kIsPipelined && C::kFollowsRoute ? last_on_route_ : remaining.begin - kValueLag<C>;
  }

  FLASH_INLINE void fetch(Lds stage, auto part) {
    k.fetch(stage, remaining, part, 0);
    const Span lagging = {max(values_begin(), 0), remaining.end};
    // Values that no row sees may hold anything, and zero times that need not be zero.
    const bool is_before_first = C::kIsInLockstep && remaining.begin == first_key;
    v.fetch(stage, !C::kIsPipelined ? remaining : is_before_first ? Span{0, 0} : lagging, part, 1);
  }

  FLASH_INLINE void commit(Lds stage) {
    k.commit(stage);
    v.commit(stage);
  }

  // For take_turn.
  FLASH_INLINE auto& first() { return k; }
  FLASH_INLINE void scale_second() {}

 private:
  int last_on_route_;
};

}  // namespace flash
