// Stands in for hip/arch/isa/ptx.h.
#pragma once

#include "common.h"

namespace flash {

// Both are warp instructions in the real header, so all lanes must reach them.
inline void matrix_scheduling_fence() { vote_any(false); }
inline int opaque(int value) { return SIM_EXECUTE(int, kShuffleXor, value, 0); }

inline void copy_to_lds_async(u64 source, bool wanted, Lds target) {
  const Chunk chunk = wanted ? global_load<Chunk>(source) : Chunk{};
  sim::hooks.lds_write_async(target, &chunk);
}

inline u32x4 load_transposed_matrices(Lds row) {
  return SIM_EXECUTE(u32x4, kTransposeMatrices, lds_load<u32x4>(row));
}

inline f32x4 mma_16x8x16(fp16, u32x4 a, u32x2 b, f32x4 c) {
  return SIM_EXECUTE(f32x4, kMma16x8x16F16, a, b, c);
}

inline f32x4 mma_16x8x16(bf16, u32x4 a, u32x2 b, f32x4 c) {
  return SIM_EXECUTE(f32x4, kMma16x8x16Bf16, a, b, c);
}

}  // namespace flash
