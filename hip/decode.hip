// The entry point of the forward pass over a KV cache.

#include "decode/kernel.h"
#include "entry.h"

namespace flash {

ATTENTION_KERNEL(fwd, _decode, DecodeParams, Decode, true, decode)

}  // namespace flash
