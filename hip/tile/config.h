// A kernel's sizes, from its family's header in arch/. docs/new-family.md has that interface.
#pragma once

#include FLASH_FAMILY_HEADER

namespace flash {

// The lanes that share an owned row hold a chunk each of every strip of its columns.
constexpr int kStrip = Arch::kLanesPerRow * kChunk;

// The strips that one matrix product sums over. Only gfx950's for fp8 takes more than one.
template <class Family>
constexpr int kStripsOf = 1;
template <class Family>
  requires(Family::kStripsPerProduct > 1)
constexpr int kStripsOf<Family> = Family::kStripsPerProduct;
constexpr int kProductStrips = kStripsOf<Arch>;

// The owned rows of one matrix that a lane has a share in.
constexpr int kLaneRowsPerMatrix = Arch::kMatrixRows * Arch::kLanesPerRow / Arch::kWaveSize;

// A general kernel has the options that touch every score: softcap, ALiBi, bias, mask and dropout.
template <class T, int kDim, Pass kPass, bool kGeneral>
struct Config {
  using Element = T;
  // Arch, for members that only some families have: through here they are looked up at their use.
  using Family = Arch;
  static constexpr bool kIsFp16 = kSame<T, fp16>;
  static constexpr bool kIsFp32 = kSame<T, fp32>;
  static constexpr bool kIsFp8 = kSame<T, fp8>;
  static constexpr int kHeadDim = kDim;
  static constexpr bool kOwnsKeys = kPass == Pass::kKeyValue;
  static constexpr bool kIsGeneral = kGeneral;

  static constexpr Policy kPolicy = Arch::policy(kPass, kDim, kGeneral);
  static constexpr int kWaves = kPolicy.waves;
  static constexpr int kStacked = kPolicy.stacked;
  static constexpr int kTileRows = kPolicy.tile_rows;
  static constexpr int kStepRows = kPolicy.step_rows;
  static constexpr int kBuffers = kPolicy.buffers;
  static constexpr int kSlices = kPolicy.slices;

  static constexpr int kThreads = kWaves * Arch::kWaveSize;
  static constexpr int kLaneRows = kStacked * kLaneRowsPerMatrix;
  static constexpr int kWaveRows = kStacked * Arch::kMatrixRows;
  static constexpr int kBlockRows = kWaves * kWaveRows;
  static constexpr int kSliceDim = kDim / kSlices;

  static_assert(kTileRows % kStepRows == 0 && kStepRows % Arch::kMatrixColumns == 0);
  static_assert(kSliceDim % Arch::kMatrixColumns == 0);

  // The rows from a lane's first owned row to its row number `row`. They are evenly spaced.
  static constexpr int row_step(int row) { return row * (Arch::kMatrixRows / kLaneRowsPerMatrix); }

  static FLASH_INLINE int row_in_wave(int row) { return Arch::first_row() + row_step(row); }
};

}  // namespace flash
