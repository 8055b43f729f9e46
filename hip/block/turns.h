// Streaming tensors whose tiles are too large to be in LDS together.
//
// They then take turns in one buffer, in the order of the products: the first tensor by rows, the
// second by rows, the second by columns, and the first by columns. While one image is multiplied,
// the next is on its way to the registers. The main loop brings each tile's first image, as it
// would a whole stage, and the kernel calls take_turn for each of the others.
#pragma once

#include "block/streamed_tensor.h"

namespace flash {

// It has the interface of a StreamedTensor.
template <class C, Reading kReading, bool kGoesFirst>
class TensorInTurns {
  using ByRows = LdsTile<C, kByRows, 0>;
  using ByColumns = LdsTile<C, kByColumns, 0>;

 public:
  static constexpr bool kIsFirst = kGoesFirst, kHasColumns = kReading & kByColumns;
  static constexpr int kEnd =
      max(kReading & kByRows ? ByRows::kEnd : 0, kHasColumns ? ByColumns::kEnd : 0);

  FLASH_INLINE TensorInTurns(const Rows& tensor, const Work& work, u32 head)
      : rows_{{tensor.row_stride, tensor.columns, C::own_slice(work.slice_begin)}},
        columns_{{tensor.row_stride, tensor.columns, C::own_slice(work.slice_begin)}},
        tensor_(tensor),
        start_(head_start(tensor, work.streamed, head)),
        row_stride_(tensor.row_stride),
        head_dim_(tensor.columns) {}

  FLASH_INLINE auto by_rows(Step step) const { return rows_.by_rows(step); }
  FLASH_INLINE auto by_columns(Step step) const { return columns_.by_columns(step); }

  FLASH_INLINE void next_head() { start_ += tensor_.head_stride; }

  FLASH_INLINE void fetch(Lds, Span rows, auto part, int) {
    if constexpr (part.kIsFirst) tile_ = buffer_over(start_, row_stride_, rows, C::kTileRows);
    if constexpr (kGoesFirst) load<kByRows>(part);
  }

  // The first tensor's image goes to LDS, which frees the registers for the second's.
  FLASH_INLINE void commit(Lds stage) {
    if constexpr (kGoesFirst) {
      write<kByRows>(stage);
    } else if constexpr (!C::kIsPipelined) {
      matrix_scheduling_fence();
      load<(kReading & kByRows ? kByRows : kByColumns)>(AllValues<C>{});
    }
  }

  // Over all Parts, the loads are spread through the first half of a product.
  template <Reading kWay>
  FLASH_INLINE void load(auto part) {
    const auto& image = this->image<kWay>();
    const Place first = image.place(0);
    const u32 row_stride = held_alone<C>(row_stride_);
    // Hidden from the compiler, which would otherwise hold every load's offset in a register.
    if constexpr (part.kIsFirst)
      first_offset_ = opaque(first.row * row_stride + first.column * kElementBytes);
    FLASH_FOR(i, image.kShare) {
      if (!part.is_at(i, 2 * image.kShare)) continue;
      const auto [row, column] = image.place(i);
      const u32 further = (row - first.row) * row_stride + (column - first.column) * kElementBytes;
      share_[i] = tile_.load((column < head_dim_ ? first_offset_ : kOutside) + further);
    }
    scheduling_fence();
  }

  FLASH_INLINE void change_words(auto change) {
    FLASH_FOR(i, kShare) FLASH_FOR(j, 4) share_[i][j] = change(share_[i][j]);
  }

  template <Reading kWay>
  FLASH_INLINE void write(Lds stage) const {
    image<kWay>().write(stage, share_);
  }

 private:
  static constexpr int kShare = max(ByRows::Image::kShare, ByColumns::Image::kShare);

  template <Reading kWay>
  FLASH_INLINE const auto& image() const {
    if constexpr (kWay == kByRows) {
      return rows_.image;
    } else {
      return columns_.image;
    }
  }

  ByRows rows_;
  ByColumns columns_;
  const Rows& tensor_;
  u64 start_;
  u32 row_stride_;
  int head_dim_;
  Buffer tile_;
  u32 first_offset_;
  Chunk share_[kShare] = {};
};

// The two tensors of a stream. The first has the head dim of Q and K, and the second that of V.
template <class C, Reading kFirstReading, Reading kSecondReading>
struct TensorPair {
  static constexpr bool kTurns = C::kPolicy.takes_turns;
  using First =
      Either<kTurns, TensorInTurns<C, kFirstReading, true>, StreamedTensor<C, kFirstReading, 0>>;
  using Second = Either<kTurns, TensorInTurns<OfValues<C>, kSecondReading, false>,
                        StreamedTensor<OfValues<C>, kSecondReading, First::kEnd>>;
  static constexpr int kBytes = max(First::kEnd, Second::kEnd);
};

// Puts one of the stream's tensors in LDS for a product that reads it in this way, and starts
// loading the image after that. Without turns it is there already.
template <class C, Reading kWay, class Tensor>
FLASH_INLINE void take_turn(auto& stream, Tensor& tensor, Step step) {
  if constexpr (C::kPolicy.takes_turns) {
    static_assert(C::kBuffers == 1 && C::kStepRows == C::kTileRows);
    if constexpr (!Tensor::kIsFirst) stream.scale_second();
    // After a product by rows, a team's own barrier has waited for all who read the last image.
    if constexpr (C::kTeam == 1 || (Tensor::kIsFirst && C::kOwnsKeys)) barrier();
    tensor.template write<kWay>(step.stage);
    matrix_scheduling_fence();
    auto& first = stream.first();
    if constexpr (C::kIsPipelined) {
      // That loop loads beside its products instead.
    } else if constexpr (kWay == kByRows && Tensor::kHasColumns) {
      tensor.template load<kByColumns>(AllValues<C>{});
    } else if (!Tensor::kIsFirst && first.kHasColumns) {
      first.template load<kByColumns>(AllValues<C>{});
    } else {
      stream.fetch(step.stage, AllValues<C>{});
    }
    barrier();
  }
}

}  // namespace flash
