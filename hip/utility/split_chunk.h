// What one thread adds up over all the splits of a launch: eight columns of one row.
#pragma once

#include "base/split_params.h"
#include "block/work.h"

namespace flash {

class SplitChunk {
 public:
  static constexpr int kThreads = 256;

  // The plan keeps the number of chunks below 2^31.
  FLASH_INLINE explicit SplitChunk(const SplitShape& shape) : shape_(shape) {
    u32 index = block_index(shape.grid) * kThreads + thread_index();
    const auto next = [&](u32 count) {
      const u32 digit = index % count;
      index /= count;
      return digit;
    };
    column_ = next(shape.row_chunks) * kChunk;
    row_ = next(shape.rows);
    head_ = next(shape.heads);
    batch_ = index;
  }

  FLASH_INLINE bool exists() const { return batch_ < shape_.batch; }
  FLASH_INLINE bool is_in(const Rows& tensor) const { return column_ < tensor.columns; }

  FLASH_INLINE f32x8 load(const Rows& parts, u32 split) const {
    const u64 start = parts.address(split * shape_.batch + batch_, head_, row_) + column_ * 4;
    const f32x4 low = global_load<f32x4>(start), high = global_load<f32x4>(start + sizeof low);
    return f32x8{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
  }

  // One of the numbers that a split has for the whole row.
  FLASH_INLINE float load(const Elements& parts, u32 split, int number) const {
    return global_load<float>(parts.address(split * shape_.batch + batch_, head_, row_, number));
  }

  FLASH_INLINE void store(const Rows& result, f32x8 values) const {
    if (!result.is_f32) {
      return store_pairs(result, [&](auto type, int n) {
        return Arch::round(type, canonical_nan(values[n]), canonical_nan(values[n + 1]));
      });
    }
    const u64 start = result.address(batch_, head_, row_) + column_ * 4;
    global_store(start, f32x4{values[0], values[1], values[2], values[3]});
    global_store(start + sizeof(f32x4), f32x4{values[4], values[5], values[6], values[7]});
  }

  // For a result of 16 bits. pair_at(type, n) gives its elements n and n + 1.
  FLASH_INLINE void store_pairs(const Rows& result, auto pair_at) const {
    Chunk pairs;
    FLASH_FOR(j, 4) {
      pairs[j] = shape_.format == kFp16 ? pair_at(fp16{}, 2 * j) : pair_at(bf16{}, 2 * j);
    }
    global_store(result.address(batch_, head_, row_) + column_ * 2, pairs);
  }

  // Only the row's first thread writes. A null tensor is skipped.
  FLASH_INLINE void store(const Elements& result, int number, float value) const {
    if (result.data && column_ == 0)
      global_store(result.address(batch_, head_, row_, number), value);
  }

 private:
  const SplitShape& shape_;
  u32 batch_, head_, row_;
  int column_;
};

}  // namespace flash
