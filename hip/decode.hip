// The forward pass over a cache.

#include "decode/kernel.h"
#include "entry.h"

namespace flash {

ATTENTION_KERNEL(fwd, _decode, DecodeParams, Decode, true, decode)

}  // namespace flash
