// What streams past a block of keys: Q, dO and four numbers per query, for each head of the group.
#pragma once

#include "pipeline.h"
#include "range.h"
#include "softmax.h"

namespace flash {

// One fp32 value for each head and row of a batch entry.
struct Column {
  u64 data;
  i64 head_stride, row_stride;

  static FLASH_INLINE Column of(const Elements& tensor, u32 batch, int column) {
    return {tensor.address(batch, 0, 0, column), tensor.head_stride, tensor.row_stride};
  }

  FLASH_INLINE float load(u32 head, u32 row) const {
    return global_load<float>(data + head * head_stride + row * row_stride);
  }
};

template <class C>
class QueryStream {
  using Queries = Streamed<C, kBothWays, 0>;
  using Gradients = Streamed<C, kBothWays, Queries::kEnd>;
  static constexpr int kNumberBytes = C::kTileRows * sizeof(float);

 public:
  // Wave n brings number n, one row in each lane.
  enum Number { kRowMaximum, kRowLog2Gain, kMinusEstimate, kRowResidual, kNumbers };
  static_assert(C::kWaves >= kNumbers && C::kTileRows <= Arch::kWaveSize);

  static constexpr int kStageBytes = Gradients::kEnd + kNumbers * kNumberBytes;

  Queries q;
  Gradients dout;
  Span remaining;

  FLASH_INLINE QueryStream(const Params& p, const Work& work, Span queries)
      : q(p, p.q, work),
        dout(p, p.dout, work),
        remaining(queries),
        first_query_(queries.begin),
        number_(Number(uniform(thread_index() / Arch::kWaveSize))) {
    const Elements source = number_ < kMinusEstimate ? p.state : p.row_terms;
    static_assert(kMaximum == 0 && kSum == 1 && kEstimate == 0 && kResidual == 1);
    numbers_ = Column::of(source, work.batch, number_ % 2);
    const u32 group = uniform(p.heads / p.kv_heads);
    head_ = work.kv_head * group;
    last_head_ = head_ + group - 1;
  }

  // Chooses the exponent by which dO is lifted: one for the whole stream, since dV sums over it.
  // Call it before the first fetch. It borrows the start of `scratch`.
  FLASH_INLINE int choose_lift(const Params& p, const Work& work, Lds scratch) {
    if constexpr (kLiftsDout<C>) {
      const int own = lift_for(thread_maximum(Column::of(p.row_terms, work.batch, kDoutBound)));
      int lift = lift_for(0);
      while (Arch::any_lane(own < lift)) --lift;
      if (Arch::lane() == 0) lds_store(scratch + thread_index() / Arch::kWaveSize * 4, lift);
      barrier();
      FLASH_FOR(wave, C::kWaves) lift = min(lift, lds_load<int>(scratch + wave * 4));
      barrier();
      lift_ = uniform(lift);
    }
    return lift_;
  }

  FLASH_INLINE void advance() {
    remaining.begin += C::kTileRows;
    if (remaining.begin >= remaining.end && head_ < last_head_) {
      remaining.begin = first_query_;
      ++head_;
    }
  }

  FLASH_INLINE void fetch(Lds stage) {
    q.fetch(stage, head_, remaining);
    dout.fetch(stage, head_, remaining);
    if (number_ >= kNumbers) return;
    // Rows past the end are masked, so any real row's numbers do for them.
    fetched_ = numbers_.load(head_, min(remaining.begin + Arch::lane(), remaining.end - 1));
  }

  FLASH_INLINE void commit(Lds stage) {
    if constexpr (kLiftsDout<C>) dout.image.change_pairs(lift_pairs_by(lift_));
    q.commit(stage);
    dout.commit(stage);
    if (number_ < kNumbers && Arch::lane() < C::kTileRows) {
      lds_store(address(stage, number_, Arch::lane()), converted(fetched_));
    }
  }

  // One number for each of the lane's columns of a step.
  struct Numbers {
    f32x4 quads[C::kStepRows / Arch::kLanesPerRow / 4];
    FLASH_INLINE float operator[](int i) const { return quads[i / 4][i % 4]; }
  };

  static FLASH_INLINE Numbers read(Step step, Number number) {
    Numbers numbers;
    FLASH_FOR(quad, int(sizeof numbers / sizeof(f32x4))) {
      const int row = step.row_in_tile + column_of(4 * quad);
      numbers.quads[quad] = lds_load<f32x4>(address(step.stage, number, row));
    }
    return numbers;
  }

 private:
  static FLASH_INLINE Lds address(Lds stage, Number number, int row) {
    return stage + row * 4 + (Gradients::kEnd + number * kNumberBytes);
  }

  FLASH_INLINE float converted(float value) const {
    if (number_ == kRowMaximum) return SavedSoftmax<C>::maximum_from(value);
    if (number_ == kRowLog2Gain) return SavedSoftmax<C>::log2_gain_from(value);
    return plain_nan((number_ == kMinusEstimate ? -value : value) * power_of_two(lift_));
  }

  // Over this thread's share of the whole stream.
  FLASH_INLINE float thread_maximum(Column column) const {
    float bound = 0;
    for (u32 head = head_; head <= last_head_; ++head) {
#pragma unroll 4
      for (int row = remaining.begin + thread_index(); row < remaining.end; row += C::kThreads) {
        bound = fmax(bound, column.load(head, row));
      }
    }
    return bound;
  }

  int first_query_;
  Number number_;
  Column numbers_;
  u32 head_, last_head_;
  int lift_ = 0;
  float fetched_ = 0;
};

}  // namespace flash
