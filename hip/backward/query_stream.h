// What streams past the keys in the dK/dV kernel: Q, dO and four numbers per query, for each query
// head of the group in turn.
#pragma once

#include "backward/fp16_scaling.h"
#include "scores/dropout.h"
#include "scores/softmax.h"

namespace flash {

template <class C>
class QueryStream {
  using Queries = StreamedTensor<C, kBothWays, 0>;
  using Gradients = StreamedTensor<C, kBothWays, Queries::kEnd>;
  static constexpr int kNumberBytes = C::kTileRows * sizeof(float);

 public:
  // The four numbers. Wave 0 loads the Exponent's two and wave 1 the other two, one query in each
  // lane.
  enum Number : int { kRowOffset, kRowAddend, kMinusDelta, kRowCorrection, kNumbers };
  static_assert(C::kWaves >= 2 && C::kTileRows <= Arch::kWaveSize);

  static constexpr int kStageBytes = Gradients::kEnd + kNumbers * kNumberBytes;

  u32 head;
  Queries q;
  Gradients dout;
  Span remaining;

  FLASH_INLINE QueryStream(const Params& p, const Work& work, Span queries)
      : head(work.kv_head * group_size(p)),
        q(p.q, work, head),
        dout(p.dout, work, head),
        remaining(queries),
        p_(p),
        extent_(work.streamed),
        first_query_(queries.begin),
        last_head_(head + group_size(p) - 1) {}

  // Chooses the power of two that dO is scaled by. dV sums over the whole stream, so there is one
  // for all of it. Call this before the first fetch. It overwrites the start of `scratch`.
  FLASH_INLINE int choose_dout_log2_scale(Lds scratch) {
    if constexpr (kScalesDout<C>) {
      const int own = dout_log2_scale_for(thread_dout_bound());
      int log2_scale = dout_log2_scale_for(0);
      while (vote_any(own < log2_scale)) --log2_scale;  // The minimum over the wave.
      const Lds own_slot = scratch + wave_ * 4;
      if (Arch::lane() == 0) lds_store(own_slot, log2_scale);
      barrier();
      FLASH_FOR(wave, C::kWaves) log2_scale = min(log2_scale, lds_load<int>(scratch + wave * 4));
      barrier();
      dout_log2_scale_ = uniform(log2_scale);
    }
    return dout_log2_scale_;
  }

  FLASH_INLINE void advance() {
    remaining.begin += C::kTileRows;
    if (FLASH_RARELY(remaining.is_empty() && head < last_head_)) {
      remaining.begin = first_query_;
      ++head;
      q.next_head();
      dout.next_head();
    }
  }

  FLASH_INLINE void fetch(Lds stage) {
    q.fetch(stage, remaining);
    dout.fetch(stage, remaining);
    if (wave_ >= 2) return;
    // Rows past the end are masked, so they can take the last row's numbers.
    const int row = min(remaining.begin + Arch::lane(), remaining.end - 1);
    static_assert(kRowMax == 0 && kRowSum == 1 && kDelta == 0 && kDeltaCorrection == 1);
    const Elements& tensor = wave_ == 0 ? p_.state : p_.row_terms;
    FLASH_FOR(column, 2) fetched_[column] = load(tensor, head, row, column);
  }

  FLASH_INLINE void commit(Lds stage) {
    if constexpr (kScalesDout<C>) dout.image.change_words(C::Family::pair_scaler(dout_log2_scale_));
    q.commit(stage);
    dout.commit(stage);
    if (wave_ >= 2 || Arch::lane() >= C::kTileRows) return;
    const auto store = [&](Number number, float value) {
      lds_store(address(stage, number, Arch::lane()), value);
    };
    if (wave_ == 0) {
      const Exponent<C> exponent =
          saved_exponent<C>({fetched_[0], fetched_[1]}, p_.logit_scale_log2);
      store(kRowOffset, exponent.offset);
      store(kRowAddend, exponent.addend);
    } else {
      store(kMinusDelta, scaled_like_dp(-fetched_[0]));
      store(kRowCorrection, scaled_like_dp(fetched_[1]));
    }
  }

  static FLASH_INLINE bool has_offsets(Step step) {
    const int row = step.row_in_tile + Arch::lane() % C::kStepRows;
    return Exponent<C>::any(lds_load<float>(address(step.stage, kRowOffset, row)) != 0);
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

  FLASH_INLINE float load(const Elements& tensor, u32 head, int row, int column) const {
    return global_load<float>(address_in(tensor, extent_, head, row, column));
  }

  static FLASH_INLINE u32 group_size(const Params& p) { return uniform(p.heads / p.kv_heads); }

  FLASH_INLINE float scaled_like_dp(float value) const {
    return canonical_nan(value * power_of_two(dout_log2_scale_) * keep_probability<C>(p_));
  }

  // The largest magnitude in dO, over this thread's share of the whole stream.
  FLASH_INLINE float thread_dout_bound() const {
    float bound = 0;
    for (u32 member = head; member <= last_head_; ++member) {
#pragma unroll 4
      for (int row = remaining.begin + thread_index(); row < remaining.end; row += C::kThreads) {
        bound = fmax(bound, load(p_.row_terms, member, row, kDoutBound));
      }
    }
    return bound;
  }

  const Params& p_;
  Extent extent_;
  int first_query_;
  u32 last_head_;
  int wave_ = wave_index();
  int dout_log2_scale_ = 0;
  float fetched_[2] = {};
};

}  // namespace flash
