// Adds up the splits of the decode kernel, in fp32 and in a fixed order.
//
// There are few rows and many splits, so unlike in merge.hip a whole block works on one row: each
// team of threads sums every kTeams-th split, and the teams' sums meet in LDS.

#include "base/cache_params.h"
#include "scores/softmax.h"
#include "tile/format.h"

namespace flash {

constexpr int kThreads = 256;
constexpr int kMostColumns = 256;
constexpr int kTeamThreads = kMostColumns / 4;
constexpr int kTeams = kThreads / kTeamThreads;
static_assert(kMostSplits <= kThreads && kMostColumns <= kThreads);

// In LDS: each split's maximum, its weight, and each team's sums.
constexpr int kMaxima = 0;
constexpr int kWeights = kMaxima + kMostSplits * sizeof(float);
constexpr int kSums = kWeights + kMostSplits * sizeof(float);
constexpr int kLdsBytes = kSums + kTeams * kMostColumns * sizeof(float);

// Every thread publishes its value, and gets those of all splits combined.
template <class Combine>
FLASH_INLINE float across_splits(Lds room, u32 splits, float own, float none, Combine combine) {
  lds_store(room + thread_index() * sizeof(float), own);
  barrier();
  float all = none;
  for (u32 split = 0; split < splits; split += 4) {
    const f32x4 four = lds_load<f32x4>(room + split * sizeof(float));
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

  RowState own, all;
  if (thread < p.splits) {
    const u32 part = thread * p.batch + batch;
    own.maximum = global_load<float>(p.part_states.address(part, head, query, kMaximum));
    own.sum = global_load<float>(p.part_states.address(part, head, query, kSum));
  }
  all.maximum = across_splits(lds + kMaxima, p.splits, own.maximum, -kInfinity,
                              [](float a, float b) { return fmax(a, b); });
  const float weight =
      own.sum == 0 ? 0 : own.sum * exp2_of_gap(own.maximum, all.maximum, p.log2_factor, 0);
  all.sum =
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
    FLASH_FOR(n, kTeams)
    sum += lds_load<float>(lds + kSums + (n * kMostColumns + thread) * sizeof(float));
    store(p.format, p.out.address(batch, head, query, thread), all.sum == 0 ? 0 : sum / all.sum);
  }
  if (thread != 0) return;
  if (p.lse.data) global_store(p.lse.address(batch, head, query, 0), all.lse(p.score_unit));
  if (p.state.data) {
    global_store(p.state.address(batch, head, query, kMaximum), all.maximum);
    global_store(p.state.address(batch, head, query, kSum), all.sum);
  }
}

}  // namespace flash
