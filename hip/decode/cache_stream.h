// Streams the keys and values of a cache to LDS.
//
// They pass through registers on every chip, since fp8 is widened there. No load is predicated. In
// place of a slot or a column that is not wanted, a lane reads the nearest one that is, and the
// mask or a zero in q removes it again. So unused slots, which may hold NaN, are never read.
#pragma once

#include "block/pipeline.h"
#include "decode/paging.h"
#include "tile/fp8.h"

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
  FLASH_INLINE explicit CachedTensor(const Rows& cache)
      : LdsTile<C, kReading, kOffset>{{cache.row_stride, cache.columns, 0}}, cache_(cache) {}

  template <bool kIsNarrow>
  FLASH_INLINE void fetch(const TilePages<C>& pages, u32 kv_head) {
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

  template <bool kIsNarrow>
  FLASH_INLINE void commit(Lds stage, Format format) {
    if constexpr (kIsNarrow)
      FLASH_FOR(i, kShare) chunks_[i] = Fp8Widener<C>::widen(format, narrow_[i]);
    this->image.write(stage + kOffset, chunks_);
  }

 private:
  const Rows& cache_;
  Narrow narrow_[kShare];
  Chunk chunks_[kShare];
};

template <class C, bool kIsNarrow = false>
class CacheStream {
  using Keys = CachedTensor<C, kByRows, 0>;
  using Values = CachedTensor<C, kByColumns, Keys::kEnd>;

 public:
  static constexpr int kStageBytes = Values::kEnd;

  Keys k;
  Values v;
  u32 head;
  Span remaining;

  FLASH_INLINE CacheStream(const DecodeParams& p, Slots& slots, u32 kv_head, Span wanted)
      : k(p.k),
        v(p.v),
        head(kv_head),
        remaining{wanted.is_empty() ? wanted.begin : wanted.begin & -kGranule, wanted.end},
        slots_(slots),
        wanted_(wanted),
        format_(p.cache.format) {}

  FLASH_INLINE void advance(bool) { remaining.begin += C::kTileRows; }

  FLASH_INLINE void fetch(Lds, AllValues<C>) {
    const TilePages<C> pages(slots_, wanted_, remaining.begin);
    k.template fetch<kIsNarrow>(pages, head);
    v.template fetch<kIsNarrow>(pages, head);
  }

  FLASH_INLINE void commit(Lds stage) {
    k.template commit<kIsNarrow>(stage, format_);
    v.template commit<kIsNarrow>(stage, format_);
  }

 private:
  Slots& slots_;
  Span wanted_;
  Format format_;
};

}  // namespace flash
