// Merges the splits of the decode kernel, in fp32 and in a fixed order.
//
// There are few rows and many splits, so unlike in merge.hip a whole block works on one row. Its
// threads form teams that each cover the row's columns. A team sums every kTeams-th split, and the
// teams' sums are added through LDS.

#include "base/cache_params.h"
#include "block/work.h"
#include "scores/softmax_state.h"
#include "tile/format.h"

namespace flash {

constexpr int kMaxColumns = FLASH_MAX_HEAD_DIM;
// There is a thread for each split, and one for each column.
constexpr int kThreads = max(kMaxSplits, kMaxColumns);
// In a team, each thread sums four columns.
constexpr int kTeamThreads = kMaxColumns / 4;
constexpr int kTeams = kThreads / kTeamThreads;
static_assert(kTeams * kTeamThreads == kThreads);

// In LDS: each split's maximum, its weight, and each team's sums.
constexpr int kMaxima = 0;
constexpr int kWeights = kMaxima + kMaxSplits * sizeof(float);
constexpr int kSums = kWeights + kMaxSplits * sizeof(float);
constexpr int kLdsBytes = kSums + kTeams * kMaxColumns * sizeof(float);

// A reduction over the splits. Thread s brings the value of split s, or `identity` if there is
// none, and every thread gets the result.
template <class Combine>
FLASH_INLINE float across_splits(Lds lds, u32 splits, float own, float identity, Combine combine) {
  lds_store(lds + thread_index() * sizeof(float), own);
  barrier();
  float all = identity;
  for (u32 split = 0; split < splits; split += 4) {
    const f32x4 four = lds_load<f32x4>(lds + split * sizeof(float));
    FLASH_FOR(i, 4) all = combine(all, four[i]);
  }
  return all;
}

FLASH_KERNEL(flash_combine, CombineParams, kThreads, 1, 1, 1, kLdsBytes) {
  const Lds lds = lds_allocate<kLdsBytes>();
  const u32 row = block_index(p.grid), thread = thread_index();
  if (row >= p.grid.blocks) return;
  const u32 head = row % p.heads, query = row / p.heads % p.queries,
            batch = row / p.heads / p.queries;

  SoftmaxState own, all;
  if (thread < p.splits) {
    const u32 part = thread * p.batch + batch;
    own.row_max = global_load<float>(p.part_states.address(part, head, query, kRowMax));
    own.row_sum = global_load<float>(p.part_states.address(part, head, query, kRowSum));
  }
  all.row_max = across_splits(lds + kMaxima, p.splits, own.row_max, -kInfinity,
                              [](float a, float b) { return fmax(a, b); });
  const float weight = own.row_sum == 0 ? 0 : own.sum_relative_to(all.row_max, p.logit_scale_log2);
  all.row_sum =
      across_splits(lds + kWeights, p.splits, weight, 0, [](float a, float b) { return a + b; });

  const u32 team = thread / kTeamThreads, column = thread % kTeamThreads * 4;
  f32x4 sums = {};
  if (column < p.columns) {
    // Unrolled, so that several loads are in flight.
#pragma unroll 8
    for (u32 split = team; split < p.splits; split += kTeams) {
      const u64 start = p.parts.address(split * p.batch + batch, head, query);
      const f32x4 part = global_load<f32x4>(start + column * sizeof(float));
      const float its_weight = lds_load<float>(lds + kWeights + split * sizeof(float));
      FLASH_FOR(i, 4) sums[i] = fma(its_weight, part[i], sums[i]);
    }
  }
  lds_store(lds + kSums + thread * sizeof(f32x4), sums);
  barrier();

  if (thread < p.columns) {
    float sum = 0;
    FLASH_FOR(n, kTeams) {
      sum += lds_load<float>(lds + kSums + (n * kMaxColumns + thread) * sizeof(float));
    }
    store(p.format, p.out.address(batch, head, query, thread),
          all.row_sum == 0 ? 0 : sum / all.row_sum);
  }
  if (thread != 0) return;
  if (p.lse.data) global_store(p.lse.address(batch, head, query, 0), all.lse(p.logit_scale));
  if (p.state.data) {
    global_store(p.state.address(batch, head, query, kRowMax), all.row_max);
    global_store(p.state.address(batch, head, query, kRowSum), all.row_sum);
  }
}

}  // namespace flash
