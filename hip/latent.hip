// The entry point of the forward pass over a latent cache, whole or by lists of slots.
// src/gpu/table/units.rs lists it.

#include "decode/kernel.h"
#include "entry.h"

namespace flash {

template <class C>
using LatentMemory = DecodeMemory<C>;

ATTENTION_KERNEL(fwd, _latent, LatentParams, Latent, true, decode)

}  // namespace flash
