// Stands in for hip/arch/amdgcn.h: the same interface, with every access checked.
#pragma once

#include "builtins.h"

#define FLASH_KERNEL(name, Argument, threads, waves_per_simd, ...)                    \
  static void name##_body(const Argument& p);                                         \
  extern "C" __attribute__((visibility("default"))) void name(const void* argument) { \
    Argument p;                                                                       \
    std::memcpy(&p, argument, sizeof p);                                              \
    name##_body(p);                                                                   \
  }                                                                                   \
  static void name##_body(const Argument& p)

namespace flash {

// Only their sizes matter here.
using f16x2 = u32;
using bf16x2 = u32;
using f16x4 = u32x2;
using i16x4 = u32x2;
using f16x8 = u32x4;
using bf16x8 = u32x4;
using f16x16 = u32x8;
using i16x16 = u32x8;

// Constant within a fiber, which lets the compiler drop most calls.
__attribute__((const, noinline)) inline int thread_index() { return sim::hooks.thread_index(); }
inline u32 block_x() { return sim::hooks.block_index(0); }
inline u32 block_y() { return sim::hooks.block_index(1); }

inline int uniform(int value) { return SIM_EXECUTE(int, kUniform, (u32x4{u32(value)})); }

inline void scheduling_fence() {}
inline void matrix_scheduling_fence() {}
inline int opaque(int value) { return value; }

inline float exp2(float x) { return sim::flushed(std::exp2(x)); }
inline float log2(float x) { return std::log2(sim::flushed(x)); }

inline u32 f16_pair(float first, float second) {
  return sim::to_f16(first) | sim::to_f16(second) << 16;
}

inline float f16_of_pair(u32 pair, int index) { return sim::from_f16(pair >> 16 * index); }

inline u32 multiply_f16_pairs(u32 a, u32 b) {
  return f16_pair(f16_of_pair(a, 0) * f16_of_pair(b, 0), f16_of_pair(a, 1) * f16_of_pair(b, 1));
}

inline u32 bf16_pair(float first, float second) {
  const auto nearest_even = [](float x) -> u32 {
    const u32 kept = bit_cast<u32>(x) >> 16, dropped = bit_cast<u32>(x) & 0xffff;
    return x != x ? kept | 0x40 : kept + (dropped > 0x8000 || (dropped == 0x8000 && kept % 2));
  };
  return nearest_even(first) | nearest_even(second) << 16;
}

template <class T>
T global_load(u64 address) {
  sim::hooks.check_global(address, sizeof(T), sizeof(T));
  T value;
  std::memcpy(&value, (const void*)address, sizeof value);
  return value;
}

template <class T>
void global_store(u64 address, T value) {
  sim::hooks.check_global(address, sizeof(T), sizeof(T));
  std::memcpy((void*)address, &value, sizeof value);
}

class Buffer {
 public:
  Buffer(u64 address, u32 bytes) : address_(address), bytes_(bytes) {
    SIM_EXECUTE(int, kUniform, (u32x4{u32(address), u32(address >> 32), bytes}));
  }

  Chunk load(u32 offset) const {
    Chunk value = {};
    if (const u32 bytes = reach(offset)) std::memcpy(&value, (void*)(address_ + offset), bytes);
    return value;
  }

  void store(u32 offset, Chunk value) const {
    if (const u32 bytes = reach(offset)) std::memcpy((void*)(address_ + offset), &value, bytes);
  }

 private:
  // The hardware checks each dword against the descriptor, and nothing against the allocation.
  u32 reach(u32 offset) const {
    const u32 bytes = offset < bytes_ ? min<u32>((bytes_ - offset) / 4 * 4, kChunkBytes) : 0;
    if (bytes) sim::hooks.check_global(address_ + offset, bytes, kChunkBytes);
    return bytes;
  }

  u64 address_;
  u32 bytes_;
};

using Lds = u32;

template <int kBytes>
Lds lds_allocate() {
  sim::hooks.lds_allocate(kBytes);
  return 0;
}

template <class T>
T lds_load(Lds address) {
  T value;
  sim::hooks.lds_read(address, sizeof value, &value);
  return value;
}

template <class T>
void lds_store(Lds address, T value) {
  sim::hooks.lds_write(address, sizeof value, &value);
}

inline void barrier(u32 line = __builtin_LINE()) { sim::hooks.barrier(line); }

inline void copy_to_lds_async(Buffer buffer, u32 offset, Lds wave_target) {
  const Chunk chunk = buffer.load(offset);
  sim::hooks.lds_write_async(uniform(wave_target) + thread_index() % 64 * kChunkBytes, &chunk);
}

inline void wait_for_async_copies() { sim::hooks.wait_for_async_writes(); }

inline u32x2 lds_load_transposed(Lds address) {
  return SIM_EXECUTE(u32x2, kTranspose, lds_load<u32x2>(address));
}

}  // namespace flash
