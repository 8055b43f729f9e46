// Types and small helpers, in the C++ that both clang for GPUs and the simulator's compiler take.
#pragma once

#if defined(__HIP__) || defined(__CUDA__)
// `flatten` takes in the lambdas too.
#define FLASH_INLINE __attribute__((device, always_inline, flatten)) inline
#else
#define FLASH_INLINE inline
#endif

// Registers cannot be indexed, so every loop over a register array is one of these.
#define FLASH_FOR(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

namespace flash {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

typedef u32 u32x2 __attribute__((vector_size(8)));
typedef u32 u32x4 __attribute__((vector_size(16)));
typedef u32 u32x8 __attribute__((vector_size(32)));
typedef float f32x4 __attribute__((vector_size(16)));
typedef float f32x8 __attribute__((vector_size(32)));
typedef float f32x16 __attribute__((vector_size(64)));

// Tags for the element type. Elements themselves travel in words: four fp8 or a pair in a u32, the
// first one low, or one fp32.
struct fp8 {};  // In the encoding of the chip's own instructions.
struct fp16 {};
struct bf16 {};
struct fp32 {};

// A unit has one element type, if any.
#ifdef FLASH_DTYPE
constexpr int kElementBytes = __is_same(FLASH_DTYPE, fp32)  ? 4
                              : __is_same(FLASH_DTYPE, fp8) ? 1
                                                            : 2;
#else
constexpr int kElementBytes = 2;
#endif
constexpr int kWordElements = sizeof(u32) / kElementBytes;

// Consecutive elements of a row: the unit of every load and store.
using Chunk = u32x4;
constexpr int kChunkBytes = sizeof(Chunk);
constexpr int kChunk = kChunkBytes / kElementBytes;

constexpr float kInfinity = __builtin_inff();

template <class A, class B>
constexpr bool kSame = __is_same(A, B);

template <bool kFirst, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Either = typename Choice<kFirst, A, B>::Type;

template <class To, class From>
FLASH_INLINE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Ignores a NaN.
FLASH_INLINE float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
FLASH_INLINE float fabs(float x) { return __builtin_fabsf(x); }
FLASH_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

// Replaces any NaN by the canonical one. Rounding to bf16 by addition could carry a payload away.
FLASH_INLINE float plain_nan(float value) { return value == value ? value : __builtin_nanf(""); }

FLASH_INLINE float bf16_of_pair(u32 pair, int index) {
  return bit_cast<float>(index == 0 ? pair << 16 : pair & 0xffff0000);
}

// For exponents from -126 to 127.
FLASH_INLINE float power_of_two(int exponent) { return bit_cast<float>((exponent + 127) << 23); }

// floor(log2 |x|), with -127 for zero and 128 for what is not finite.
FLASH_INLINE int exponent_of(float x) { return int(bit_cast<u32>(x) >> 23 & 0xff) - 127; }

// Stops the compiler from running a cheap branch always, and selecting its results.
FLASH_INLINE void keep_branch() { asm volatile(""); }

// Keeps a branch out of the steady state's straight line.
#define FLASH_RARELY(condition) __builtin_expect(condition, false)

}  // namespace flash
