// The gradient of the sinks. A block sums over all the rows of one head, in a fixed order.

#include "block/work.h"
#include "scores/sink.h"

namespace flash {

constexpr int kThreads = 512;
constexpr int kLdsBytes = kThreads * sizeof(float);

FLASH_INLINE float thread_share(const Params& p, u32 head) {
  const float score = sink_score(p, head);
  float share = 0;
  const u32 rows = p.queries.rows;
  if (rows == 0) return 0;
  // The rows of all batches count as one list, of which this thread takes every kThreads-th.
  u64 batch = thread_index() / rows;
  for (u32 row = thread_index() % rows; batch < p.batch;) {
    const auto load = [&](const Elements& tensor, int column) {
      return global_load<float>(tensor.address(batch, head, row, column));
    };
    const float delta = load(p.row_terms, kDelta) + load(p.row_terms, kDeltaCorrection);
    const float sum = load(p.state, kRowSum);
    const float weight = exp2((score - load(p.state, kRowMax)) * p.logit_scale_log2);
    if (sum != 0) share -= weight / sum * delta;
    batch += (row + kThreads) / rows;
    row = (row + kThreads) % rows;
  }
  return share;
}

FLASH_KERNEL(flash_sink_gradient, Params, kThreads, 1, 1, 1, kLdsBytes) {
  const u32 head = block_index(p.grid);
  if (head >= p.grid.blocks) return;
  const Lds own = lds_allocate<kLdsBytes>() + thread_index() * 4;
  float sum = thread_share(p, head);
  for (int half = kThreads / 2; half > 0; half /= 2) {
    if (thread_index() >= half && thread_index() < 2 * half) lds_store(own, sum);
    barrier();
    if (thread_index() < half) sum += lds_load<float>(own + half * 4);
  }
  if (thread_index() == 0) global_store(p.dsinks.address(0, head, 0, 0), sum);
}

}  // namespace flash
