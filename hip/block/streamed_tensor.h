// One tensor of a stream: its tile in LDS, and the loads that fill that.
#pragma once

#include "block/owned_rows.h"
#include "block/step.h"
#include "tile/interleave.h"

namespace flash {

// The tile of one streamed tensor in LDS. A stage is one buffer, with a tile of each streamed
// tensor, and this one's starts at kOffset.
template <class C, Reading kReading, int kOffset>
struct LdsTile {
  using Image = Arch::StreamedTile<C, kReading>;
  static constexpr int kEnd = kOffset + Image::kBytes;

  // Reads the step's fragments by rows, as K in Q * K^T. The sum runs along each row, over the
  // wave's part of the head dim.
  FLASH_INLINE auto by_rows(Step step) const {
    static_assert(kReading & kByRows);
    const auto read = [=, this](int depth, int column) {
      return image.by_rows(step.stage + kOffset, step.row_in_tile + column, depth);
    };
    return Fragments<C, C::kWaveDim, C::kStepRows, decltype(read)>(read);
  }

  // Reads them by columns, as V in P * V, over the wave's slice of the head dim. The sum runs down
  // the rows, so this is the read that transposes.
  FLASH_INLINE auto by_columns(Step step) const {
    static_assert(kReading & kByColumns);
    const auto read = [=, this](int depth, int column) {
      return image.by_columns(step.stage + kOffset, step.row_in_tile + depth, column);
    };
    return Fragments<C, C::kStepRows, C::kSliceDim, decltype(read)>(read);
  }

  Image image;
};

// A streamed tensor whose rows are evenly spaced in global memory, unlike a paged cache's.
template <class C, Reading kReading, int kOffset>
class StreamedTensor : public LdsTile<C, kReading, kOffset> {
 public:
  // Its rows start at `first_column` of the tensor's.
  FLASH_INLINE StreamedTensor(const Rows& tensor, const Work& work, u32 head, int first_column = 0)
      : LdsTile<C, kReading, kOffset>{
            {tensor.row_stride, tensor.columns - first_column, C::own_slice(work.slice_begin)}},
        tensor_(tensor),
        extent_(work.streamed),
        first_head_(head),
        skipped_bytes_(first_column * kElementBytes),
        start_(head_start(tensor, work.streamed, head) + skipped_bytes_),
        row_stride_(tensor.row_stride) {}

  FLASH_INLINE void next_head() { start_ += tensor_.head_stride; }

  // Over all Parts, the loads are spread through the first or the second `half` of a product.
  FLASH_INLINE void fetch(Lds stage, Span rows, auto part, int half) {
    // A stream of keys stays in one head, so its address can be recomputed instead of held.
    constexpr bool kRecomputes = C::kPolicy.recomputes_work && !C::kOwnsKeys;
    const u64 start =
        kRecomputes ? head_start(tensor_, extent_, first_head_) + skipped_bytes_ : start_;
    const u32 row_stride = kRecomputes ? tensor_.row_stride : row_stride_;
    this->image.fetch(buffer_over(start, row_stride, rows, C::kTileRows), stage + kOffset,
                      [&](int i, int loads) { return part.is_at(half * loads + i, 2 * loads); });
  }

  // Changes what was fetched before it is committed.
  FLASH_INLINE void change_words(auto change) { this->image.change_words(change); }

  FLASH_INLINE void commit(Lds stage) const { this->image.commit(stage + kOffset); }

 private:
  const Rows& tensor_;
  Extent extent_;
  u32 first_head_, skipped_bytes_;
  u64 start_;
  u32 row_stride_;
};

}  // namespace flash
