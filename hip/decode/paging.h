// Where a sequence's tokens lie in a cache.
//
// The lengths and the block table come from device memory, and any entry may be out of range.
// Clamping alone would silently read or overwrite another sequence's tokens. So such an entry also
// marks the slots as invalid: nothing is written to them, and what is computed from them is NaN.
#pragma once

#include "base/cache_params.h"
#include "block/work.h"

namespace flash {

struct Location {
  u32 page, row;
};

// All lanes must pass the same values.
class Slots {
 public:
  FLASH_INLINE Slots(const CacheLayout& cache, u32 sequence)
      : cache_(cache),
        sequence_(sequence),
        first_row_(0),
        pages_{cache.table.data ? cache.table.address(sequence, 0, 0, 0) : 0,
               cache.table.row_stride} {
    const int length = given_length();
    const int padding = cache.left_padding.data ? entry(cache.left_padding, sequence) : 0;
    is_valid = 0 <= padding && padding <= length && length <= cache.capacity - cache.appended;
    used = is_valid ? Span{padding, length + cache.appended} : Span{0, 0};
  }

  // The keys of a call without a cache, as one page.
  FLASH_INLINE Slots(const CacheLayout& cache, Extent keys)
      : used{0, keys.length},
        is_valid(true),
        cache_(cache),
        sequence_(keys.batch),
        first_row_(keys.first),
        pages_{} {}

  // The slots in use. The tokens that this call appends are the last.
  Span used;
  bool is_valid;

  // `slot` must be in use, or be the first of a granule that has a slot in use.
  FLASH_INLINE Location locate(u32 slot) {
    const u32 index = u64(slot / kGranule) * cache_.entry_factor >> cache_.entry_shift;
    const u32 page = pages_.data ? entry(pages_, index) : sequence_;
    is_valid &= page < cache_.pages;
    return {page < cache_.pages ? page : 0, first_row_ + slot - index * cache_.page_size};
  }

 private:
  static FLASH_INLINE int entry(const Indices& indices, u32 index) {
    return uniform(uniform_load<int>(indices.data + index * indices.stride));
  }

  FLASH_INLINE int given_length() const {
    if (!cache_.lengths.data) return cache_.length;
    const u32 own = entry(cache_.lengths, sequence_);
    return cache_.lengths_are_starts ? entry(cache_.lengths, sequence_ + 1) - own : own;
  }

  const CacheLayout& cache_;
  u32 sequence_, first_row_;
  Indices pages_;
};

FLASH_INLINE Slots slots_of(const DecodeParams& p, u32 sequence) {
  if (p.cache.is_absent) return {p.cache, extent_of(p, p.keys, sequence)};
  return {p.cache, sequence};
}

}  // namespace flash
