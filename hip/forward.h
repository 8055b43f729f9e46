// The forward pass. A wave owns queries, and keys and values stream past.
#pragma once

#include "pipeline.h"
#include "softmax.h"

namespace flash {

template <class C>
using ForwardMemory = BlockMemory<C, KeyStream<C, kByRows, kByColumns>>;

template <class C>
FLASH_INLINE void forward(const Params& p) {
  using Stream = typename ForwardMemory<C>::Stream;
  const ForwardMemory<C> lds;
  const Work work = find_queries<C>(p);
  const Mask mask = Mask::of_queries(p);
  const auto q = lds.keep_first(times_sign<C>(OwnedRows<C>(p, p.q, work).load(), p.scale_sign));

  Stream stream(p, work, mask.seen_by_any(work.block_rows));
  OnlineSoftmax<C> softmax(p.log2_factor);
  Tile<C, C::kSliceDim> out;

  for_each_step<C>(lds.stages, stream, mask, work, [&](Step step) {
    Tile<C, C::kStepRows> scores;
    multiply_add(scores, q, stream.k.transposed(step));
    mask.apply(scores, work.wave_rows, step.first);
    softmax.absorb(scores, out);
    multiply_add(out, rounded(scores), stream.v.slice(step));
  });

  softmax.finish(p, work, out);
  OwnedRows<C>(p, p.out, work).store(out);
}

}  // namespace flash
