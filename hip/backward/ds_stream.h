// What streams past the queries in the five-product pass's dQ kernel: K through LDS, and each
// wave's own dS straight into its registers.
#pragma once

#include "backward/band.h"
#include "block/stream.h"

namespace flash {

template <class C>
class DsStream {
  // Of the widest keys, a block loads only its own slice.
  static constexpr bool kLoadsSlice = C::kHeadDim > kWidestOrdinaryHead;
  using Keys =
      StreamedTensor<Either<kLoadsSlice, WithHeadDim<C, C::kSliceDim, 1, 1>, C>, kByColumns, 0>;
  static_assert(C::kBlockRows == kBandTileRows && C::kStepRows == kPatchRows);
  static constexpr int kSteps = C::kTileRows / C::kStepRows;
  static constexpr int kValues = Scores<C>::kValues;
  // In fp16, a wave passes its patches' scales through LDS, since all its lanes need the same ones.
  static constexpr int kScaleLines = C::kIsFp16 ? C::kWaveRows / kRowsPerScale : 0;
  static constexpr int kScaleLoads = ceil_div(kScaleLines * kPatchRows, Arch::kWaveSize);
  static constexpr int kStepScaleBytes = kScaleLoads * Arch::kWaveSize * sizeof(float);

 public:
  static constexpr int kStageBytes = Keys::kEnd + C::kWaves * kSteps * kStepScaleBytes;

  Keys k;
  u32 head;
  Span remaining;

  FLASH_INLINE DsStream(const Params& p, const Work& work, Span keys)
      : k(p.k, work, work.kv_head, kLoadsSlice ? work.slice_begin : 0),
        head(work.head),
        remaining(keys),
        band_(p, work.sequence),
        first_query_(work.wave_rows.begin) {}

  FLASH_INLINE void advance(bool) { remaining.begin += C::kTileRows; }

  FLASH_INLINE void fetch(Lds stage, AllValues<C> at_once) {
    k.fetch(stage, remaining, at_once, 0);
    const u32 first_query = first_query_ % kPatchRows;
    const u32 lane_offset = Patch<C>::value_at(first_query + C::row_in_wave(0), column_of(0));
    FLASH_FOR(step, kSteps) {
      const int first = remaining.begin + step * C::kStepRows;
      const Buffer patch = band_.patch(head, first_query_, first, first < remaining.end);
      FLASH_FOR(row, C::kLaneRows) FLASH_FOR(quad, kValues / 4) {
        fetched_[step][row][quad] =
            patch.load(lane_offset, Patch<C>::value_at(C::row_step(row), column_step(4 * quad)));
      }
      FLASH_FOR(n, kScaleLoads) {
        fetched_scales_[step][n] =
            patch.load_word(Patch<C>::scale_at(first_query, n * Arch::kWaveSize + Arch::lane()));
      }
    }
  }

  FLASH_INLINE void commit(Lds stage) {
    k.commit(stage);
    const bool is_second_query = C::row_in_wave(0) % 2;
    FLASH_FOR(step, kSteps) {
      FLASH_FOR(row, C::kLaneRows) FLASH_FOR(word, kValues / 2) {
        const Chunk keys = fetched_[step][row][word / 2];
        ds_[step].set_word(
            row, 2 * word,
            pick_elements(keys[word % 2 * 2], keys[word % 2 * 2 + 1], is_second_query));
      }
      FLASH_FOR(n, kScaleLoads) {
        lds_store(scales(stage, step) + scale_offset(n * Arch::kWaveSize + Arch::lane()),
                  fetched_scales_[step][n]);
      }
    }
  }

  // A step's dS as it was stored. What the mask hides may never have been written.
  FLASH_INLINE const RoundedScores<C>& stored(Step step) const {
    return ds_[step.row_in_tile / C::kStepRows];
  }

  // The same in fp32, without the keys' scales.
  FLASH_INLINE Scores<C> widened(Step step) const {
    Scores<C> ds;
    ds.assign([&](int row, int i) { return stored(step)(row, i); });
    if constexpr (C::kIsFp16) {
      FLASH_FOR(row, C::kLaneRows) FLASH_FOR(quad, kValues / 4) {
        const int line = u32(C::row_in_wave(row)) / kRowsPerScale;
        const f32x4 descales =
            lds_load<f32x4>(scales(step.stage, step.row_in_tile / C::kStepRows) +
                            scale_offset(line * kPatchRows + column_of(4 * quad)));
        FLASH_FOR(i, 4) ds.set(row, 4 * quad + i, ds(row, 4 * quad + i) * descales[i]);
      }
    }
    return ds;
  }

  // Reads a row's dS for key 0 again, without that key's scale. It is garbage if the row does
  // not see the key.
  static FLASH_INLINE float of_first_key(const Params& p, const Work& work, int row) {
    const u32 first_query = work.wave_rows.begin;
    const Buffer patch = SequenceInBand<C>(p, work.sequence).patch(work.head, first_query, 0, true);
    const u32 query = first_query % kPatchRows + opaque(C::row_in_wave(row));
    const u32 pair = patch.load_word(Patch<C>::value_at(query, 0));
    const float ds = Arch::widen(typename C::Element{}, pair >> query % 2 * 16, 0);
    return C::kIsFp16 ? ds * bit_cast<float>(patch.load_word(Patch<C>::scale_at(query, 0))) : ds;
  }

 private:
  // Where a wave has two lines, the second has its quads swapped in pairs, to use other banks.
  static FLASH_INLINE u32 scale_offset(u32 index) {
    return (kScaleLines > 1 ? index ^ index / kPatchRows * 4 : index) * sizeof(float);
  }

  FLASH_INLINE Lds scales(Lds stage, int step) const {
    return stage + (Keys::kEnd + (wave_ * kSteps + step) * kStepScaleBytes);
  }

  SequenceInBand<C> band_;
  u32 first_query_;
  int wave_ = wave_index();
  Chunk fetched_[kSteps][C::kLaneRows][kValues / 4];
  u32 fetched_scales_[kSteps][max(kScaleLoads, 1)];
  RoundedScores<C> ds_[kSteps];
};

}  // namespace flash
