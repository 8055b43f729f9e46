// dS in the workspace, on its way from the dK/dV kernel to the dQ kernel of the five-product pass.
//
// All of dS would take memory in the square of the length, so the pass runs band by band. A band is
// some key heads, and some tiles of the queries of all their heads. Within it, each 32 queries have
// a strip of patches: one for every 32 keys, from the first that the mask lets them see.
//
// A strip lies on a shelf, and all shelves are equally long. Under a causal mask the strips grow
// from the first to the last, which would leave half the room empty. So they can be folded: the
// first and the last share a shelf, from its two ends, then the second and the last but one, and so
// on.
//
// A word of a patch is one key's dS for two neighbouring queries, and a line has these words for
// all 32 keys. So the dK/dV kernel, where a lane has one key, stores whole lines. And the dQ
// kernel, where a lane has one query, loads runs of keys and picks its half of each word. Neither
// has to transpose through LDS.
#pragma once

#include "block/mask.h"
#include "block/owned_rows.h"

namespace flash {

// src/gpu/launch/bands.rs has the same figures.
constexpr int kBandTileRows = 128;
constexpr int kPatchRows = 32;
// In fp16, each key has a scale for every so many queries, in further lines of the patch.
constexpr int kRowsPerScale = 16;

template <class C>
struct Patch {
  static constexpr int kLineBytes = kPatchRows * sizeof(u32);
  static constexpr int kValueLines = kPatchRows / 2;
  static constexpr int kBytes =
      (kValueLines + (C::kIsFp16 ? kPatchRows / kRowsPerScale : 0)) * kLineBytes;
  static_assert(kPatchRows % C::kWaveRows == 0);

  // For a query and a key that count from the patch's first.
  static constexpr u32 value_at(u32 query, u32 key) { return query / 2 * kLineBytes + key * 4; }
  static constexpr u32 scale_at(u32 query, u32 key) {
    return (kValueLines + query / kRowsPerScale) * kLineBytes + key * 4;
  }
};

// The band's share of one sequence.
template <class C>
class SequenceInBand {
 public:
  FLASH_INLINE SequenceInBand(const Params& p, const Sequence& sequence)
      : ds_(p.band.ds),
        shelf_patches_(p.band.shelf_patches),
        head_shelves_(p.band.head_shelves),
        last_folded_(p.band.folded_strips - 1),
        first_seen_(sequence.diagonal(p) - p.left) {
    const Extent extent = sequence.queries;
    const u32 own_first_tile =
        is_packed(p) ? VarlenTiles::first_tile(extent.first, sequence.index, kBandTileRows) : 0;
    const int tiles_before = p.band.first_tile - own_first_tile;
    const auto row_of = [&](int tile) {
      return clamp(tile, 0, ceil_div(extent.length, kBandTileRows)) * kBandTileRows;
    };
    queries = {row_of(tiles_before), row_of(tiles_before + p.band.tiles)};
    const u32 heads_before =
        uniform(p.band.first_kv_head * (p.heads / p.kv_heads)) - extent.batch * p.heads;
    origin_ = -(heads_before * head_shelves_ + tiles_before * kTileStrips);
  }

  // Those of its queries that the band has.
  Span queries;

  // The patch that holds a score, which must be of one of those queries. If the shelf has no such
  // patch, or it is not `wanted`, the Buffer is empty.
  FLASH_INLINE Buffer patch(u32 head, u32 query, u32 key, bool wanted) const {
    const u32 strip = query / kPatchRows;
    const u32 index =
        key / kPatchRows - u32(max(int(strip * kPatchRows) + first_seen_, 0)) / kPatchRows;
    // Without folding, the partner is past every strip.
    const u32 partner = last_folded_ - strip;
    const u32 shelf = origin_ + head * head_shelves_ + min(strip, partner);
    // A strip that starts at the far end of its shelf runs backwards.
    const u32 place =
        shelf * shelf_patches_ + (partner < strip ? shelf_patches_ - 1 - index : index);
    return {ds_ + place * Patch<C>::kBytes,
            wanted && index < shelf_patches_ ? u32(Patch<C>::kBytes) : 0};
  }

 private:
  static constexpr int kTileStrips = kBandTileRows / kPatchRows;

  u64 ds_;
  // A band is under 4 GiB, so its offsets may wrap around on their way.
  u32 shelf_patches_, head_shelves_, last_folded_;
  int first_seen_;  // Query i sees no key before i plus this.
  u32 origin_;      // The shelf that query 0 in head 0 would have.
};

}  // namespace flash
