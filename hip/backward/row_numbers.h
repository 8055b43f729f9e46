// The numbers that the dK/dV kernel needs for each query. They pass through LDS with its tile.
#pragma once

#include "block/stream.h"
#include "scores/dropout.h"
#include "scores/softmax.h"

namespace flash {

// The first two are the query's Exponent. The five-product pass has no correction of delta.
enum RowNumber : int { kRowOffset, kRowAddend, kMinusDelta, kRowCorrection, kRowNumbers };

template <class C>
FLASH_INLINE Lds address_of(Lds numbers, RowNumber number, int row) {
  return numbers + row * 4 + number * C::kTileRows * 4;
}

// For the two-phase pass: computes the numbers from the softmax state and the row terms. One team
// of waves loads the first two and another the other two, one query in each lane.
template <class C>
class SavedNumbers {
  static constexpr int kTeamWaves = ceil_div(C::kTileRows, Arch::kWaveSize);
  static_assert(C::kWaves >= 2 * kTeamWaves);

 public:
  static constexpr int kBytes = kRowNumbers * C::kTileRows * sizeof(float);

  FLASH_INLINE SavedNumbers(const Params& p, Extent extent, u32) : p_(p), extent_(extent) {}

  FLASH_INLINE void next_head(const Params&) {}

  FLASH_INLINE void fetch(u32 head, Span rows) {
    if (team_ >= 2) return;
    // Rows past the end are masked, so they can take the last row's numbers.
    const int row = min(rows.begin + row_in_tile(), rows.end - 1);
    static_assert(kRowMax == 0 && kRowSum == 1 && kDelta == 0 && kDeltaCorrection == 1);
    const Elements& tensor = team_ == 0 ? p_.state : p_.row_terms;
    FLASH_FOR(column, 2) {
      fetched_[column] = global_load<float>(address_in(tensor, extent_, head, row, column));
    }
  }

  // `dout_scale` is the factor that dO has in LDS, and so delta must have too.
  FLASH_INLINE void commit(const Params& p, Lds numbers, float dout_scale) const {
    if (team_ >= 2 || row_in_tile() >= C::kTileRows) return;
    const auto store = [&](RowNumber number, float value) {
      lds_store(address_of<C>(numbers, number, row_in_tile()), value);
    };
    const auto scaled_like_dp = [&](float value) {
      return canonical_nan(value * dout_scale * keep_probability<C>(p));
    };
    if (team_ == 0) {
      const Exponent<C> exponent =
          saved_exponent<C>({fetched_[0], fetched_[1]}, p.logit_scale_log2);
      store(kRowOffset, exponent.offset);
      store(kRowAddend, exponent.addend);
    } else {
      store(kMinusDelta, scaled_like_dp(-fetched_[0]));
      store(kRowCorrection, scaled_like_dp(fetched_[1]));
    }
  }

 private:
  static FLASH_INLINE int row_in_tile() { return thread_index() % (kTeamWaves * Arch::kWaveSize); }

  const Params& p_;
  Extent extent_;
  int team_ = wave_index() / kTeamWaves;
  float fetched_[2] = {};
};

// For the five-product pass: copies the numbers that prepare.h has left in the row terms. Every
// thread moves one word, if only a zero, so that this needs no branch. If there are more words than
// threads, `Rest` moves those.
template <class C, int kFirstWord = 0, bool = (kFirstWord < kRowCorrection * C::kTileRows)>
class PreparedNumbers {
  using Rest = PreparedNumbers<C, kFirstWord + C::kThreads>;
  static constexpr u32 kRowBytes = kPreparedTerms * sizeof(float);

 public:
  static constexpr int kBytes = C::kThreads * sizeof(float) + Rest::kBytes;

  FLASH_INLINE PreparedNumbers(const Params& p, Extent extent, u32 head)
      : start_(address_in(p.row_terms, extent, head, 0, 0)), rest_(p, extent, head) {
    const int column = number() == kRowOffset   ? kExponentOffset
                       : number() == kRowAddend ? kExponentAddend
                                                : int(kDelta);
    offset_ = number() < kRowCorrection ? word() % C::kTileRows * kRowBytes + column * 4 : kOutside;
  }

  FLASH_INLINE void next_head(const Params& p) {
    start_ += p.row_terms.head_stride;
    rest_.next_head(p);
  }

  FLASH_INLINE void fetch(u32 head, Span rows) {
    fetched_ = buffer_over(start_, kRowBytes, rows, C::kTileRows).load_word(offset_);
    rest_.fetch(head, rows);
  }

  FLASH_INLINE void commit(const Params& p, Lds numbers, float dout_scale) const {
    const float factor = number() == kMinusDelta ? -dout_scale : 1;
    lds_store(numbers + word() * 4, bit_cast<float>(fetched_) * factor);
    rest_.commit(p, numbers, dout_scale);
  }

 private:
  static FLASH_INLINE auto word() { return kFirstWord + thread_index(); }
  static FLASH_INLINE int number() { return word() / C::kTileRows; }

  u64 start_;
  u32 offset_;
  u32 fetched_ = 0;
  [[no_unique_address]] Rest rest_;
};

template <class C, int kFirstWord>
struct PreparedNumbers<C, kFirstWord, false> {
  static constexpr int kBytes = 0;

  FLASH_INLINE PreparedNumbers(const Params&, Extent, u32) {}
  FLASH_INLINE void next_head(const Params&) {}
  FLASH_INLINE void fetch(u32, Span) {}
  FLASH_INLINE void commit(const Params&, Lds, float) const {}
};

// Reads the numbers of one step's queries from LDS.
template <class C>
class StepNumbers {
 public:
  // One number for each of the lane's columns.
  struct Columns {
    f32x4 quads[C::kStepRows / Arch::kLanesPerRow / 4];
    FLASH_INLINE float operator[](int i) const { return quads[i / 4][i % 4]; }
  };

  FLASH_INLINE StepNumbers(Lds numbers, Step step)
      : numbers_(numbers), first_row_(step.row_in_tile) {}

  FLASH_INLINE Columns read(RowNumber number) const {
    Columns columns;
    FLASH_FOR(quad, int(sizeof columns / sizeof(f32x4))) {
      columns.quads[quad] =
          lds_load<f32x4>(address_of<C>(numbers_, number, first_row_ + column_of(4 * quad)));
    }
    return columns;
  }

  // Where the policy interleaves, call this beside the step's first product. The three functions
  // after it then need not wait for LDS.
  FLASH_INLINE void read_ahead(auto part) {
    if constexpr (kReadsAhead) {
      if (part.is_at(3, 8)) one_offset_ = read_one_offset();
      if (part.is_at(4, 8)) minus_delta_ = read(kMinusDelta);
      if (part.is_at(5, 8)) addend_ = read(kRowAddend);
    }
  }

  FLASH_INLINE bool has_offsets() const {
    return Exponent<C>::any((kReadsAhead ? one_offset_ : read_one_offset()) != 0);
  }
  FLASH_INLINE Columns addend() const { return kReadsAhead ? addend_ : read(kRowAddend); }
  FLASH_INLINE Columns minus_delta() const {
    return kReadsAhead ? minus_delta_ : read(kMinusDelta);
  }

  FLASH_INLINE Columns correction() const {
    return C::kWorksOnBand ? Columns{} : read(kRowCorrection);
  }

 private:
  static constexpr bool kReadsAhead = C::kPolicy.interleaves && C::kPolicy.read_ahead > 0;

  // Between them, the lanes have the offsets of all the step's queries.
  FLASH_INLINE float read_one_offset() const {
    const Lds first = address_of<C>(numbers_, kRowOffset, first_row_ + Arch::lane() % C::kStepRows);
    float offset = lds_load<float>(first);
    FLASH_FOR(n, C::kStepRows / Arch::kWaveSize - 1) {
      if (offset == 0) offset = lds_load<float>(first + (n + 1) * Arch::kWaveSize * 4);
    }
    return offset;
  }

  Lds numbers_;
  int first_row_;
  float one_offset_;
  Columns addend_, minus_delta_;
};

}  // namespace flash
