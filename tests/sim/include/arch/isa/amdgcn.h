// Stands in for hip/arch/isa/amdgcn.h.
#pragma once

#include "builtins.h"

namespace flash {

// Only their sizes matter here.
using f16x2 = u32;
using bf16x2 = u32;
using i16x2 = u32;
using f16x4 = u32x2;
using i16x4 = u32x2;
using f16x8 = u32x4;
using bf16x8 = u32x4;
using i16x8 = u32x4;
using f16x16 = u32x8;
using i16x16 = u32x8;
using i32x2 = u32x2;
using i32x8 = u32x8;

inline void matrix_scheduling_fence() {}
inline int opaque(int value) { return value; }
inline u32 materialised(u32 value) { return value; }
inline float hidden_scalar(float value) { return value; }
inline Chunk in_accumulation_registers(Chunk chunk) { return chunk; }

inline u32 multiply_f16_pairs(u32 a, u32 b) {
  return f16_pair(f16_of_pair(a, 0) * f16_of_pair(b, 0), f16_of_pair(a, 1) * f16_of_pair(b, 1));
}

inline void copy_to_lds_async(Buffer buffer, u32 offset, Lds wave_target) {
  const Chunk chunk = buffer.load(offset);
  sim::hooks.lds_write_async(uniform(wave_target) + thread_index() % 64 * kChunkBytes, &chunk);
}

inline u32x2 lds_load_transposed(Lds address) {
  return SIM_EXECUTE(u32x2, kTranspose, lds_load<u32x2>(address));
}

}  // namespace flash
