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

// In LDS: each thread's maximum, its weight, and each team's sums.
constexpr int kMaxima = 0;
constexpr int kWeights = kMaxima + kThreads * sizeof(float);
constexpr int kSums = kWeights + kThreads * sizeof(float);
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
  const Params& call = p.call;
  const u32 row = block_index(call.grid), thread = thread_index();
  if (row >= call.grid.blocks) return;
  // The shape of the parts.
  const u32 splits = call.splits.of_rows, columns = p.parts.columns;
  const u32 batches = call.takes_few ? call.sequences : call.batch;
  const u32 rows = call.takes_few ? call.few_queries : call.queries.rows;
  const u32 head = row % call.heads, query = row / call.heads % rows;
  const u32 batch = uniform(row / call.heads / rows);

  Extent queries = {.batch = batch};
  if (call.takes_few) {
    queries = for_this_launch(call, extent_of(call, call.queries, batch));
    if (query >= u32(queries.length)) return;
  }

  SoftmaxState own, all;
  if (thread < splits) {
    const u32 part = thread * batches + batch;
    own.row_max = global_load<float>(p.part_states.address(part, head, query, kRowMax));
    own.row_sum = global_load<float>(p.part_states.address(part, head, query, kRowSum));
  }
  all.row_max = across_splits(lds + kMaxima, splits, own.row_max, -kInfinity,
                              [](float a, float b) { return fmax(a, b); });
  const float weight =
      own.row_sum == 0 ? 0 : own.sum_relative_to(all.row_max, call.logit_scale_log2);
  all.row_sum =
      across_splits(lds + kWeights, splits, weight, 0, [](float a, float b) { return a + b; });

  const u32 team = thread / kTeamThreads, column = thread % kTeamThreads * 4;
  f32x4 sums = {};
  if (column < columns) {
    // Unrolled, so that several loads are in flight.
#pragma unroll 8
    for (u32 split = team; split < splits; split += kTeams) {
      const u64 start = p.parts.address(split * batches + batch, head, query);
      const f32x4 part = global_load<f32x4>(start + column * sizeof(float));
      const float its_weight = lds_load<float>(lds + kWeights + split * sizeof(float));
      FLASH_FOR(i, 4) sums[i] = fma(its_weight, part[i], sums[i]);
    }
  }
  lds_store(lds + kSums + thread * sizeof(f32x4), sums);
  barrier();

  if (thread < columns) {
    float sum = 0;
    FLASH_FOR(n, kTeams) {
      sum += lds_load<float>(lds + kSums + (n * kMaxColumns + thread) * sizeof(float));
    }
    store(p.format,
          call.out.address(queries.batch, head, queries.first + query) +
              thread * (p.format == kFp32 ? 4 : 2),
          all.row_sum == 0 ? 0 : sum / all.row_sum);
  }
  if (thread != 0) return;
  const auto store_number = [&](const Elements& tensor, int number, float value) {
    if (!tensor.data) return;
    global_store(tensor.address(queries.batch, head, queries.first + query, number), value);
  };
  store_number(call.lse, 0, all.lse(call.logit_scale));
  store_number(call.state, kRowMax, all.row_max);
  store_number(call.state, kRowSum, all.row_sum);
}

}  // namespace flash
