// The keys and values of a cache, on their way to LDS.
//
// They pass through registers on every chip, where fp8 is widened. No load is predicated: a slot
// or a column that is not wanted reads the nearest that is, and the mask or a zero in q takes it
// out again. So what unused slots hold is never even read.
#pragma once

#include "block/pipeline.h"
#include "decode/paging.h"
#include "tile/fp8.h"

namespace flash {

// The sheets of the tile that starts at slot `first`.
template <class C>
struct Sheets {
  static constexpr int kCount = C::kTileRows / kSheet;
  static_assert(kCount * kSheet == C::kTileRows);

  FLASH_INLINE Sheets(Slots& slots, Span wanted, int first) : first_(first), wanted_(wanted) {
    FLASH_FOR(n, kCount) starts_[n] = slots.locate(nearest_wanted(n * kSheet) & -kSheet);
  }

  FLASH_INLINE u64 address(const Rows& cache, u32 kv_head, int row) const {
    u64 sheet = 0;
    FLASH_FOR(n, kCount) {
      const u64 start = cache.address(starts_[n].page, kv_head, starts_[n].row);
      if (n == 0 || row >= n * kSheet) sheet = start;
    }
    return sheet + u32(nearest_wanted(row)) % kSheet * cache.row_stride;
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
class Cached : public InStages<C, kReading, kOffset> {
  static constexpr int kShare = InStages<C, kReading, kOffset>::Image::kShare;
  using Narrow = typename Fp8Widener<C>::Narrow;

 public:
  FLASH_INLINE explicit Cached(const Rows& cache)
      : InStages<C, kReading, kOffset>{{cache.row_stride, cache.columns, 0}}, cache_(cache) {}

  template <bool kIsNarrow>
  FLASH_INLINE void fetch(const Sheets<C>& sheets, u32 kv_head) {
    FLASH_FOR(i, kShare) {
      const Place place = this->image.place(i);
      const u32 column = min(place.column, cache_.columns - kChunk);
      const u64 row = sheets.address(cache_, kv_head, place.row);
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
  using Keys = Cached<C, kByRows, 0>;
  using Values = Cached<C, kByColumns, Keys::kEnd>;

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
        remaining{wanted.is_empty() ? wanted.begin : wanted.begin & -kSheet, wanted.end},
        slots_(slots),
        wanted_(wanted),
        format_(p.cache.format) {}

  FLASH_INLINE void advance() { remaining.begin += C::kTileRows; }

  FLASH_INLINE void fetch(Lds) {
    const Sheets<C> sheets(slots_, wanted_, remaining.begin);
    k.template fetch<kIsNarrow>(sheets, head);
    v.template fetch<kIsNarrow>(sheets, head);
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
