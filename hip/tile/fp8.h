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

// Widens a cache's fp8 elements to the element type, exactly but for a power of two. The caller
// multiplies its results by `descale` to remove that.
//
// Shifted to the top of an fp16, the bits of either encoding mean the fp8 value divided by 2^(15 -
// bias). So widening takes only shifts and masks.
template <class C>
class Fp8Widener {
  // Some of those fp16 values are subnormal. Where matrix instructions flush those, they are scaled
  // up.
  static constexpr int kLog2Scale = C::kIsFp16 && Arch::kFlushesSubnormals ? 8 : 0;

 public:
  // The elements that widen to one chunk.
  using Narrow = Either<C::kIsFp32, u32, u32x2>;

  static FLASH_INLINE float descale(Format format) {
    return power_of_two(15 - fp8_bias(format) - kLog2Scale);
  }

  static FLASH_INLINE Chunk widen(Format format, Narrow narrow) {
    Chunk chunk;
    if constexpr (C::kIsFp32) {
      const u32x2 pairs = as_fp16(format, narrow);
      FLASH_FOR(i, 4) chunk[i] = bit_cast<u32>(f16_of_pair(pairs[i / 2], i % 2));
    } else {
      FLASH_FOR(i, 4) chunk[i] = in_element_type(as_fp16(format, narrow[i / 2])[i % 2]);
    }
    return chunk;
  }

 private:
  // If one of the four is NaN, all become NaN. That takes fewer instructions than finding which it
  // is, and the row's result is NaN either way.
  static FLASH_INLINE u32x2 as_fp16(Format format, u32 word) {
    const bool is_fnuz = format == kFp8Fnuz;
    const u32 zero_if_nan =
        (word & (is_fnuz ? ~0u : 0x7f7f7f7f)) ^ (is_fnuz ? 0x80808080 : 0x7f7f7f7f);
    const u32 nans = (zero_if_nan - 0x01010101) & ~zero_if_nan & 0x80808080 ? 0x7e007e00 : 0;
    const auto pair = [&](u32 tops) {
      return (tops & 0x80008000) | (tops >> 1 & 0x3f803f80) | nans;
    };
    return u32x2{pair((word & 0xff) << 8 | (word & 0xff00) << 16),
                 pair((word >> 8 & 0xff00) | (word & 0xff000000))};
  }

  static FLASH_INLINE u32 in_element_type(u32 pair) {
    if constexpr (kLog2Scale > 0) return C::Family::pair_scaler(kLog2Scale)(pair);
    if constexpr (C::kIsFp16) return pair;
    // Three bits of mantissa need no rounding.
    const u32 first = bit_cast<u32>(f16_of_pair(pair, 0)),
              second = bit_cast<u32>(f16_of_pair(pair, 1));
    return first >> 16 | (second & 0xffff0000);
  }
};

}  // namespace flash
