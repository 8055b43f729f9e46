// A block's route: the streamed rows that it has to visit, where block lists, a mask or a bias of
// -inf hide the rest. utility/routes.hip writes the routes just before their kernel runs.
//
// A route only saves time. Wherever it does not vouch for a tile, the kernel looks at the lists
// themselves, and it applies a mask or a bias in any case.
#pragma once

#include "block/step.h"
#include "block/work.h"

namespace flash {

// Consecutive squares of streamed rows, of which each wave of the block has the same Sight.
struct Run {
  // No sequence has more rows. Every route ends with last(), which starts here.
  static constexpr int kBeyond = 1 << 29;

  int begin;
  // The low byte has a Sight for each 64 of the block's own rows. Above it is the end, in squares.
  u32 end_and_sights;

  static constexpr u32 for_all_waves(Sight sight) { return sight * 0b01010101; }
  static constexpr Run over(Span rows, u32 sights) {
    return {rows.begin, u32(rows.end / kSquare) << 8 | sights};
  }
  static constexpr Run last() { return over({kBeyond, kBeyond + 2 * kSquare}, 0); }
  static constexpr Run everything() {
    return over({0, kBeyond + 2 * kSquare}, for_all_waves(kWhole));
  }

  static FLASH_INLINE u64 address(const Routes& routes, u32 index) {
    return routes.runs + u64(index) * sizeof(Run);
  }

  static FLASH_INLINE Run load(u64 address) { return bit_cast<Run>(uniform_load<u64>(address)); }

  FLASH_INLINE int end() const { return (end_and_sights >> 8) * kSquare; }
};

// The number of the block's route among those of its batch and head.
template <class C>
FLASH_INLINE u32 route_tile(const Params& p, const Work& work) {
  const u32 first =
      is_packed(p) ? VarlenTiles::first_tile(work.owned.first, work.sequence.index, C::kBlockRows)
                   : 0;
  return first + u32(work.block_rows.begin) / C::kBlockRows;
}

// Whether the block's lists have an entry that is out of range or out of order.
template <class C>
FLASH_INLINE bool has_broken_lists(const Params& p, const Work& work) {
  if (!C::kFollowsRoute || !p.lists.exist()) return false;
  const u32 route = p.routes.index(work.owned.batch, work.head, route_tile<C>(p, work));
  return uniform_load<u32>(p.routes.address(route, kRouteRows)) == kBrokenRoute;
}

// Moves a stream's position along a route. `row` is always the first row of the stream's next tile.
template <class C>
class Route {
  static_assert(kSquare % C::kTileRows == 0 && C::kBlockRows <= 4 * kSquare);
  // Waves that cannot skip a step on their own must have the same Sight.
  static_assert(!C::kIsInLockstep || C::kBlockRows <= kSquare);

 public:
  FLASH_INLINE Route(const Params& p, const Work& work)
      : routes_(p.routes),
        first_head_(read_here(routes_).index(work.owned.batch, 0, route_tile<C>(p, work))) {}

  // Takes the route of a query head, and moves `row` to the first tile on it.
  FLASH_INLINE void start(u32 head, int& row) {
    if (!exists()) return;
    next_ = first_run_after(head, row);
    if constexpr (C::kIsSparse) ahead_ = Run::load(next_);
    jump(row);
  }

  // Moves on by one tile. Only a sparse kernel's loop of whole tiles may pass from run to run. It
  // has no branch for that, and reads each run a trip ahead.
  FLASH_INLINE void advance(int& row, bool is_whole) {
    saw_last_tile_ = is_whole || sight() != kHidden;
    rows_seen_ += saw_last_tile_ ? C::kTileRows : 0;
    row += C::kTileRows;
    if constexpr (C::kIsSparse) {
      const bool is_over = row >= run_.end();
      row = is_over ? ahead_.begin : row;
      run_.end_and_sights = is_over ? ahead_.end_and_sights : run_.end_and_sights;
      next_ += is_over ? u32(sizeof(Run)) : 0;
      ahead_ = Run::load(next_);
    } else if (!is_whole && FLASH_RARELY(row >= run_.end())) {
      jump(row);
    }
  }

  // What this wave sees of the next tile.
  FLASH_INLINE Sight sight() const {
    return Sight(run_.end_and_sights >> (C::kIsSparse ? sight_shift_ : sight_shift()) & 3);
  }

  // Whether the route has no tile after the one at `row`, before the stream's `end`.
  FLASH_INLINE bool ends_after(int row, int end) const {
    static_assert(C::kIsSparse);
    return (row + C::kTileRows >= run_.end()) & (ahead_.begin >= end);
  }

  // The tiles that start before this row are whole, and followed by no jump.
  FLASH_INLINE int whole_tile_limit() const {
    return sight() == kWhole ? run_.end() - C::kTileRows : 0;
  }

  // The rows of all the tiles so far that the route has shown this wave.
  FLASH_INLINE u32 rows_seen() const { return rows_seen_; }
  FLASH_INLINE bool saw_last_tile() const { return saw_last_tile_; }

  // Calls visit(rows) for each part of `all` that lies on the route of `head`.
  FLASH_INLINE void for_each_run(u32 head, Span all, auto visit) const {
    u64 next = exists() ? first_run_after(head, all.begin) : 0;
    for (int row = all.begin; row < all.end; next += sizeof(Run)) {
      const Run run = exists() ? Run::load(next) : Run::everything();
      visit(all.within({run.begin, run.end()}));
      row = run.end();
    }
  }

 private:
  FLASH_INLINE bool exists() const { return C::kIsSparse || read_here(routes_).headers; }

  static FLASH_INLINE u32 sight_shift() {
    return C::kBlockRows <= kSquare ? 0 : u32(C::team()) * C::kWaveRows / kSquare * 2;
  }

  // A binary search, since a split starts in the middle of the route.
  FLASH_INLINE u64 first_run_after(u32 head, int row) const {
    const Routes& routes = read_here(routes_);
    const u32 route = first_head_ + uniform(routes.index(0, head, 0));
    u32 first = uniform_load<u32>(routes.address(route, kFirstRun));
    for (u32 last = first + uniform_load<u32>(routes.address(route, kRuns)) - 1; first < last;) {
      const u32 middle = first + (last - first) / 2;
      if (Run::load(Run::address(routes, middle)).end() > row) {
        last = middle;
      } else {
        first = middle + 1;
      }
    }
    return Run::address(routes, first);
  }

  FLASH_INLINE void jump(int& row) {
    run_ = C::kIsSparse ? ahead_ : Run::load(next_);
    row = max(row, run_.begin);
    next_ += sizeof(Run);
    if constexpr (C::kIsSparse) ahead_ = Run::load(next_);
  }

  const Routes& routes_;
  u32 first_head_;                   // The index of head 0's route.
  u32 sight_shift_ = sight_shift();  // A general kernel recomputes it, to save the register.
  Run run_ = Run::everything(), ahead_ = {};
  u64 next_ = 0;  // The address of the run after `run_`.
  u32 rows_seen_ = 0;
  bool saw_last_tile_ = false;
};

// For a kernel that streams every row which the band leaves.
template <class C>
struct NoRoute {
  FLASH_INLINE NoRoute(const Params&, const Work&) {}
  FLASH_INLINE void start(u32, int&) {}
  FLASH_INLINE void advance(int& row, bool) { row += C::kTileRows; }
  FLASH_INLINE void for_each_run(u32, Span all, auto visit) const { visit(all); }
};

template <class C>
using RouteOf = Either<C::kFollowsRoute, Route<C>, NoRoute<C>>;

}  // namespace flash
