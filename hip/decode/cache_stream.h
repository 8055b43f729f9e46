// Streams the keys and values of a cache to LDS.
//
// They pass through registers on every chip, since fp8 is widened there. Unused slots may hold NaN,
// and are never read.
//
// In a block of one wave, each load lies in one granule, and a Buffer over its wanted slots gives
// zeros for the rest. With more waves, one load may span granules. There a lane reads the nearest
// wanted slot or column in place of one that is not, and the mask or a zero in q removes it again.
#pragma once

#include "block/pipeline.h"
#include "decode/fp8_widener.h"
#include "decode/paging.h"
#include "decode/shown_keys.h"

namespace flash {

// Where each granule lies of the tile that starts at slot `first`.
template <class C>
struct TilePages {
  static constexpr int kCount = C::kTileRows / kGranule;
  static_assert(kCount * kGranule == C::kTileRows);

  FLASH_INLINE TilePages(Slots& slots, Span wanted, int first) : first_(first), wanted_(wanted) {
    FLASH_FOR(n, kCount) starts_[n] = slots.locate(nearest_wanted(n * kGranule) & -kGranule);
  }

  FLASH_INLINE u64 address(const Rows& cache, u32 kv_head, int row) const {
    u64 granule = 0;
    FLASH_FOR(n, kCount) {
      const u64 start = cache.address(starts_[n].page, kv_head, starts_[n].row);
      if (n == 0 || row >= n * kGranule) granule = start;
    }
    return granule + u32(nearest_wanted(row)) % kGranule * cache.row_stride;
  }

  // The wanted rows of granule `n`, counted from its first. They may be none.
  FLASH_INLINE Span wanted_in(int n) const {
    const int first = first_ + n * kGranule;
    // Only a stream's first granule can start before the wanted slots.
    return {n == 0 ? max(wanted_.begin, first) - first : 0,
            min(max(wanted_.end, first) - first, kGranule)};
  }

  FLASH_INLINE Buffer buffer(const Rows& cache, u32 kv_head, int n) const {
    const Span rows = wanted_in(n);
    return {cache.address(starts_[n].page, kv_head, starts_[n].row + rows.begin),
            (rows.end - rows.begin) * cache.row_stride};
  }

 private:
  FLASH_INLINE int nearest_wanted(int row) const {
    return clamp(first_ + row, wanted_.begin, wanted_.end - 1);
  }

  int first_;
  Span wanted_;
  Location starts_[kCount];
};

template <class C, Reading kReading, int kOffset>
class CachedTensor : public LdsTile<C, kReading, kOffset> {
  static constexpr int kShare = LdsTile<C, kReading, kOffset>::Image::kShare;
  using Narrow = typename Fp8Widener<C>::Narrow;

 public:
  FLASH_INLINE CachedTensor(const Rows& cache, int slice_begin)
      : LdsTile<C, kReading, kOffset>{{cache.row_stride, cache.columns, slice_begin}},
        cache_(cache) {}

  template <bool kIsNarrow>
  FLASH_INLINE void fetch(const TilePages<C>& pages, u32 kv_head) {
    if constexpr (C::kWaves == 1) {
      FLASH_FOR(n, pages.kCount) fetch_granule<kIsNarrow>(pages, kv_head, n);
    } else {
      FLASH_FOR(i, kShare) {
        const Place place = this->image.place(i);
        const u32 column = min(place.column, cache_.columns - kChunk);
        const u64 row = pages.address(cache_, kv_head, place.row);
        if constexpr (kIsNarrow) {
          narrow_[i] = global_load<Narrow>(row + column);
        } else {
          chunks_[i] = global_load<Chunk>(row + column * kElementBytes);
        }
      }
    }
  }

  template <bool kIsNarrow>
  FLASH_INLINE void commit(Lds stage, Format format) {
    if constexpr (kIsNarrow) Fp8Widener<C>::template widen<kShare>(format, narrow_, chunks_);
    this->image.write(stage + kOffset, chunks_);
  }

 private:
  // A wave's share of a tile goes down the rows, so each granule has a run of its loads, and
  // their places in it are those of the first run.
  template <bool kIsNarrow>
  FLASH_INLINE void fetch_granule(const TilePages<C>& pages, u32 kv_head, int n) {
    constexpr int kLoads = kShare / TilePages<C>::kCount;
    const Buffer buffer = pages.buffer(cache_, kv_head, n);
    // The offset of a row before the Buffer's first wraps around, and so becomes kOutside too.
    const u32 skipped = pages.wanted_in(n).begin * row_stride_;
    const u32 row_stride = held_alone<C>(row_stride_);
    FLASH_FOR(load, kLoads) {
      const int i = n * kLoads + load;
      const auto [row, column] = this->image.place(load);
      const u32 in_granule = column < columns_
                                 ? row * row_stride + column * (kIsNarrow ? 1 : kElementBytes)
                                 : kOutside;
      const u32 offset = n == 0 ? min(in_granule - skipped, kOutside) : in_granule;
      if constexpr (kIsNarrow) {
        narrow_[i] = buffer.load_half(offset);
      } else {
        chunks_[i] = buffer.load(offset);
      }
    }
  }

  const Rows& cache_;
  u32 row_stride_ = cache_.row_stride;
  int columns_ = cache_.columns;
  Narrow narrow_[kShare];
  Chunk chunks_[kShare];
};

template <class C, bool kIsNarrow = false>
class CacheStream {
  using Keys = CachedTensor<C, kByRows, 0>;
  // In a block of one wave the keys and the values always take turns, so that more blocks fit.
  static constexpr bool kTakesTurns = C::kWaves == 1 || C::kPolicy.takes_turns;
  using Values = CachedTensor<C, kByColumns, kTakesTurns ? 0 : Keys::kEnd>;

 public:
  static constexpr int kStageBytes = max(Keys::kEnd, Values::kEnd);

  Keys k;
  Values v;
  u32 head;
  Span remaining;
  int last_tile = 0;  // The first row of the tile before those.

  FLASH_INLINE CacheStream(const DecodeParams& p, Slots& slots, const GroupWork& work, Span wanted)
      : k(p.k, C::member() * C::kSliceDim),
        v(p.v, C::member() * C::kSliceDim),
        head(work.kv_head),
        remaining{wanted.is_empty() ? wanted.begin : wanted.begin & -kGranule, wanted.end},
        slots_(slots),
        wanted_(wanted),
        format_(p.cache.format),
        shown_(p, work, wanted) {
    shown_.skip_hidden(remaining);
  }

  FLASH_INLINE void advance(bool) {
    last_tile = remaining.begin;
    remaining.begin += C::kTileRows;
    shown_.skip_hidden(remaining);
  }

  FLASH_INLINE void fetch(Lds, AllValues<C>) {
    const TilePages<C> pages = next_pages();
    fetch(k, pages);
    fetch(v, pages);
  }

  FLASH_INLINE void commit(Lds stage) {
    commit(k, stage);
    commit(v, stage);
  }

  // The same for one tensor at a time.
  FLASH_INLINE TilePages<C> next_pages() { return {slots_, wanted_, remaining.begin}; }
  FLASH_INLINE void fetch(auto& tensor, const TilePages<C>& pages) {
    tensor.template fetch<kIsNarrow>(pages, head);
  }
  FLASH_INLINE void commit(auto& tensor, Lds stage) {
    tensor.template commit<kIsNarrow>(stage, format_);
  }

 private:
  Slots& slots_;
  Span wanted_;
  Format format_;
  Either<kIsNarrow, AllKeysShown, ShownKeys<C>> shown_;
};

}  // namespace flash
