// What the stand-ins in arch/ have in common: the real headers' interface, with every access
// checked.
#pragma once

#include <cmath>
#include <cstring>

#include "base/basics.h"
#include "hooks.h"

namespace sim {

using flash::u32;

// Waits for the rest of the wave, which executes the instruction together.
template <class Result, class A, class B = u32, class C = u32>
Result execute(Instruction instruction, A a, B b = {}, C c = {}) {
  Registers registers;
  static_assert(sizeof a <= sizeof registers.a && sizeof b <= sizeof registers.b);
  static_assert(sizeof c <= sizeof registers.c && sizeof(Result) <= sizeof registers.c);
  std::memcpy(registers.a, &a, sizeof a);
  std::memcpy(registers.b, &b, sizeof b);
  std::memcpy(registers.c, &c, sizeof c);
  hooks.execute(instruction, &registers);
  Result result;
  std::memcpy(&result, registers.c, sizeof result);
  return result;
}

// Of the block that this thread of the host is running.
inline thread_local SharedLds shared_lds;

inline float flushed(float x) { return std::fabs(x) < __FLT_MIN__ ? std::copysign(0.0f, x) : x; }

inline float from_f16(u32 bits) { return flash::bit_cast<_Float16>(flash::u16(bits)); }
inline u32 to_f16(float x) { return flash::bit_cast<flash::u16>(_Float16(x)); }
inline float from_bf16(u32 bits) { return flash::bit_cast<float>(bits << 16); }

}  // namespace sim

#define SIM_EXECUTE(Result, name, ...) sim::execute<Result>(sim::Instruction::name, __VA_ARGS__)

#define FLASH_KERNEL(name, Argument, threads, waves_per_simd, ...)                    \
  static void name##_body(const Argument& p);                                         \
  extern "C" __attribute__((visibility("default"))) void name(const void* argument) { \
    sim::shared_lds = *sim::hooks.shared_lds();                                       \
    Argument p;                                                                       \
    std::memcpy(&p, argument, sizeof p);                                              \
    name##_body(p);                                                                   \
  }                                                                                   \
  static void name##_body(const Argument& p)

namespace flash {

constexpr int kLanesPerWave = SIM_WAVE_SIZE;

// Constant within a fiber, which lets the compiler drop most calls.
__attribute__((const, noinline)) inline int thread_index() { return sim::hooks.thread_index(); }
inline u32 block_x() { return sim::hooks.block_index(0); }

inline int uniform(int value) { return SIM_EXECUTE(int, kUniform, (u32x4{u32(value)})); }

inline int wave_index() { return uniform(thread_index() / kLanesPerWave); }

inline u32x4 from_quad(u32x4 own, int source) { return SIM_EXECUTE(u32x4, kFromQuad, own, source); }

inline u64 ballot(bool vote) { return SIM_EXECUTE(u64, kBallot, u32(vote)); }
inline bool vote_any(bool vote) { return ballot(vote) != 0; }

inline void scheduling_fence() {}
inline void end_basic_block(int not_negative) {
  if (not_negative < 0) __builtin_trap();
}
inline void compute_here(auto) {}
inline const auto& read_here(const auto& argument) { return argument; }

inline float exp2(float x) { return sim::flushed(std::exp2(x)); }
inline float log2(float x) { return std::log2(sim::flushed(x)); }
inline float reciprocal(float x) { return sim::flushed(1 / sim::flushed(x)); }

inline float shuffle_xor(float value, int mask) {
  return SIM_EXECUTE(float, kShuffleXor, value, mask);
}

inline u32 f16_pair(float first, float second) {
  return sim::to_f16(first) | sim::to_f16(second) << 16;
}

inline float f16_of_pair(u32 pair, int index) { return sim::from_f16(pair >> 16 * index); }

inline u32 pick_elements(u32 a, u32 b, bool second) {
  return second ? a >> 16 | (b & 0xffff0000) : (a & 0xffff) | b << 16;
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
T uniform_load(u64 address) {
  return global_load<T>(address);
}

template <class T>
void global_store(u64 address, T value) {
  sim::hooks.check_global(address, sizeof(T), sizeof(T));
  std::memcpy((void*)address, &value, sizeof value);
}

class Buffer {
 public:
  u64 address;
  u32 bytes;

  Buffer() = default;

  Buffer(u64 address, u32 bytes) : address(address), bytes(bytes) {
    SIM_EXECUTE(int, kUniform, (u32x4{u32(address), u32(address >> 32), bytes}));
  }

  Chunk load(u32 first_offset, u32 further = 0) const {
    const u32 offset = on_one_side(first_offset, further);
    Chunk value = {};
    if (const u32 count = reach(offset)) std::memcpy(&value, (void*)(address + offset), count);
    return value;
  }

  void store(u32 offset, Chunk value) const {
    if (const u32 count = reach(offset)) std::memcpy((void*)(address + offset), &value, count);
  }

  u32x2 load_half(u32 offset) const {
    return offset < bytes ? global_load<u32x2>(address + offset) : u32x2{};
  }

  u32 load_word(u32 offset) const {
    return offset < bytes ? global_load<u32>(address + offset) : 0;
  }

  void store_word(u32 first_offset, u32 value, u32 further = 0) const {
    const u32 offset = on_one_side(first_offset, further);
    if (offset < bytes) global_store(address + offset, value);
  }

 private:
  // AMD checks the sum against the bound, and NVIDIA only `offset`.
  u32 on_one_side(u32 offset, u32 further) const {
    if ((offset < bytes) != (offset + further < bytes)) sim::hooks.check_global(0, 4, 4);
    return offset + further;
  }

  // The hardware checks each dword against the descriptor, and nothing against the allocation.
  u32 reach(u32 offset) const {
    const u32 count = offset < bytes ? min<u32>((bytes - offset) / 4 * 4, kChunkBytes) : 0;
    if (count) sim::hooks.check_global(address + offset, count, kChunkBytes);
    return count;
  }
};

using Lds = u32;

template <int kBytes>
Lds lds_allocate() {
  sim::hooks.lds_allocate(kBytes);
  return 0;
}

template <class T>
T lds_load(Lds address) {
  constexpr u32 kWords = sizeof(T) / 4;
  constexpr bool kAllShared[4] = {true, true, true, true};
  static_assert(kWords <= 4);
  const sim::SharedLds& lds = sim::shared_lds;
  const u32 first = address / 4;
  T value;
  if (address % sizeof(T) == 0 && first + kWords <= lds.count &&
      std::memcmp(lds.is_shared + first, kAllShared, kWords) == 0) {
    std::memcpy(&value, lds.words + first, sizeof value);
    return value;
  }
  sim::hooks.lds_read(address, sizeof value, &value);
  return value;
}

template <class T>
void lds_store(Lds address, T value) {
  sim::hooks.lds_write(address, sizeof value, &value);
}

inline void barrier(u32 line = __builtin_LINE()) { sim::hooks.barrier(line); }

inline void wait_for_async_copies() { sim::hooks.wait_for_async_writes(); }

}  // namespace flash
