// The main loop: tiles stream through LDS, the next one loading while this one is multiplied.
#pragma once

#include "block/mask.h"
#include "block/owned_rows.h"
#include "tile/product.h"

namespace flash {

// The streamed rows that one trip of the main loop works on.
struct Step {
  Lds stage;        // The buffer that holds them.
  int row_in_tile;  // Where they start in it.
  int first;        // Where they start in the sequence.
  u32 head;         // Of the queries.
};

// One streamed tensor's image, at kOffset in each stage.
template <class C, Reading kReading, int kOffset>
struct InStages {
  using Image = Arch::StreamedTile<C, kReading>;
  static constexpr int kEnd = kOffset + Image::kBytes;

  // The step's rows as K^T in Q * K^T. The sum runs along each row, so no data is transposed.
  FLASH_INLINE auto transposed(Step step) const {
    static_assert(kReading & kByRows);
    return [=, this](int depth, int column) {
      return image.by_rows(step.stage + kOffset, step.row_in_tile + column, depth);
    };
  }

  // The step's rows as V in P * V, over the block's slice of the head dim. The sum runs down the
  // rows, so this is the read that needs a transposition.
  FLASH_INLINE auto slice(Step step) const {
    static_assert(kReading & kByColumns);
    return [=, this](int depth, int column) {
      return image.by_columns(step.stage + kOffset, step.row_in_tile + depth, column);
    };
  }

  Image image;
};

// A streamed tensor whose rows are evenly spaced.
template <class C, Reading kReading, int kOffset>
class Streamed : public InStages<C, kReading, kOffset> {
 public:
  FLASH_INLINE Streamed(const Rows& tensor, const Work& work, u32 head)
      : InStages<C, kReading, kOffset>{{tensor.row_stride, tensor.columns, work.slice_begin}},
        tensor_(tensor),
        extent_(work.streamed),
        first_head_(head),
        start_(head_start(tensor, work.streamed, head)),
        row_stride_(tensor.row_stride) {}

  FLASH_INLINE void next_head() { start_ += tensor_.head_stride; }

  FLASH_INLINE void fetch(Lds stage, Span rows) {
    // Keys stay in one head, so their start can be found again.
    constexpr bool kForgets = C::kPolicy.forgets_work && !C::kOwnsKeys;
    const u64 start = kForgets ? head_start(tensor_, extent_, first_head_) : start_;
    const u32 row_stride = kForgets ? tensor_.row_stride : row_stride_;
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
  using Keys = Streamed<C, kKeyReading, 0>;
  using Values = Streamed<C, kValueReading, Keys::kEnd>;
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

// A kernel's LDS: the stream's stages, then the owned inputs that live there. After the main
// loop it may reuse the first kReused bytes.
template <class C, class Streams, int kReused = 0>
struct BlockMemory {
  using Stream = Streams;
  static constexpr int kFirstInput = C::kBuffers * Stream::kStageBytes;
  static constexpr int kSecondInput = kFirstInput + lds_bytes_for<C>(C::kPolicy.first_input);
  static constexpr int kBytes =
      max(kSecondInput + lds_bytes_for<C>(C::kPolicy.second_input), kReused);

  Lds stages = lds_allocate<kBytes>();

  FLASH_INLINE auto keep_first(const Input<C>& input) const {
    return keep<C, C::kPolicy.first_input>(input, stages + kFirstInput);
  }

  FLASH_INLINE auto keep_second(const Input<C>& input) const {
    return keep<C, C::kPolicy.second_input>(input, stages + kSecondInput);
  }
};

// Calls compute(step) for each step of the stream that this wave sees any of.
// The fetch after the last tile needs no branch, since it is bounded like any other.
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
      if (mask.shows_any(first)) compute(Step{stage, step * C::kStepRows, first, head});
    }
    if constexpr (!C::kPolicy.fetches_early) stream.fetch(stages + offset);
    if constexpr (C::kBuffers == 1) barrier();
    stream.commit(stages + offset);
  } while (!stream.remaining.is_empty());
}

}  // namespace flash
