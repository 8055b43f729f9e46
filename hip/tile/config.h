// A kernel's compile-time sizes. They follow from the `Arch` in its family's header, whose
// interface docs/kernels.md describes.
#pragma once

#include FLASH_FAMILY_HEADER

namespace flash {

// Arch::kLanesPerRow lanes share each owned row. A strip is a run of columns in which each of them
// holds one chunk.
constexpr int kStrip = Arch::kLanesPerRow * kChunk;

// How many strips one matrix product sums over. That is one, except for gfx950's fp8 product.
template <class Family>
constexpr int kStripsOf = 1;
template <class Family>
  requires(Family::kStripsPerProduct > 1)
constexpr int kStripsOf<Family> = Family::kStripsPerProduct;
constexpr int kProductStrips = kStripsOf<Arch>;

// How many instructions one matrix product is issued in. That is one, except on CDNA 2 and 3.
template <class Family>
constexpr int kInstructionsOf = 1;
template <class Family>
  requires(Family::kInstructionsPerProduct > 1)
constexpr int kInstructionsOf<Family> = Family::kInstructionsPerProduct;
constexpr int kProductInstructions = kInstructionsOf<Arch>;

// How many waves issue a matrix product together. That is one, except on Hopper. There a product
// also runs in the background until it is waited for, and reads its right side from LDS by itself.
template <class Family>
constexpr int kWavesOf = 1;
template <class Family>
  requires(Family::kWavesPerProduct > 1)
constexpr int kWavesOf<Family> = Family::kWavesPerProduct;
constexpr int kProductWaves = kWavesOf<Arch>;
constexpr bool kHasAsyncProducts = kProductWaves > 1;

// Of one matrix instruction's owned rows, how many a lane holds values of.
constexpr int kLaneRowsPerMatrix = Arch::kMatrixRows * Arch::kLanesPerRow / Arch::kWaveSize;

// A general kernel has the options that touch every score: softcap, ALiBi, bias, mask and dropout.
template <class T, int kDim, int kDimOfValues, Pass kPass, bool kGeneral>
struct Config {
  using Element = T;
  // The same as Arch. As a dependent name, it lets a template mention members that only some
  // families have.
  using Family = Arch;
  static constexpr bool kIsFp16 = kSame<T, fp16>;
  static constexpr bool kIsFp32 = kSame<T, fp32>;
  static constexpr bool kIsFp8 = kSame<T, fp8>;
  // Of Q and K, and of V and the output. See OfValues.
  static constexpr int kHeadDim = kDim, kValueDim = kDimOfValues;
  static constexpr bool kDecodes = loop_of(kPass) == Pass::kDecode || kPass == Pass::kOneWaveDecode;
  static constexpr bool kIsLatent = kPass == Pass::kLatent;
  static constexpr bool kIsForward = loop_of(kPass) == Pass::kForward || kDecodes;
  static constexpr bool kOwnsKeys = loop_of(kPass) == Pass::kDkv;
  static constexpr bool kIsDbias = kPass == Pass::kDbias;
  static constexpr bool kSavesResidual = kPass == Pass::kForwardWithResidual;
  static constexpr bool kWorksOnBand = kPass == Pass::kBandDkv || kPass == Pass::kBandDq;
  static constexpr bool kIsGeneral = kGeneral;
  static constexpr bool kIsSparse = is_sparse(kPass);
  // Whether its stream can pass over hidden rows. See block/route.h.
  static constexpr bool kFollowsRoute = kIsSparse || (kGeneral && !kDecodes);
  // Whether several blocks may share the streamed rows of one tile of owned rows. See work.h.
  static constexpr bool kMaySplit = kIsForward || kOwnsKeys || loop_of(kPass) == Pass::kDq;

  static constexpr Policy kPolicy = [] {
    if constexpr (kPass == Pass::kPrepare || kPass == Pass::kBandDq) {
      return memory_bound_policy<Arch>(kPass, kDim, kIsFp16);
    } else {
      return policy_of<Arch>(kPass, kDim, kGeneral, kIsFp16);
    }
  }();
  // Whether a tile's second product runs one trip of the loop after its first.
  // Not on Hopper, where the products of other blocks fill the time of a block's softmax.
  static constexpr bool kIsPipelined =
      loop_of(kPass) == Pass::kForward && kPolicy.interleaves && !kHasAsyncProducts;
  static constexpr int kWaves = kPolicy.waves;
  static constexpr int kStacked = kPolicy.stacked;
  static constexpr int kTileRows = kPolicy.tile_rows;
  static constexpr int kStepRows = kPolicy.step_rows;
  static constexpr int kBuffers = kPolicy.buffers;
  static constexpr int kSlices = kPolicy.slices;
  static constexpr int kTeam = kPolicy.team;
  // A score is the sum of so many parts of the head dim. A saved softmax state fits only scores
  // with the very bits that it was made from, so the forward pass takes the parts of the backward
  // one.
  static constexpr int kScoreParts =
      loop_of(kPass) == Pass::kForward ? Arch::policy(Pass::kDq, kDim, kGeneral).team : kTeam;
  // Whether a step has barriers inside it, so that no wave may skip one.
  static constexpr bool kIsInLockstep = kTeam > 1 || kPolicy.takes_turns;

  static constexpr int kThreads = kWaves * Arch::kWaveSize;
  static constexpr int kLaneRows = kStacked * kLaneRowsPerMatrix;
  static constexpr int kWaveRows = kStacked * Arch::kMatrixRows;
  static constexpr int kBlockRows = kWaves / kTeam * kWaveRows;
  // The columns that a wave has of its inputs, and of its results.
  static constexpr int kWaveDim = kDim / kTeam;
  static constexpr int kSliceDim = kWaveDim / kSlices;

  static_assert(kTileRows % kStepRows == 0 && kStepRows % Arch::kMatrixColumns == 0);
  static_assert(kSliceDim % Arch::kMatrixColumns == 0 && (kTeam == 1 || kSlices == 1));

  // The first column of a wave's results, from that in a tensor as wide as Q.
  static constexpr int own_slice(int slice_begin) { return slice_begin; }

  // A wave's team within the block, and its number within the team.
  static FLASH_INLINE int team() { return kTeam == 1 ? wave_index() : u32(wave_index()) / kTeam; }
  static FLASH_INLINE int member() { return kTeam == 1 ? 0 : u32(wave_index()) % kTeam; }

  // The distance in the wave's rows from a lane's first row to its row number `row`.
  static constexpr int row_step(int row) { return row * (Arch::kMatrixRows / kLaneRowsPerMatrix); }

  static FLASH_INLINE int row_in_wave(int row) { return Arch::first_row() + row_step(row); }
};

// The same kernel, as a tensor of another head dim sees it.
template <class C, int kDim, int kOwnTeam = C::kTeam, int kOwnSlices = C::kSlices>
struct WithHeadDim : C {
  static constexpr int kHeadDim = kDim, kTeam = kOwnTeam, kSlices = kOwnSlices;
  static constexpr int kWaveDim = kDim / kTeam, kSliceDim = kWaveDim / kSlices;
  static_assert(kSliceDim % Arch::kMatrixColumns == 0);

  static constexpr int own_slice(int slice_begin) {
    return kTeam * kSlices == 1 ? 0 : u32(slice_begin) / C::kSliceDim * kSliceDim;
  }
};

// For V, the output and their gradients.
template <class C>
using OfValues = Either<C::kValueDim == C::kHeadDim, C, WithHeadDim<C, C::kValueDim>>;

}  // namespace flash
