// Memory, barriers, entry points and warp instructions on NVIDIA GPUs. The simulator replaces this
// header, so include it with angle brackets. LDS is shared memory here, and a wave is a warp.
#pragma once

#include "arch/isa/address_spaces.h"

// Declares a kernel and its Geometry, whose fields are the last arguments: rows per block, slices
// and bytes of LDS. The function's body follows, with the argument as `p`.
//
// Each of a multiprocessor's four quarters counts as a SIMD.
#define FLASH_KERNEL(name, Argument, threads, waves_per_simd, ...)                                 \
  extern "C" __attribute__((constant, used)) const Geometry name##_geometry = {__VA_ARGS__};       \
  extern "C" __attribute__((global,                                                                \
                            launch_bounds(threads, ceil_div(waves_per_simd * 128, threads)))) void \
  name(const Argument p)

// Sized at launch, since a static array cannot pass 48 KB.
extern __attribute__((shared, aligned(1024))) char flash_dynamic_lds[];

namespace flash {

constexpr int kLanesPerWave = 32;

FLASH_INLINE int thread_index() { return __nvvm_read_ptx_sreg_tid_x(); }
FLASH_INLINE u32 block_x() { return __nvvm_read_ptx_sreg_ctaid_x(); }

// The shuffle tells ptxas that all lanes agree, so that branches on it need no reconvergence.
FLASH_INLINE int wave_index() { return __nvvm_shfl_sync_idx_i32(~0u, thread_index() / 32, 0, 31); }

// ptxas needs no hint to find values that are the same in a whole block.
FLASH_INLINE int uniform(int value) { return value; }

// ptxas reschedules everything and takes no hints, and it would read LDS so far ahead that it
// spills. But it moves no LDS read across a warp barrier, which costs nothing in converged code.
FLASH_INLINE void scheduling_fence() {}
FLASH_INLINE void compute_here(auto) {}
FLASH_INLINE void matrix_scheduling_fence() { __nvvm_bar_warp_sync(~0u); }

// Hides a value's origin from the compiler, so that nothing computed from it is hoisted out of a
// loop and held in a register. This is a shuffle because an empty `asm` would hide it from clang
// but not from ptxas. All lanes must call this.
FLASH_INLINE int opaque(int value) { return __nvvm_shfl_sync_bfly_i32(~0u, value, 0, 31); }

// Ends a basic block, by a branch that is never taken. Within one, ptxas may put off matrix
// instructions while their fragments pile up in registers.
FLASH_INLINE void end_basic_block(int not_negative) {
  if (FLASH_RARELY(opaque(not_negative) < 0)) asm volatile("trap;");
}

// The bare instructions: two ulps, and subnormals count as zero.
FLASH_INLINE float exp2(float x) { return __nvvm_ex2_approx_ftz_f(x); }
FLASH_INLINE float log2(float x) { return __nvvm_lg2_approx_ftz_f(x); }
FLASH_INLINE float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// These round to nearest even.
FLASH_INLINE u32 f16_pair(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

FLASH_INLINE u32 bf16_pair(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

FLASH_INLINE float f16_of_pair(u32 pair, int index) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(pair >> 16 * index)));
  return value;
}

// The first elements of two pairs, or their second elements.
FLASH_INLINE u32 pick_elements(u32 a, u32 b, bool second) {
  return __nvvm_prmt(a, b, second ? 0x7632 : 0x5410);
}

// Global memory with a bound: past `bytes`, loads give zero and stores are dropped. `further` is
// added to the offset, and must not take it across the bound. So accesses can share one check.
struct Buffer {
  u64 address;
  u32 bytes;

  FLASH_INLINE Chunk load(u32 offset, u32 further = 0) const {
    return offset < bytes ? *at<Chunk>(offset, further) : Chunk{};
  }
  FLASH_INLINE void store(u32 offset, Chunk value) const {
    if (offset < bytes) global_store(address + offset, value);
  }
  FLASH_INLINE u32x2 load_half(u32 offset) const {
    return offset < bytes ? global_load<u32x2>(address + offset) : u32x2{};
  }
  FLASH_INLINE u32 load_word(u32 offset) const {
    return offset < bytes ? global_load<u32>(address + offset) : 0;
  }
  FLASH_INLINE void store_word(u32 offset, u32 value, u32 further = 0) const {
    if (offset < bytes) *at<u32>(offset, further) = value;
  }

  // Arithmetic on a pointer leaves a constant `further` in the instruction.
  template <class T>
  FLASH_INLINE Global<T>* at(u32 offset, u32 further) const {
    return (Global<T>*)((Global<char>*)(address + offset) + further);
  }
};

// A kernel calls this once, with the size in its Geometry.
template <int kBytes>
FLASH_INLINE Lds lds_allocate() {
  // Code for sm_80 also runs on sm_86, sm_89 and sm_120, which give a block the least.
  static_assert(kBytes <= (__CUDA_ARCH__ == 900 ? 227 : 99) << 10);
  return (Lds)flash_dynamic_lds;
}

// Orders the block's LDS accesses. Unlike __syncthreads, it lets warps meet from different loops.
FLASH_INLINE void barrier() { __nvvm_barrier_sync(0); }

// Starts copying a chunk. If it is not `wanted`, this reads nothing and writes zeros.
FLASH_INLINE void copy_to_lds_async(u64 source, bool wanted, Lds target) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(u32(u64(target))), "l"(source), "r"(wanted ? kChunkBytes : 0)
               : "memory");
}

// Waits for this thread's copies. Other threads see them after the next barrier.
FLASH_INLINE void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Lanes 8m to 8m + 7 address the rows of 8x8 matrix m. Word m of lane 4g + t is column g of its
// rows 2t and 2t + 1.
FLASH_INLINE u32x4 load_transposed_matrices(Lds row) {
  u32 m0, m1, m2, m3;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m0), "=r"(m1), "=r"(m2), "=r"(m3)
               : "r"(u32(u64(row)))
               : "memory");
  return u32x4{m0, m1, m2, m3};
}

#define FLASH_MMA(type)                                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <class T>
FLASH_INLINE f32x4 mma_16x8x16(T, u32x4 a, u32x2 b, f32x4 c) {
  float c0 = c[0], c1 = c[1], c2 = c[2], c3 = c[3];
  if constexpr (kSame<T, fp16>) {
    FLASH_MMA("f16");
  } else {
    FLASH_MMA("bf16");
  }
  return f32x4{c0, c1, c2, c3};
}

#undef FLASH_MMA

// The value of lane `lane ^ mask`.
FLASH_INLINE float shuffle_xor(float value, int mask) {
  return __nvvm_shfl_sync_bfly_f32(~0u, value, mask, 31);
}

// The chunk of the lane that is number `source` in this lane's group of four.
FLASH_INLINE Chunk from_quad(Chunk own, int source) {
  constexpr int kInFours = (32 - 4) << 8 | 31;
  Chunk chunk;
  FLASH_FOR(i, 4) chunk[i] = __nvvm_shfl_sync_idx_i32(~0u, own[i], source, kInFours);
  return chunk;
}

// Instructions take their operands straight from the kernel's argument.
template <class T>
FLASH_INLINE const T& read_here(const T& argument) {
  return argument;
}

FLASH_INLINE u64 ballot(bool vote) { return __nvvm_vote_ballot_sync(~0u, vote); }
FLASH_INLINE bool vote_any(bool vote) { return __nvvm_vote_any_sync(~0u, vote); }

}  // namespace flash
