// The five-product backward pass, in the order of its launches, and the forward pass that saves
// what it needs. src/gpu/table/units.rs lists them.

#include "backward/dkv.h"
#include "backward/dq_from_ds.h"
#include "backward/first_key.h"
#include "backward/prepare.h"
#include "entry.h"
#include "forward.h"

namespace flash {

template <class C>
using ForwardWithResidualMemory = ForwardMemory<C>;
template <class C>
using BandDkvMemory = DkvMemory<C>;

ATTENTION_KERNEL(fwd, _residual, Params, ForwardWithResidual, false, forward)
ATTENTION_KERNEL(bwd5_prepare, , Params, Prepare, false, backward_prepare)
ATTENTION_KERNEL(bwd5_dkv, , Params, BandDkv, false, backward_dkv)
ATTENTION_KERNEL(bwd5_dq, , Params, BandDq, false, backward_dq_from_ds)

using First = FirstKey<FLASH_DTYPE>;
NAMED_KERNEL(SYMBOL(bwd5_first_key, FLASH_DTYPE, FLASH_HEAD_DIM, ), Params, First::kThreads, 2,
             First::kColumns, 1, First::kLdsBytes) {
  if (block_index(p.grid) < p.grid.blocks) First::run(p);
}

}  // namespace flash
