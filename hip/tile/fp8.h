// e4m3 in both its encodings, in plain arithmetic, so that every chip can read and write either.
//
//          Bias   Largest   NaN
//   OCP    7      448       0x7f, 0xff
//   FNUZ   8      240       0x80, in place of -0
#pragma once

#include "base/params.h"
#include "tile/config.h"

namespace flash {

constexpr bool is_fp8(Format format) { return format == kFp8Ocp || format == kFp8Fnuz; }

constexpr int fp8_bias(Format format) { return format == kFp8Fnuz ? 8 : 7; }

// The descale of an fp8 tensor: the value that a stored 1 stands for. One that is not positive and
// finite gives NaN.
FLASH_INLINE float fp8_descale(const Elements& scales, u32 sequence, u32 kv_head) {
  if (!scales.data) return 1;
  const float scale = uniform_load<float>(scales.address(sequence, kv_head, 0, 0));
  return scale > 0 && scale < kInfinity ? scale : __builtin_nanf("");
}

// Leaves zeros alone, since FNUZ has no -0.
constexpr u32 negated_fp8(u32 word) {
  return word ^ (((word & 0x7f7f7f7f) + 0x7f7f7f7f) & 0x80808080);
}

// Divides, and rounds to nearest even. A finite value saturates, and an infinite one becomes NaN.
FLASH_INLINE u8 round_to_fp8(Format format, float value, float scale) {
  const bool is_fnuz = format == kFp8Fnuz;
  if (!(fabs(value) < kInfinity) || scale != scale) return is_fnuz ? 0x80 : 0x7f;
  const float magnitude = min(fabs(value / scale), is_fnuz ? 240.0f : 448.0f);
  const int lowest = 1 - fp8_bias(format), exponent = max(exponent_of(magnitude), lowest);
  const u32 code =
      (exponent - lowest) * 8 + int(__builtin_rintf(magnitude * power_of_two(3 - exponent)));
  return code == 0 && is_fnuz ? 0 : code | (bit_cast<u32>(value) >> 24 & 0x80);
}

}  // namespace flash
