// Clang's AMDGPU builtins for the host, so that the headers in hip/arch run as they are.
#pragma once

#include <array>

#include "common.h"

namespace sim {

// v_perm_b32, for selectors that pick plain bytes.
inline u32 permute_bytes(u32 high, u32 low, u32 selectors) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 32; i += 8) result |= u32(bytes >> (selectors >> i & 7) * 8 & 0xff) << i;
  return result;
}

inline float dot2_f16(u32 a, u32 b, float sum) {
  const auto input = [](u32 bits) {
    return SIM_FLUSHES_SUBNORMALS && (bits & 0x7c00) == 0 ? 0.0f : from_f16(bits);
  };
  return input(a) * input(b) + input(a >> 16) * input(b >> 16) + sum;
}

inline float dot2_bf16(u32 a, u32 b, float sum) {
  const auto input = [](u32 bits) { return flushed(from_bf16(bits)); };
  return flushed(input(a) * input(b) + input(a >> 16) * input(b >> 16) + sum);
}

// To nearest even, in the chip's encoding. As by default on the chip, an overflow gives NaN.
inline u32 to_fp8(float x) {
  constexpr float kStep = SIM_FP8_IS_FNUZ ? 0x1p-10f : 0x1p-9f;
  constexpr u32 kLargest = SIM_FP8_IS_FNUZ ? 0x7f : 0x7e, kNan = SIM_FP8_IS_FNUZ ? 0x80 : 0x7f;
  if (!std::isfinite(x)) return kNan;
  u32 doublings = 0;
  float steps = std::fabs(x) / kStep;
  for (; steps >= 16; steps /= 2) ++doublings;
  const u32 code = 8 * doublings + u32(std::nearbyint(steps));
  if (code > kLargest) return kNan;
  return std::signbit(x) && (code > 0 || !SIM_FP8_IS_FNUZ) ? code | 0x80 : code;
}

inline u32 pack_fp8(float first, float second, u32 old, bool is_high) {
  const u32 pair = to_fp8(first) | to_fp8(second) << 8;
  return is_high ? (old & 0xffff) | pair << 16 : (old & 0xffff0000) | pair;
}

// In the chip's encoding.
inline float from_fp8(u32 code) {
  if (SIM_FP8_IS_FNUZ ? code == 0x80 : (code & 0x7f) == 0x7f) return NAN;
  const int exponent = code >> 3 & 15, mantissa = code & 7, bias = SIM_FP8_IS_FNUZ ? 8 : 7;
  const float magnitude = exponent == 0 ? std::ldexp(mantissa, 1 - bias - 3)
                                        : std::ldexp(8 + mantissa, exponent - bias - 3);
  return code & 0x80 ? -magnitude : magnitude;
}

inline std::array<float, 2> unpack_fp8(u32 word, bool is_high, float scale = 1) {
  const u32 pair = word >> (is_high ? 16 : 0);
  return {from_fp8(pair & 0xff) * scale, from_fp8(pair >> 8 & 0xff) * scale};
}

// For an instruction whose own rounding is not modelled.
inline u32 exact_pair(u32 (*round)(float, float), std::array<float, 2> values) {
  for (const float value : values) {
    if (value == value && (flash::bit_cast<u32>(value) << 16 || from_f16(to_f16(value)) != value))
      __builtin_trap();
  }
  return round(values[0], values[1]);
}

}  // namespace sim

#define __builtin_amdgcn_cvt_pk_fp8_f32 sim::pack_fp8
#define __builtin_amdgcn_cvt_pk_f32_fp8 sim::unpack_fp8
#define __builtin_amdgcn_cvt_pkrtz(a, b) sim::exact_pair(flash::f16_pair, {a, b})
#define __builtin_amdgcn_cvt_scalef32_pk_f16_fp8(word, scale, is_high) \
  sim::exact_pair(flash::f16_pair, sim::unpack_fp8(word, is_high, scale))
#define __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(word, scale, is_high) \
  sim::exact_pair(flash::bf16_pair, sim::unpack_fp8(word, is_high, scale))
#define __builtin_amdgcn_perm sim::permute_bytes
#define __builtin_amdgcn_fdot2(a, b, sum, clamp) sim::dot2_f16(a, b, sum)
#define __builtin_amdgcn_fdot2_f32_bf16(a, b, sum, clamp) sim::dot2_bf16(a, b, sum)

#define __builtin_amdgcn_permlanex16(old, value, low, high, fetch_inactive, bound) \
  SIM_EXECUTE(uint32_t, kPermuteAcrossRows, uint32_t(value), (flash::u32x2{low, high}))

#define __builtin_amdgcn_mfma_f32_32x32x4bf16(a, b, c, ...) \
  SIM_EXECUTE(flash::f32x16, kMfma32x32x4Bf16, a, b, c)
#define __builtin_amdgcn_mfma_f32_32x32x8f16(a, b, c, ...) \
  SIM_EXECUTE(flash::f32x16, kMfma32x32x8F16, a, b, c)
#define __builtin_amdgcn_mfma_f32_32x32x8bf16_1k(a, b, c, ...) \
  SIM_EXECUTE(flash::f32x16, kMfma32x32x8Bf16, a, b, c)
#define __builtin_amdgcn_mfma_f32_32x32x16_f16(a, b, c, ...) \
  SIM_EXECUTE(flash::f32x16, kMfma32x32x16F16, a, b, c)
#define __builtin_amdgcn_mfma_f32_32x32x16_bf16(a, b, c, ...) \
  SIM_EXECUTE(flash::f32x16, kMfma32x32x16Bf16, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c) \
  SIM_EXECUTE(flash::f32x8, kWmma16x16x16F16, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c) \
  SIM_EXECUTE(flash::f32x8, kWmma16x16x16Bf16, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, c) \
  SIM_EXECUTE(flash::f32x8, kWmmaGfx12F16, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, c) \
  SIM_EXECUTE(flash::f32x8, kWmmaGfx12Bf16, a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, c, ...) \
  SIM_EXECUTE(flash::f32x4, kMfma16x16x4F32, float(a), float(b), c)
#define __builtin_amdgcn_mfma_f32_32x32x16_fp8_fp8(a, b, c, ...) \
  SIM_EXECUTE(flash::f32x16, kMfma32x32x16Fp8, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(a, b, c) \
  SIM_EXECUTE(flash::f32x8, kWmmaGfx12Fp8, a, b, c)
#define __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(a, b, c, a_format, b_format, a_byte,    \
                                                        a_scale, b_byte, b_scale)               \
  [&] {                                                                                         \
    static_assert(a_format == 0 && b_format == 0, "only e4m3 is modelled");                     \
    static_assert(a_byte == 0 && b_byte == 0 && a_scale == 0 && b_scale == 0, "and no scales"); \
    return SIM_EXECUTE(flash::f32x16, kMfma32x32x64Fp8, a, b, c);                               \
  }()
