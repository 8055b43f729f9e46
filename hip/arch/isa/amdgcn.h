// Memory, barriers and entry points on AMD GPUs. The simulator replaces this header, so include it
// with angle brackets.
#pragma once

#include "arch/isa/address_spaces.h"

// Declares a kernel and its Geometry, whose fields are the last arguments: rows per block, slices
// and bytes of LDS. The function's body follows, with the argument as `p`.
//
// The body reads its argument through the kernarg pointer. If it used the parameter itself, every
// field would be loaded at the start, and most would be spilled from the scalar registers.
#define FLASH_KERNEL(name, Argument, threads, waves_per_simd, ...)                           \
  FLASH_INLINE void name##_body(const Argument& p);                                          \
  extern "C" __attribute__((constant, used)) const Geometry name##_geometry = {__VA_ARGS__}; \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads),           \
                            amdgpu_waves_per_eu(waves_per_simd))) void                       \
  name(const Argument) {                                                                     \
    name##_body(*(const Argument*)__builtin_amdgcn_kernarg_segment_ptr());                   \
  }                                                                                          \
  FLASH_INLINE void name##_body(const Argument& p)

namespace flash {

typedef _Float16 f16x2 __attribute__((ext_vector_type(2)));
typedef _Float16 f16x4 __attribute__((ext_vector_type(4)));
typedef _Float16 f16x8 __attribute__((ext_vector_type(8)));
typedef _Float16 f16x16 __attribute__((ext_vector_type(16)));
typedef short i16x2 __attribute__((ext_vector_type(2)));
typedef short i16x4 __attribute__((ext_vector_type(4)));
typedef short i16x8 __attribute__((ext_vector_type(8)));
typedef short i16x16 __attribute__((ext_vector_type(16)));
typedef int i32x2 __attribute__((ext_vector_type(2)));
typedef int i32x8 __attribute__((ext_vector_type(8)));

#if defined(__GFX8__)
#define FLASH_GENERATION 8
#elif defined(__GFX9__)
#define FLASH_GENERATION 9
#elif defined(__GFX10__)
#define FLASH_GENERATION 10
#elif defined(__GFX11__)
#define FLASH_GENERATION 11
#elif defined(__GFX12__)
#define FLASH_GENERATION 12
#else
#error "the descriptors and waits of this generation are unknown"
#endif

constexpr int kLanesPerWave = FLASH_GENERATION <= 9 ? 64 : 32;

FLASH_INLINE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
FLASH_INLINE u32 block_x() { return __builtin_amdgcn_workgroup_id_x(); }

// Moves a value that all lanes agree on to a scalar register.
FLASH_INLINE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

FLASH_INLINE int wave_index() { return uniform(thread_index() / kLanesPerWave); }

// All lanes must call wave_index, matrix_scheduling_fence and opaque: on NVIDIA they are warp
// instructions.

// The compiler moves no instruction across this.
FLASH_INLINE void scheduling_fence() { __builtin_amdgcn_sched_barrier(0); }
// Only ptxas needs this stronger fence.
FLASH_INLINE void end_basic_block(int) {}

// Keeps memory and matrix instructions in their order, and lets other arithmetic move among them.
FLASH_INLINE void matrix_scheduling_fence() {
#if __clang_major__ >= 19  // With a mask, the scheduler of clang 16 never returns.
  constexpr int kVector = 0x2, kScalar = 0x4, kTranscendental = 0x400;
  __builtin_amdgcn_sched_barrier(kVector | kScalar | kTranscendental);
#else
  scheduling_fence();
#endif
}

// Hides a value's origin from the compiler, so that nothing computed from it is hoisted out of a
// loop and held in a register.
FLASH_INLINE int opaque(int value) {
  asm volatile("" : "+v"(value));
  return value;
}

// Makes the compiler compute a value once and keep it, instead of recomputing its parts at each
// use.
FLASH_INLINE u32 materialised(u32 value) {
  asm("" : "+v"(value));
  return value;
}

// Makes the compiler finish computing a value at this point. It would otherwise move the work down
// to where the value is used.
FLASH_INLINE void compute_here(auto value) { asm volatile("" : : "v"(value)); }

// A constant whose value the compiler does not know.
FLASH_INLINE float hidden_scalar(float value) {
  asm("" : "+s"(value));
  return value;
}

// A part of the kernel's argument, whose fields are loaded at this point. The compiler would
// otherwise load them early and hold them in scalar registers. Where it then runs out of those,
// clang 22 may reserve scratch memory that it never uses.
template <class T>
FLASH_INLINE const T& read_here(const T& argument) {
  u32 zero = 0;
  asm volatile("" : "+s"(zero));
  return (&argument)[zero];
}

#if defined(__gfx908__) || defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
FLASH_INLINE Chunk in_accumulation_registers(Chunk chunk) {
  asm("" : "+a"(chunk));
  return chunk;
}
#endif

// The bare instructions: one ulp, and subnormals count as zero.
#if __has_builtin(__builtin_amdgcn_exp2f)
FLASH_INLINE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
FLASH_INLINE float log2(float x) { return __builtin_amdgcn_logf(x); }
#else
FLASH_INLINE float exp2(float x) { return __builtin_exp2f(x); }
FLASH_INLINE float log2(float x) { return __builtin_log2f(x); }
#endif

FLASH_INLINE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

// The value of lane `lane ^ mask`.
FLASH_INLINE float shuffle_xor(float value, int mask) {
  const int lane = thread_index() % kLanesPerWave;
  return bit_cast<float>(__builtin_amdgcn_ds_bpermute(4 * (lane ^ mask), bit_cast<int>(value)));
}

// Rounds to nearest even.
FLASH_INLINE u32 f16_pair(float first, float second) {
  typedef float f32x2 __attribute__((ext_vector_type(2)));
  return bit_cast<u32>(__builtin_convertvector(f32x2{first, second}, f16x2));
}

FLASH_INLINE float f16_of_pair(u32 pair, int index) { return bit_cast<f16x2>(pair)[index]; }

FLASH_INLINE u32 multiply_f16_pairs(u32 a, u32 b) {
  return bit_cast<u32>(bit_cast<f16x2>(a) * bit_cast<f16x2>(b));
}

// The first elements of two pairs, or their second elements.
FLASH_INLINE u32 pick_elements(u32 a, u32 b, bool second) {
  return __builtin_amdgcn_perm(b, a, second ? 0x07060302 : 0x05040100);
}

// Global memory through a buffer descriptor. Past `bytes`, loads give zero and stores are dropped.

__attribute__((device)) u32x4 raw_buffer_load(u32x4 descriptor, u32 offset, u32 scalar_offset,
                                              u32 cache) __asm("llvm.amdgcn.raw.buffer.load.v4i32");
__attribute__((device)) void raw_buffer_store(u32x4 value, u32x4 descriptor, u32 offset,
                                              u32 scalar_offset, u32 cache)  //
    __asm("llvm.amdgcn.raw.buffer.store.v4i32");

__attribute__((device)) u32x2
raw_buffer_load_half(u32x4 descriptor, u32 offset, u32 scalar_offset,
                     u32 cache) __asm("llvm.amdgcn.raw.buffer.load.v2i32");

__attribute__((device)) u32
raw_buffer_load_word(u32x4 descriptor, u32 offset, u32 scalar_offset,
                     u32 cache) __asm("llvm.amdgcn.raw.buffer.load.i32");
__attribute__((device)) void raw_buffer_store_word(u32 value, u32x4 descriptor, u32 offset,
                                                   u32 scalar_offset, u32 cache)  //
    __asm("llvm.amdgcn.raw.buffer.store.i32");

struct Buffer {
  u32x4 descriptor;

  Buffer() = default;

  // All lanes must pass the same values. Addresses have 48 bits, which leaves the stride at 0.
  FLASH_INLINE Buffer(u64 address, u32 bytes) {
    constexpr u32 kRawDwords = FLASH_GENERATION <= 9    ? 0x00020000
                               : FLASH_GENERATION == 10 ? 0x31014000
                                                        : 0x31004000;
    descriptor =
        u32x4{u32(uniform(address)), u32(uniform(address >> 32)), u32(uniform(bytes)), kRawDwords};
  }

  FLASH_INLINE Chunk load(u32 offset, u32 further = 0) const {
    return raw_buffer_load(descriptor, offset + further, 0, 0);
  }
  FLASH_INLINE void store(u32 offset, Chunk value) const {
    raw_buffer_store(value, descriptor, offset, 0, 0);
  }
  FLASH_INLINE u32x2 load_half(u32 offset) const {
    return raw_buffer_load_half(descriptor, offset, 0, 0);
  }
  FLASH_INLINE u32 load_word(u32 offset) const {
    return raw_buffer_load_word(descriptor, offset, 0, 0);
  }
  FLASH_INLINE void store_word(u32 offset, u32 value, u32 further = 0) const {
    raw_buffer_store_word(value, descriptor, offset + further, 0, 0);
  }
};

// A kernel calls this once.
template <int kBytes>
FLASH_INLINE Lds lds_allocate() {
  __attribute__((shared, aligned(16))) static char memory[kBytes];
  return (Lds)memory;
}

#if __clang_major__ >= 19
// A fence for LDS alone does not invalidate RDNA's caches.
#define FLASH_LDS_FENCE(order) __builtin_amdgcn_fence(order, "workgroup", "local")
#else
#define FLASH_LDS_FENCE(order) __builtin_amdgcn_fence(order, "workgroup")
#endif

// Waits for this wave's LDS accesses, and leaves its loads from global memory in flight.
FLASH_INLINE void wait_for_lds() {
#if FLASH_GENERATION >= 12
  asm volatile("s_wait_dscnt 0" ::: "memory");
#else
  // lgkmcnt(0), and the other counters at their maximum.
  constexpr int kWait = FLASH_GENERATION == 8 ? 0x007f : FLASH_GENERATION <= 10 ? 0xc07f : 0xfc07;
  __builtin_amdgcn_s_waitcnt(kWait);
#endif
}

// Orders the block's LDS accesses.
//
// s_barrier does not wait for a wave's LDS writes, and the wait that a release fence asks for is
// one that the compiler may drop: clang 22 did, at the head of a loop. So the wait is spelled out.
FLASH_INLINE void barrier() {
  FLASH_LDS_FENCE(__ATOMIC_RELEASE);
  wait_for_lds();
  __builtin_amdgcn_s_barrier();
  FLASH_LDS_FENCE(__ATOMIC_ACQUIRE);
}

// Bit n is the vote of lane n.
FLASH_INLINE u64 ballot(bool vote) {
#if FLASH_GENERATION <= 9
  return __builtin_amdgcn_ballot_w64(vote);
#else
  return __builtin_amdgcn_ballot_w32(vote);
#endif
}

FLASH_INLINE bool vote_any(bool vote) { return ballot(vote) != 0; }

// The chunk of the lane that is number `source` in this lane's group of four. All lanes must name
// the same number.
FLASH_INLINE Chunk from_quad(Chunk own, int source) {
  Chunk chunk;
#if FLASH_GENERATION >= 10  // Unlike ds_bpermute, this takes no LDS bandwidth.
  const u32 selectors = source * 0x11111111;
  FLASH_FOR(i, 4) {
    chunk[i] = __builtin_amdgcn_permlane16(own[i], own[i], 0x44440000 + selectors,
                                           0xcccc8888 + selectors, true, false);
  }
#else
  const int address = 4 * (thread_index() % kLanesPerWave / 4 * 4 + source);
  FLASH_FOR(i, 4) chunk[i] = __builtin_amdgcn_ds_bpermute(address, own[i]);
#endif
  return chunk;
}

#if defined(__gfx950__)

typedef __bf16 bf16x2 __attribute__((ext_vector_type(2)));
typedef __bf16 bf16x8 __attribute__((ext_vector_type(8)));

// Rounds to nearest even.
FLASH_INLINE u32 bf16_pair(float first, float second) {
  typedef float f32x2 __attribute__((ext_vector_type(2)));
  return bit_cast<u32>(__builtin_convertvector(f32x2{first, second}, bf16x2));
}

// Starts copying each lane's chunk to `wave_target + 16 * lane`.
//
// This is assembly because, after the builtin, the compiler waits for the copy before the next LDS
// read of any address. The compiler does not look for hazards in assembly, so s_nop gives the write
// of m0 time to land. In the rare case that the descriptor needs longer, build/errata adds that.
FLASH_INLINE void copy_to_lds_async(Buffer buffer, u32 offset, Lds wave_target) {
  asm volatile("s_nop 0\n\tbuffer_load_dwordx4 %0, %1, 0 offen lds"
               :
               : "v"(offset), "s"(buffer.descriptor), "{m0}"(wave_target)
               : "memory");
}

// Waits for this wave's copies. Other waves see them after the next barrier.
// As a builtin, it also tells the compiler that its own loads are done.
FLASH_INLINE void wait_for_async_copies() {
  constexpr int kNoLoadsPending = 0x0f70;
  __builtin_amdgcn_s_waitcnt(kNoLoadsPending);
}

// In each 16 lanes, lane 4c + x gets element x of what lanes c, 4 + c, 8 + c and 12 + c address.
FLASH_INLINE u32x2 lds_load_transposed(Lds address) {
  using Pointer = __attribute__((address_space(3))) i16x4*;
  return bit_cast<u32x2>(__builtin_amdgcn_ds_read_tr16_b64_v4i16((Pointer)address));
}

#endif

}  // namespace flash
