// Merges results over disjoint keys. src/problem/merge.rs defines the arithmetic.

#include "block/work.h"
#include "scores/softmax_state.h"
#include "tile/format.h"

namespace flash {

constexpr int kMaxParts = 32;

// These mirror the structs of the same names in src/gpu/launch/merge.rs, field for field.
struct MergePart {
  Elements out, state;
  Format format;
  u32 is_lse;
  float score_factor;
  u32 padding;
};

struct MergeParams {
  Elements out, lse, state;
  u64 rows;  // Over all batches and heads.
  Grid grid;
  u32 queries;
  u32 heads;
  u32 columns;
  Format format;
  float logit_scale;
  float logit_scale_log2;
  u32 part_count;
  u32 padding;
  MergePart parts[kMaxParts];
};

static_assert(sizeof(MergePart) == 96 && __builtin_offsetof(MergeParams, parts) == 168);

constexpr int kThreads = 256;
constexpr int kThreadsPerRow = 32;
constexpr int kBlockRows = kThreads / kThreadsPerRow;
// The columns that a thread sums at once, so that they share each part's weight.
constexpr int kThreadColumns = 4;

struct Row {
  u64 batch;
  u32 head, query;

  FLASH_INLINE u64 address(const Elements& tensor, u32 column) const {
    return tensor.address(batch, head, query, column);
  }
};

FLASH_INLINE SoftmaxState state_of(const MergePart& part, Row row) {
  const float first = global_load<float>(row.address(part.state, kRowMax));
  const float sum = part.is_lse ? (fabs(first) == kInfinity ? 0 : 1)
                                : global_load<float>(row.address(part.state, kRowSum));
  return {sum == 0 ? -kInfinity : first * part.score_factor, sum};
}

FLASH_INLINE void merge_row(const MergeParams& p, Row row) {
  float row_max = -kInfinity, sum = 0;
  const auto weight = [&](SoftmaxState state) {
    return state.sum_relative_to(row_max, p.logit_scale_log2);
  };
  for (u32 n = 0; n < p.part_count; ++n) row_max = fmax(row_max, state_of(p.parts[n], row).row_max);
  for (u32 n = 0; n < p.part_count; ++n) {
    const SoftmaxState state = state_of(p.parts[n], row);
    if (state.row_sum != 0) sum += weight(state);
  }

  const u32 lane = thread_index() % kThreadsPerRow;
  for (u32 first = lane; first < p.columns; first += kThreadsPerRow * kThreadColumns) {
    const auto each_column = [&](auto use) {
      FLASH_FOR(i, kThreadColumns) {
        if (first + i * kThreadsPerRow < p.columns) use(i, first + i * kThreadsPerRow);
      }
    };
    float merged[kThreadColumns] = {};
    for (u32 n = 0; n < p.part_count; ++n) {
      const MergePart& part = p.parts[n];
      const SoftmaxState state = state_of(part, row);
      if (state.row_sum == 0) continue;
      const float share = weight(state) / sum;
      each_column([&](int i, u32 column) {
        merged[i] = fma(share, load(part.format, row.address(part.out, column)), merged[i]);
      });
    }
    each_column([&](int i, u32 column) { store(p.format, row.address(p.out, column), merged[i]); });
  }

  if (lane != 0) return;
  if (p.lse.data)
    global_store(row.address(p.lse, 0), SoftmaxState{row_max, sum}.lse(p.logit_scale));
  if (p.state.data) {
    global_store(row.address(p.state, kRowMax), row_max);
    global_store(row.address(p.state, kRowSum), sum);
  }
}

FLASH_KERNEL(flash_merge, MergeParams, kThreads, 1, kBlockRows, 1, 0) {
  if (block_index(p.grid) >= p.grid.blocks) return;
  const u64 first = u64(block_index(p.grid)) * kBlockRows + thread_index() / kThreadsPerRow;
  for (u64 index = first; index < p.rows; index += u64(p.grid.blocks) * kBlockRows) {
    merge_row(p, {.batch = index / p.heads / p.queries,
                  .head = u32(index % p.heads),
                  .query = u32(index / p.heads % p.queries)});
  }
}

}  // namespace flash
