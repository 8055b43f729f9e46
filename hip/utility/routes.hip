// Writes the routes of one attention kernel's blocks: see block/route.h. The kernels are in the
// order of their launches.
//
// A mask or a bias is surveyed first, and its routes have equal room. With block lists, memory must
// follow the listed blocks, so those routes are counted first, and then placed end to end.

#include "block/survey.h"
#include "utility/route_finder.h"

namespace flash {

constexpr int kWave = Arch::kWaveSize;
// One run, and Run::last().
constexpr u32 kLeastRuns = 2;

// A wave surveys a square of queries by kSurveyKeys keys.
FLASH_KERNEL(flash_routes_survey, SurveyParams, kWave, 1, kSquare, 1, 0) {
  const u32 index = block_index(p.grid);
  if (index >= p.grid.blocks) return;
  const u32 columns = ceil_div(p.keys, kSurveyKeys), squares = ceil_div(p.queries, kSquare);
  const int column = index % columns, square = index / columns % squares;
  const int head = index / columns / squares % p.heads;
  const ScoreRows rows = {index / columns / squares / p.heads,
                          {head, head + 1},
                          {square * kSquare, min((square + 1) * kSquare, p.queries)}};
  // A key that is broadcast stands for all.
  const Span keys = {column * kSurveyKeys, p.keys == 1 ? kSurveyKeys : p.keys};
  const u8 shown = p.element_bytes == 1   ? shown_squares(p.tensor, u8(p.hiding_bits), rows, keys)
                   : p.element_bytes == 2 ? shown_squares(p.tensor, u16(p.hiding_bits), rows, keys)
                                          : shown_squares(p.tensor, p.hiding_bits, rows, keys);
  if (thread_index() == 0)
    global_store(p.survey.address(rows.sequence, head, square, column), shown);
}

FLASH_INLINE u32 load_header(const RouteParams& p, u32 route, RouteHeader word) {
  return global_load<u32>(p.routes.address(route, word));
}

FLASH_INLINE void store_header(const RouteParams& p, u32 route, RouteHeader word, u32 value) {
  if (thread_index() == 0) global_store(p.routes.address(route, word), value);
}

FLASH_KERNEL(flash_routes_count, RouteParams, kWave, 1, 1, 1, 0) {
  const u32 route = block_index(p.grid);
  if (route >= p.grid.blocks) return;
  const RouteFinder finder(p, route);
  u32 runs = 1, rows = 0;
  finder.for_each_run([&](Span run, u32) {
    ++runs;
    rows += run.end - run.begin;
  });
  const bool is_broken = !p.owns_keys && finder.has_broken_list();
  store_header(p, route, kRuns, max(runs, kLeastRuns));
  store_header(p, route, kRouteRows, is_broken ? kBrokenRoute : rows);
}

constexpr int kPlacingThreads = 256, kPlacingBytes = kPlacingThreads * sizeof(u64);

// A prefix sum in one block, where each thread has some consecutive routes. Once the spare runs are
// used up, the routes that follow get only the least room.
FLASH_KERNEL(flash_routes_place, RouteParams, kPlacingThreads, 1, 1, 1, kPlacingBytes) {
  const Lds sums = lds_allocate<kPlacingBytes>();
  const u32 share = (p.route_count + kPlacingThreads - 1) / kPlacingThreads;
  const u32 first = min(thread_index() * share, p.route_count);
  const u32 end = min(first + share, p.route_count);
  u64 own = 0, before = 0;
  for (u32 route = first; route < end; ++route) own += load_header(p, route, kRuns) - kLeastRuns;
  lds_store(sums + thread_index() * sizeof(u64), own);
  barrier();
  for (int thread = 0; thread < thread_index(); ++thread) {
    before += lds_load<u64>(sums + thread * sizeof(u64));
  }
  u32 taken = min<u64>(before, p.spare_runs);
  for (u32 route = first; route < end; ++route) {
    const u32 spare = min(load_header(p, route, kRuns) - kLeastRuns, p.spare_runs - taken);
    global_store(p.routes.address(route, kFirstRun), route * kLeastRuns + taken);
    global_store(p.routes.address(route, kRuns), kLeastRuns + spare);
    taken += spare;
  }
}

// Tiles are ranked in groups of so many, which keeps the time linear. A GPU holds far fewer blocks,
// so a long route still starts long before the launch ends.
constexpr u32 kRankedTiles = 2048;

// Gives the tile of `route` its place in the order of the launch: the longest routes first.
FLASH_INLINE void rank_tile(const RouteParams& p, u32 route) {
  const u32 tiles = p.routes.tiles, tile = route % tiles;
  if (route / tiles % p.routes_per_block != 0) return;
  const auto rows_of = [&](u32 other) {
    u64 rows = 0;
    for (u32 head = 0; head < p.routes_per_block; ++head) {
      rows += load_header(p, route - tile + head * tiles + other, kRouteRows);
    }
    return rows;
  };
  const u64 own = rows_of(tile);
  const u32 begin = tile / kRankedTiles * kRankedTiles, end = min(begin + kRankedTiles, tiles);
  u32 rank = begin;
  for (u32 first = begin; first < end; first += kWave) {
    const u32 other = first + thread_index();
    const u64 theirs = rows_of(min(other, end - 1));
    rank += __builtin_popcountll(
        ballot(other < end && (theirs > own || (theirs == own && other < tile))));
  }
  store_header(p, route - tile + rank, kTileOfRank, tile);
}

FLASH_KERNEL(flash_routes_write, RouteParams, kWave, 1, 1, 1, 0) {
  const u32 route = block_index(p.grid);
  if (route >= p.grid.blocks) return;
  const bool is_placed = p.lists.exist();
  const u32 room = uniform(is_placed ? load_header(p, route, kRuns) : kLeastRuns + p.spare_runs);
  const u32 first = uniform(is_placed ? load_header(p, route, kFirstRun) : route * room);
  const auto store = [&](u32 index, Run run) {
    if (thread_index() == 0)
      global_store(Run::address(p.routes, first + index), bit_cast<u64>(run));
  };

  u32 runs = 0;
  Span last = {};
  RouteFinder(p, route).for_each_run([&](Span rows, u32 sights) {
    if (runs + 1 < room) return store(runs++, Run::over(last = rows, sights));
    // Without more room, the last run grows over this one, and vouches for nothing.
    const Sight sight = is_placed ? kPart : kWhole;
    store(runs - 1, Run::over({last.begin, rows.end}, Run::for_all_waves(sight)));
  });
  store(runs++, Run::last());
  store_header(p, route, kFirstRun, first);
  store_header(p, route, kRuns, runs);
  if (is_placed) rank_tile(p, route);
}

}  // namespace flash
