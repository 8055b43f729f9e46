// The plain kernels again, for calls with block lists. src/gpu/table/units.rs lists them.

#include "backward/dkv.h"
#include "backward/dq.h"
#include "entry.h"
#include "forward.h"

namespace flash {

template <class C>
using SparseForwardMemory = ForwardMemory<C>;
template <class C>
using SparseDqMemory = DqMemory<C>;
template <class C>
using SparseDkvMemory = DkvMemory<C>;

ATTENTION_KERNEL(fwd, _sparse, Params, SparseForward, false, forward)
ATTENTION_KERNEL(bwd_dq, _sparse, Params, SparseDq, false, backward_dq)
ATTENTION_KERNEL(bwd_dkv, _sparse, Params, SparseDkv, false, backward_dkv)

}  // namespace flash
