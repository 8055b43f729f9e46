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
ATTENTION_KERNEL(bwd_dq, _general, Params, Query, true, backward_query)
ATTENTION_KERNEL(bwd_dkv, _general, Params, KeyValue, true, backward_key_value)
ATTENTION_KERNEL(bwd_dbias, _general, Params, Bias, true, backward_bias)
#else
ATTENTION_KERNEL(fwd, , Params, Forward, false, forward)
ATTENTION_KERNEL(bwd_dq, , Params, Query, false, backward_query)
ATTENTION_KERNEL(bwd_dkv, , Params, KeyValue, false, backward_key_value)
#endif

}  // namespace flash
