// The correction of dQ in the five-product pass.
//
// Rounding leaves a row of dS with a sum that it should not have, and dQ = dS * K multiplies that
// by any offset that the keys share. Subtracting that sum times a reference key removes it. Any key
// near those that matter will do, so this needs neither P nor a whole second product.
//
// The reference is a mean of some of the keys that the row sees, weighted by |dS|:
//
// - The one with the largest |dS| in each of four interleaved classes. These serve a row that looks
//   at few keys. A single key would add as much noise as it removes, and four add a quarter of
//   that.
// - All the keys of every so many steps. These serve a row that spreads over thousands, whose dQ is
//   far smaller than any one key. A small error in delta, times the four alone, would swamp it.
#pragma once

#include "block/owned_rows.h"
#include "block/step.h"
#include "tile/product.h"

namespace flash {

template <class C>
class ReferenceKey {
  static constexpr int kClasses = 4;
  static constexpr int kLaneClasses = kClasses / Arch::kLanesPerRow;
  // A magnitude has the number of its value in these bits, which a 16-bit element leaves free. So a
  // plain integer maximum finds both.
  static constexpr u32 kIndexBits = 31;
  static_assert(Scores<C>::kValues <= kIndexBits + 1);

 public:
  // Takes note of the step that starts at key `first`.
  FLASH_INLINE void consider(const Scores<C>& ds, int first) {
    FLASH_FOR(row, C::kLaneRows) FLASH_FOR(own_class, kLaneClasses) {
      Top& top = tops_[row][own_class];
      u32 largest = top.magnitude;
      FLASH_FOR(n, ds.kValues / kLaneClasses) {
        const int i = n * kLaneClasses + own_class;
        largest = max(largest, (bit_cast<u32>(ds(row, i)) & (0x7fffffff & ~kIndexBits)) | i);
      }
      top = {largest, largest == top.magnitude ? top.first : first};
    }
  }

  // Adds the step's keys to the sample, if it is one of the few. `ds` has the row's GradientScale.
  FLASH_INLINE void sample(RoundedScores<C> ds, Step step, const auto& keys) {
    if (!FLASH_RARELY(u32(step.first) / C::kStepRows % C::kPolicy.steps_per_sample == 0)) return;
    FLASH_FOR(row, C::kLaneRows) {
      ds.change_words(row, [](u32 pair) { return pair & 0x7fff7fff; });
      sample_weights_[row] += ds.lane_sum(row);
    }
    multiply_add(sample_, ds, keys.by_columns(step.for_reading_again()));
  }

  // Follows a change of the row's GradientScale.
  FLASH_INLINE void scale_row(int row, float factor) {
    sample_.scale_row(row, factor);
    sample_weights_[row] *= factor;
  }

  // Makes key 0 the row's reference, all alone.
  FLASH_INLINE void keep_to_first_key(int row) {
    scale_row(row, 0);
    FLASH_FOR(own_class, kLaneClasses) tops_[row][own_class] = {};
    if (Arch::chunk_in_strip() == 0) tops_[row][0].magnitude = bit_cast<u32>(1.0f);
  }

  // Adds factors[row] times each row's reference key to its dQ, and puts that in_chunks. The sample
  // must be without its scale by now.
  FLASH_INLINE void add_to(Accumulator<C, C::kSliceDim>& dq, const float* factors, const Params& p,
                           const Work& work) const {
    float per_weight[C::kLaneRows];
    FLASH_FOR(row, C::kLaneRows) {
      float lane_total = sample_weights_[row];
      FLASH_FOR(own_class, kLaneClasses) lane_total += tops_[row][own_class].weight();
      const float total = sum_across_row(lane_total);
      per_weight[row] = total >= __FLT_MIN__ ? factors[row] * reciprocal(total) : 0;
    }
    dq.assign([&](int row, int i) { return fma(per_weight[row], sample_(row, i), dq(row, i)); });
    dq = in_chunks(dq);
    FLASH_FOR(row, C::kLaneRows) add_tops(dq, row, per_weight[row], p, work);
  }

 private:
  FLASH_INLINE void add_tops(Accumulator<C, C::kSliceDim>& dq, int row, float per_weight,
                             const Params& p, const Work& work) const {
    const u64 start =
        head_start(p.k, work.streamed, work.kv_head) + work.slice_begin * kElementBytes;
    FLASH_FOR(own_class, kLaneClasses) {
      const Top top = tops_[row][own_class];
#pragma nounroll
      for (int lane = 0; lane < Arch::kLanesPerRow; ++lane) {
        const float weight = bit_cast<float>(from_lane_of_row(bit_cast<u32>(top.weight()), lane));
        const u32 key = from_lane_of_row(top.key(), lane);
        // A class with no dS has no key that the row is known to see.
        const bool has_key = weight >= __FLT_MIN__ && key < u32(work.streamed.length);
        const float share = has_key ? weight * per_weight : 0;
        const u64 address = start + u64(key) * p.k.row_stride + column_of(0) * kElementBytes;
        // A few loads are in flight at a time, since all of them would not fit the registers.
        using Columns = PackedMatrix<C, largest_divisor(C::kSliceDim / kStrip, 4) * kStrip>;
        constexpr int kValues = Columns::kStrips * kChunk;
        FLASH_FOR(group, C::kSliceDim / kStrip / Columns::kStrips) {
          Columns columns;
          FLASH_FOR(strip, Columns::kStrips) {
            const int i = group * kValues + strip * kChunk;
            const bool is_inside = has_key && work.slice_begin + column_of(i) < p.k.columns;
            columns.chunks[strip][row] =
                is_inside ? global_load<Chunk>(address + column_step(i) * kElementBytes) : Chunk{};
          }
          FLASH_FOR(n, kValues) {
            const int i = group * kValues + n;
            dq.set(row, i, fma(share, columns(row, n), dq(row, i)));
            compute_here(dq(row, i));
          }
        }
      }
    }
  }

  struct Top {
    u32 magnitude = 0;
    int first = 0;  // Of the step that it is in.

    FLASH_INLINE float weight() const { return bit_cast<float>(magnitude & ~kIndexBits); }
    FLASH_INLINE u32 key() const { return first + column_of(magnitude & kIndexBits); }
  };

  // The value that one of the lanes of this row has.
  static FLASH_INLINE u32 from_lane_of_row(u32 value, int lane) {
    const auto either = [](float a, float b) {
      return bit_cast<float>(bit_cast<u32>(a) | bit_cast<u32>(b));
    };
    return bit_cast<u32>(
        Arch::across_row(bit_cast<float>(Arch::chunk_in_strip() == lane ? value : 0), either));
  }

  Top tops_[C::kLaneRows][kLaneClasses];
  // The sums of |dS| * K and, over this lane's values, of |dS|.
  Accumulator<C, C::kSliceDim> sample_;
  float sample_weights_[C::kLaneRows] = {};
};

}  // namespace flash
