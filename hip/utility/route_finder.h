// Finds the runs of one route, from the block lists and the surveys. One wave does that.
#pragma once

#include "base/route_params.h"
#include "block/lists.h"
#include "block/route.h"

namespace flash {

class RouteFinder {
 public:
  FLASH_INLINE RouteFinder(const RouteParams& p, u32 route) : p_(p) {
    const u32 heads = p.heads / p.routes.heads_per_route;
    u32 tile = route % p.routes.tiles, index = route / p.routes.tiles / heads;
    head_ = route / p.routes.tiles % heads * p.routes.heads_per_route;
    if (is_packed(p)) {
      const VarlenTiles packed(p, p.owns_keys ? p.keys : p.queries, tile, p.block_rows);
      index = packed.sequence;
      tile -= packed.first;
    }
    const Sequence sequence = sequence_at(p, index);
    const int owned = (p.owns_keys ? sequence.keys : sequence.queries).length;
    const int first = min<u32>(tile, ceil_div(owned, p.block_rows)) * p.block_rows;
    sequence_ = index;
    owned_ = Span{first, first + p.block_rows}.within({0, owned});
    const int streamed = (p.owns_keys ? sequence.queries : sequence.keys).length;
    streamed_ = Reach(p, sequence, p.owns_keys).from(owned_, owned_.is_empty() ? 0 : streamed);
  }

  // Calls visit(rows, sights) for each run, in order. Each lane looks at one square of streamed
  // rows at a time, and then the wave steps from one change among those to the next.
  FLASH_INLINE void for_each_run(auto visit) const {
    if (streamed_.is_empty()) return;
    const int size = p_.square_rows, lane = Arch::lane();
    int run_begin = 0;
    u32 run_sights = 0;
    // The square after the last is hidden, and so ends the last run.
    for (int first = streamed_.begin & -size; first < streamed_.end + size;
         first += Arch::kWaveSize * size) {
      const int row = first + lane * size;
      const u32 sights = row < streamed_.end ? sights_of(row) : 0;
      for (int from = 0; const u64 changes = ballot(lane >= from && sights != run_sights);) {
        from = __builtin_ctzll(changes);
        if (run_sights) visit(Span{run_begin, first + from * size}, run_sights);
        run_begin = first + from * size;
        run_sights = bit_cast<u32>(shuffle_xor(bit_cast<float>(sights), lane ^ from));
      }
    }
  }

  FLASH_INLINE bool has_broken_list() const {
    bool is_broken = false;
    for (int query = owned_.begin; query < owned_.end; query += 1 << p_.lists.log2_size) {
      is_broken |= BlockList(p_.lists, sequence_, head_, query).is_broken(p_.keys.rows);
    }
    return is_broken;
  }

 private:
  // Of each of the block's squares, as a Run holds them.
  FLASH_INLINE u32 sights_of(int streamed) const {
    u32 sights = 0;
    for (int owned = owned_.begin; owned < owned_.end; owned += p_.square_rows) {
      const Sight sight = p_.owns_keys ? sight_of(streamed, owned) : sight_of(owned, streamed);
      const u32 squares = p_.square_rows > kSquare ? 0b0101 : 0b01;
      sights |= sight * squares << 2 * ((owned - owned_.begin) / kSquare);
    }
    return sights;
  }

  FLASH_INLINE Sight sight_of(int query, int key) const {
    if (hides(p_.mask_survey, query, key) || hides(p_.bias_survey, query, key)) return kHidden;
    if (!p_.lists.exist()) return kWhole;
    const int mask = BlockList(p_.lists, sequence_, head_, query).find(key);
    return mask == BlockList::kUnlisted ? kHidden : mask == BlockList::kWholeBlock ? kWhole : kPart;
  }

  FLASH_INLINE bool hides(const Elements& survey, u32 query, u32 key) const {
    if (!survey.data) return false;
    const u8 shown =
        global_load<u8>(survey.address(sequence_, head_, query / kSquare, key / kSquare / 8));
    return !(shown >> key / kSquare % 8 & 1);
  }

  const RouteParams& p_;
  u32 sequence_, head_;
  Span owned_, streamed_;
};

}  // namespace flash
