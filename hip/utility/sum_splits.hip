// Adds up the splits of a backward kernel, in fp32 and in a fixed order.

#include "backward/split_terms.h"
#include "utility/split_chunk.h"

namespace flash {

FLASH_KERNEL(flash_sum_splits, SumSplitsParams, SplitChunk::kThreads, 1, SplitChunk::kThreads, 1,
             0) {
  const SplitChunk chunk(p.shape);
  if (!chunk.exists()) return;

  f32x8 sums[2] = {};
  FLASH_FOR(n, 2) {
    if (!chunk.is_in(p.parts[n])) continue;
#pragma unroll 4
    for (u32 split = 0; split < p.shape.splits; ++split) sums[n] += chunk.load(p.parts[n], split);
  }

  if (p.part_terms.data) {
    // Each split has seen a part of the row's keys: see backward/delta.h.
    float delta_correction = 0, dq_correction = 0, rounding = 0, mass = 0;
#pragma unroll 4
    for (u32 split = 0; split < p.shape.splits; ++split) {
      delta_correction += chunk.load(p.part_terms, split, kDeltaCorrection);
      dq_correction += chunk.load(p.part_terms, split, kDqCorrection);
      if (!p.is_capped) continue;
      rounding += chunk.load(p.part_terms, split, kCappedRounding);
      mass += chunk.load(p.part_terms, split, kCappedMass);
    }
    if (mass > 0) FLASH_FOR(n, kChunk) sums[0][n] = fma(-rounding / mass, sums[1][n], sums[0][n]);
    chunk.store(p.row_terms, kDelta, chunk.load(p.part_terms, 0, kDelta));
    chunk.store(p.row_terms, kDeltaCorrection, delta_correction);
    chunk.store(p.row_terms, kDqCorrection, dq_correction);
    chunk.store(p.row_terms, kDoutBound, chunk.load(p.part_terms, 0, kDoutBound));
    if (!p.sums[1].data)
      FLASH_FOR(n, kChunk) sums[0][n] = fma(-dq_correction, sums[1][n], sums[0][n]);
  }
  FLASH_FOR(n, 2) {
    if (chunk.is_in(p.sums[n])) chunk.store(p.sums[n], sums[n]);
  }
}

}  // namespace flash
