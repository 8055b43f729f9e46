// Types and small helpers. They compile both with clang for a GPU and with the host's compiler for
// the simulator.
#pragma once

#if defined(__HIP__) || defined(__CUDA__)
// `flatten` also inlines the lambdas that a function calls.
#define FLASH_INLINE __attribute__((device, always_inline, flatten)) inline
// For a lambda that itself calls lambdas.
#define FLASH_FLATTEN __attribute__((flatten))
#else
#define FLASH_INLINE inline
#define FLASH_FLATTEN
#endif

// A loop that is always unrolled. A register array can only be indexed by constants; otherwise it
// moves to scratch memory.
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

// Tags for the element type. The elements themselves are packed into 32-bit words: four fp8, two
// fp16 or bf16, or one fp32. The first element is in the low bits.
struct fp8 {};  // In the encoding of the chip's own instructions.
struct fp16 {};
struct bf16 {};
struct fp32 {};

// Each compilation has one element type, FLASH_DTYPE. Only the utility kernels have none.
#ifdef FLASH_DTYPE
constexpr int kElementBytes = __is_same(FLASH_DTYPE, fp32)  ? 4
                              : __is_same(FLASH_DTYPE, fp8) ? 1
                                                            : 2;
#else
constexpr int kElementBytes = 2;
#endif
constexpr int kWordElements = sizeof(u32) / kElementBytes;

// A chunk is 16 bytes of consecutive elements of a row. Q, K, V and the results are loaded and
// stored in whole chunks.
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

template <int kValue>
struct Constant {
  FLASH_INLINE constexpr operator int() const { return kValue; }
};

// As FLASH_FOR, for a body that needs its index as a template argument: it gets a Constant.
template <int kCount>
FLASH_INLINE void for_each_constant(auto body) {
  if constexpr (kCount > 0) {
    for_each_constant<kCount - 1>(body);
    body(Constant<kCount - 1>{});
  }
}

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

constexpr int largest_divisor(int number, int most) {
  return number % most == 0 ? most : largest_divisor(number, most - 1);
}

constexpr int next_power_of_two(int number) {
  return number <= 1 ? 1 : 2 * next_power_of_two(ceil_div(number, 2));
}

// If one argument is NaN, these return the other.
FLASH_INLINE float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
FLASH_INLINE float fmin(float a, float b) { return __builtin_fminf(a, b); }
FLASH_INLINE float fabs(float x) { return __builtin_fabsf(x); }
FLASH_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

// Replaces any NaN by the canonical one. Most chips round to bf16 by an integer addition, whose
// carry could turn a NaN with other low bits into a number.
FLASH_INLINE float canonical_nan(float value) {
  return value == value ? value : __builtin_nanf("");
}

FLASH_INLINE float bf16_of_pair(u32 pair, int index) {
  return bit_cast<float>(index == 0 ? pair << 16 : pair & 0xffff0000);
}

// For exponents from -126 to 127.
FLASH_INLINE float power_of_two(int exponent) { return bit_cast<float>((exponent + 127) << 23); }

// floor(log2 |x|), with -127 for zero and 128 for what is not finite.
FLASH_INLINE int exponent_of(float x) { return int(bit_cast<u32>(x) >> 23 & 0xff) - 127; }

// Keeps the enclosing `if` a real branch. The compiler would otherwise run a cheap body every time,
// and select between the results.
FLASH_INLINE void keep_branch() { asm volatile(""); }

// Moves a branch's body out of the main loop's usual path.
#define FLASH_RARELY(condition) __builtin_expect(condition, false)

}  // namespace flash
