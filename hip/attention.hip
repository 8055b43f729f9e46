// The kernels for training: the plain ones, or with FLASH_GENERAL the general ones.
// src/gpu/table/units.rs lists them.

#include "backward/dbias.h"
#include "backward/dkv.h"
#include "backward/dq.h"
#include "entry.h"
#include "forward.h"

namespace flash {

#if FLASH_GENERAL
ATTENTION_KERNEL(fwd, _general, Params, Forward, true, forward)
ATTENTION_KERNEL(bwd_dq, _general, Params, Dq, true, backward_dq)
ATTENTION_KERNEL(bwd_dkv, _general, Params, Dkv, true, backward_dkv)
ATTENTION_KERNEL(bwd_dbias, _general, Params, Dbias, true, backward_dbias)
#else
ATTENTION_KERNEL(fwd, , Params, Forward, false, forward)
ATTENTION_KERNEL(bwd_dq, , Params, Dq, false, backward_dq)
ATTENTION_KERNEL(bwd_dkv, , Params, Dkv, false, backward_dkv)
#endif

}  // namespace flash
