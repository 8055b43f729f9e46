// The main loop: tiles stream through LDS, the next one loading while this one is multiplied.
#pragma once

#include "block/mask.h"
#include "block/owned_rows.h"
#include "tile/product.h"

namespace flash {

// A step is the part of a tile whose scores are in registers at once.
struct Step {
  Lds stage;        // The buffer in LDS that holds its tile.
  int row_in_tile;  // Its first row in the tile.
  int first;        // Its first row in the sequence.
  u32 head;         // The query head.
};

// The tile of one streamed tensor in LDS. A stage is one buffer, with a tile of each streamed
// tensor, and this one's starts at kOffset.
template <class C, Reading kReading, int kOffset>
struct LdsTile {
  using Image = Arch::StreamedTile<C, kReading>;
  static constexpr int kEnd = kOffset + Image::kBytes;

  // Reads the step's fragments by rows, as K in Q * K^T. The sum runs along each row.
  FLASH_INLINE auto by_rows(Step step) const {
    static_assert(kReading & kByRows);
    return [=, this](int depth, int column) {
      return image.by_rows(step.stage + kOffset, step.row_in_tile + column, depth);
    };
  }

  // Reads them by columns, as V in P * V, over the block's slice of the head dim. The sum runs down
  // the rows, so this is the read that transposes.
  FLASH_INLINE auto by_columns(Step step) const {
    static_assert(kReading & kByColumns);
    return [=, this](int depth, int column) {
      return image.by_columns(step.stage + kOffset, step.row_in_tile + depth, column);
    };
  }

  Image image;
};

// A streamed tensor whose rows are evenly spaced in global memory, unlike a paged cache's.
template <class C, Reading kReading, int kOffset>
class StreamedTensor : public LdsTile<C, kReading, kOffset> {
 public:
  FLASH_INLINE StreamedTensor(const Rows& tensor, const Work& work, u32 head)
      : LdsTile<C, kReading, kOffset>{{tensor.row_stride, tensor.columns, work.slice_begin}},
        tensor_(tensor),
        extent_(work.streamed),
        first_head_(head),
        start_(head_start(tensor, work.streamed, head)),
        row_stride_(tensor.row_stride) {}

  FLASH_INLINE void next_head() { start_ += tensor_.head_stride; }

  FLASH_INLINE void fetch(Lds stage, Span rows) {
    // A stream of keys stays in one head, so its address can be recomputed instead of held.
    constexpr bool kRecomputes = C::kPolicy.recomputes_work && !C::kOwnsKeys;
    const u64 start = kRecomputes ? head_start(tensor_, extent_, first_head_) : start_;
    const u32 row_stride = kRecomputes ? tensor_.row_stride : row_stride_;
    this->image.fetch(buffer_over(start, row_stride, rows, C::kTileRows), stage + kOffset);
  }

  FLASH_INLINE void commit(Lds stage) const { this->image.commit(stage + kOffset); }

 private:
  const Rows& tensor_;
  Extent extent_;
  u32 first_head_;
  u64 start_;
  u32 row_stride_;
};

// The keys and values that a block of queries sees.
template <class C, Reading kKeyReading, Reading kValueReading>
struct KeyStream {
  using Keys = StreamedTensor<C, kKeyReading, 0>;
  using Values = StreamedTensor<C, kValueReading, Keys::kEnd>;
  static constexpr int kStageBytes = Values::kEnd;

  Keys k;
  Values v;
  u32 head;
  Span remaining;

  FLASH_INLINE KeyStream(const Params& p, const Work& work, Span keys)
      : k(p.k, work, work.kv_head), v(p.v, work, work.kv_head), head(work.head), remaining(keys) {}

  FLASH_INLINE void advance() { remaining.begin += C::kTileRows; }

  FLASH_INLINE void fetch(Lds stage) {
    k.fetch(stage, remaining);
    v.fetch(stage, remaining);
  }

  FLASH_INLINE void commit(Lds stage) const {
    k.commit(stage);
    v.commit(stage);
  }
};

// A kernel's LDS: the stream's stages, and then the owned inputs that are placed in LDS. It has at
// least kReused bytes, for a kernel that reuses it after the main loop.
template <class C, class Streams, int kReused = 0>
struct BlockMemory {
  using Stream = Streams;
  static constexpr int kScoreInput = C::kBuffers * Stream::kStageBytes;
  static constexpr int kDpInput = kScoreInput + lds_bytes_for<C>(C::kPolicy.score_input);
  static constexpr int kBytes = max(kDpInput + lds_bytes_for<C>(C::kPolicy.dp_input), kReused);

  Lds stages = lds_allocate<kBytes>();

  FLASH_INLINE auto place_score_input(const Input<C>& input) const {
    return place<C, C::kPolicy.score_input>(input, stages + kScoreInput);
  }

  FLASH_INLINE auto place_dp_input(const Input<C>& input) const {
    return place<C, C::kPolicy.dp_input>(input, stages + kDpInput);
  }
};

// Calls compute(step) for each step of the stream, skipping those that the mask hides from this
// wave.
//
// The loop also fetches one tile past the last. That needs no branch, since loads past the end read
// nothing.
template <template <class> class Masks, class C, class Stream, class Compute>
FLASH_INLINE void for_each_step(Lds stages, Stream& stream, const Masks<C>& mask, Compute compute) {
  if (stream.remaining.is_empty()) return;
  stream.fetch(stages);
  stream.commit(stages);
  int offset = 0;
  do {
    barrier();
    const Lds stage = stages + offset;
    const int tile_first = stream.remaining.begin;
    const u32 head = stream.head;
    if constexpr (C::kBuffers == 2) offset = Stream::kStageBytes - offset;
    stream.advance();
    if constexpr (C::kPolicy.fetches_early) stream.fetch(stages + offset);
    scheduling_fence();
    FLASH_FOR(step, C::kTileRows / C::kStepRows) {
      const int first = tile_first + step * C::kStepRows;
      if (mask.sees_any(first)) compute(Step{stage, step * C::kStepRows, first, head});
    }
    if constexpr (!C::kPolicy.fetches_early) stream.fetch(stages + offset);
    if constexpr (C::kBuffers == 1) barrier();
    stream.commit(stages + offset);
  } while (!stream.remaining.is_empty());
}

}  // namespace flash
