// What the dK/dV kernel does in addition in the five-product pass: it keeps to a band's queries,
// stores their dS, and carries its sums from band to band.
#pragma once

#include "backward/band.h"

namespace flash {

template <class C, bool = C::kWorksOnBand>
class BandWriter {
  static constexpr int kPatches = ceil_div(C::kStepRows, kPatchRows);  // In one step.

 public:
  // Narrows the mask to the band.
  FLASH_INLINE BandWriter(const Params& p, const Work& work, Mask<C>& mask)
      : band_(p, work.sequence),
        first_key_(work.wave_rows.begin),
        is_storing_slice_(work.slice_begin == 0) {
    const Span seeing = mask.streamed;
    mask.narrow_to(band_.queries);
    // Keys that no query sees get their zeros in the first band.
    has_work = seeing.is_empty() ? p.band.first_tile == 0 : !mask.streamed.is_empty();
    has_earlier_band_ = !seeing.is_empty() && seeing.begin < band_.queries.begin;
    has_later_band_ = !seeing.is_empty() && seeing.end > band_.queries.end;
  }

  bool has_work;

  // Stores a Part of a step's dS. descale_of(row) is the factor that undoes a key's scale.
  FLASH_INLINE void store(Step step, const Mask<C>& mask, const RoundedScores<C>& ds,
                          auto descale_of, auto part) {
    if constexpr (part.kIsFirst) FLASH_FOR(n, kPatches) patches_[n] = patch_of(step, mask, n);
    const u32 first_query = C::kStepRows >= kPatchRows ? 0 : u32(step.first) % kPatchRows;
    // ptxas needs that hint in bf16, and spills with it in fp16.
    const int own_row = C::kIsFp16 ? C::row_in_wave(0) : held_alone<C>(C::row_in_wave(0));
    const u32 key = (C::kWaveRows == kPatchRows ? 0 : first_key_ % kPatchRows) + own_row;
    const u32 lane_offset = Patch<C>::value_at(first_query + column_of(0), key);
    part.for_each([&](int row, int i) {
      if (i % 2 == 0) return;
      const int n = kPatches == 1 ? 0 : column_step(i) / kPatchRows;
      const u32 offset = Patch<C>::value_at(column_step(i) - n * kPatchRows, C::row_step(row));
      // The stores share one check of the bound, except where ptxas would then spill.
      constexpr bool kSharesCheck = kHasAsyncProducts || !C::kIsFp16;
      patches_[n].store_word(lane_offset + (kSharesCheck ? 0 : offset), ds.word(row, i),
                             kSharesCheck ? offset : 0);
    });
    if constexpr (C::kIsFp16 && part.kIsLast) {
      // The lanes of a key hold the same scale, and each stores it for other queries.
      const u32 query = Arch::chunk_in_strip() * kRowsPerScale;
      FLASH_FOR(n, kPatches) FLASH_FOR(row, C::kLaneRows) {
        const u32 offset = Patch<C>::scale_at(first_query + query, key + C::row_step(row));
        patches_[n].store_word(query < min(C::kStepRows, kPatchRows) ? offset : kOutside,
                               bit_cast<u32>(descale_of(row)));
      }
    }
  }

  // Adds the earlier bands' sums to `sums`. Returns whether they are complete, and otherwise leaves
  // them in `so_far` for the next band.
  template <class Side, int kColumns>
  FLASH_INLINE bool complete(Accumulator<Side, kColumns>& sums, const Rows& so_far,
                             const Work& work) const {
    if (!has_earlier_band_ && !has_later_band_) return true;
    const OwnedRows<Side> from(so_far, work, has_earlier_band_), to(so_far, work, has_later_band_);
    // A few loads are in flight at a time, since all of them would not fit the registers.
    constexpr int kQuads = Accumulator<Side, kColumns>::kValues / 4,
                  kInFlight = largest_divisor(kQuads, 4);
    FLASH_FOR(row, C::kLaneRows) FLASH_FOR(group, kQuads / kInFlight) {
      f32x4 earlier[kInFlight];
      FLASH_FOR(n, kInFlight) earlier[n] = from.load_quad(row, group * kInFlight + n);
      FLASH_FOR(n, kInFlight) {
        const int quad = group * kInFlight + n;
        f32x4 total;
        FLASH_FOR(i, 4) total[i] = earlier[n][i] + sums(row, 4 * quad + i);
        FLASH_FOR(i, 4) sums.set(row, 4 * quad + i, total[i]);
        to.store_quad(row, quad, total);
      }
      scheduling_fence();
    }
    return !has_later_band_;
  }

 private:
  // A patch that the mask hides may have no place on its shelf, or that of another.
  FLASH_INLINE Buffer patch_of(Step step, const Mask<C>& mask, int n) const {
    constexpr bool kSkipsHidden = kPatches == 1 && kProductWaves == 1 && !C::kIsInLockstep;
    const int first = step.first + n * kPatchRows;
    const bool is_seen = kSkipsHidden || step.is_whole ||
                         mask.alone_sees_any({first, first + min(C::kStepRows, kPatchRows)});
    return band_.patch(step.head, first, first_key_, is_storing_slice_ && is_seen);
  }

  SequenceInBand<C> band_;
  u32 first_key_;
  bool is_storing_slice_;  // All slices have the same dS.
  bool has_earlier_band_, has_later_band_;
  Buffer patches_[kPatches];  // Of the current step.
};

// In the two-phase pass, all queries are one band, and nothing is stored.
template <class C>
struct BandWriter<C, false> {
  static constexpr bool has_work = true;

  FLASH_INLINE BandWriter(const Params&, const Work&, Mask<C>&) {}
  FLASH_INLINE void store(Step, const Mask<C>&, const RoundedScores<C>&, auto, auto) {}
  FLASH_INLINE bool complete(const auto&, const Rows&, const Work&) const { return true; }
};

}  // namespace flash
