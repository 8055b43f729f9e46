// The correction of dQ in the five-product pass.
//
// Rounding leaves a row of dS with a sum that it should not have, and dQ = dS * K multiplies that
// by any offset that the keys share. Subtracting that sum times a reference key removes it. Any key
// near those that matter will do, so this needs neither P nor another product.
//
// The reference is a mean of four keys, weighted by |dS|: the one with the largest |dS| in each of
// four interleaved classes. A single key would add as much noise as it removes, four add a quarter
// of that, and all of them are keys that the row sees.
#pragma once

#include "block/owned_rows.h"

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

  // Adds `factor` times a row's reference key to its dQ, which must have gone through in_chunks.
  FLASH_INLINE void add_to(Accumulator<C, C::kSliceDim>& dq, int row, float factor, const Params& p,
                           const Work& work) const {
    float lane_total = 0;
    FLASH_FOR(own_class, kLaneClasses) lane_total += tops_[row][own_class].weight();
    const float per_weight = reciprocal(sum_across_row(lane_total));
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
        const float share = has_key ? weight * per_weight * factor : 0;
        const u64 address = start + u64(key) * p.k.row_stride + column_of(0) * kElementBytes;
        // A few loads are in flight at a time, since all of them would not fit the registers.
        using Columns = PackedMatrix<C, min(C::kSliceDim, 4 * kStrip)>;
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

 private:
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
};

}  // namespace flash
