// The entry points of the forward pass for few queries and over a KV cache. src/gpu/table/units.rs
// lists them.

#include "decode/kernel.h"
#include "entry.h"

namespace flash {

ATTENTION_KERNEL(fwd, _decode, DecodeParams, Decode, true, decode)

#if FLASH_ONE_WAVE
template <class C>
using OneWaveDecodeMemory = DecodeMemory<C>;

ATTENTION_KERNEL(fwd, _decode_one_wave, DecodeParams, OneWaveDecode, true, decode)
#endif

}  // namespace flash
