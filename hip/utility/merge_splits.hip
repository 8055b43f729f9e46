// Merges the splits of the forward kernel, in fp32 and in a fixed order. Those have many rows and
// few splits, unlike the decode kernel's in combine.hip.

#include "block/residual.h"
#include "scores/softmax_state.h"
#include "utility/split_chunk.h"

namespace flash {

FLASH_KERNEL(flash_merge_splits, MergeSplitsParams, SplitChunk::kThreads, 1, SplitChunk::kThreads,
             1, 0) {
  const SplitChunk chunk(p.shape);
  if (!chunk.exists()) return;

  SoftmaxState all;
#pragma unroll 4
  for (u32 split = 0; split < p.shape.splits; ++split) {
    all.row_max = fmax(all.row_max, chunk.load(p.part_states, split, kRowMax));
  }
  f32x8 sums = {};
  // How much less than the row sum the rounded weights add up to.
  float rounding_loss = 0;
#pragma unroll 4
  for (u32 split = 0; split < p.shape.splits; ++split) {
    const SoftmaxState own = {chunk.load(p.part_states, split, kRowMax),
                              chunk.load(p.part_states, split, kRowSum)};
    const f32x8 part = chunk.load(p.parts, split);
    if (own.row_sum == 0) continue;
    const float gap = p.residual.data ? chunk.load(p.part_states, split, kRoundingGap) : 0;
    const float weight = own.sum_relative_to(all.row_max, p.logit_scale_log2);
    all.row_sum += weight;
    rounding_loss += weight * gap * reciprocal(1 + gap);
    FLASH_FOR(n, kChunk) sums[n] = fma(weight, part[n], sums[n]);
  }

  const bool is_empty = all.row_sum == 0;
  const f32x8 out = sums * (is_empty ? 0 : 1 / all.row_sum);
  chunk.store(p.out, out);
  chunk.store(p.lse, 0, all.lse(p.logit_scale));
  chunk.store(p.state, kRowMax, all.row_max);
  chunk.store(p.state, kRowSum, all.row_sum);
  if (!p.residual.data) return;
  const float gap = is_empty ? 0 : rounding_loss / (all.row_sum - rounding_loss);
  chunk.store_pairs(p.residual, [&](auto type, int n) {
    return residual_of(type, out[n], gap) | u32(residual_of(type, out[n + 1], gap)) << 16;
  });
}

}  // namespace flash
