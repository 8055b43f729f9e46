// Widens a cache's fp8 elements to the element type, exactly but for a power of two. The caller
// multiplies its results by `descale` to remove that.
//
// gfx942 and gfx950 have an instruction for their own encoding. For the rest: shifted to the top of
// an fp16, the bits of either encoding mean the fp8 value divided by 2^(15 - bias). So widening
// takes only shifts and masks.
#pragma once

#include "tile/fp8.h"

namespace flash {

template <class C>
class Fp8Widener {
  // Some of those fp16 values are subnormal. Where matrix instructions flush those, they are scaled
  // up.
  static constexpr int kLog2Scale = C::kIsFp16 && Arch::kFlushesSubnormals ? 8 : 0;
  static constexpr bool kHasInstruction = requires { C::Family::kWidensFnuz; };

 public:
  // The elements that widen to one chunk.
  using Narrow = Either<C::kIsFp32, u32, u32x2>;

  static FLASH_INLINE float descale(Format format) {
    return is_native(format) ? 1 : power_of_two(15 - fp8_bias(format) - kLog2Scale);
  }

  template <int kCount>
  static FLASH_INLINE void widen(Format format, const Narrow* narrow, Chunk* chunks) {
    if constexpr (kHasInstruction) {
      if (is_native(format)) {
        FLASH_FOR(n, kCount) FLASH_FOR(i, 4) {
          chunks[n][i] = C::Family::widen_fp8(typename C::Element{}, narrow[n][i / 2])[i % 2];
        }
        return;
      }
    }
    FLASH_FOR(n, kCount) FLASH_FOR(i, kWords) by_shifts(word(narrow[n], i), chunks[n], i);
    // The shifts make a number of a NaN. One test for all the words is cheaper than one for each.
    u32 nans = 0;
    if (format == kFp8Fnuz) {
      FLASH_FOR(n, kCount) FLASH_FOR(i, kWords) nans |= nan_bits(kFp8Fnuz, word(narrow[n], i));
      keep_branch();
    } else {
      FLASH_FOR(n, kCount) FLASH_FOR(i, kWords) nans |= nan_bits(kFp8Ocp, word(narrow[n], i));
    }
    if (!FLASH_RARELY(vote_any(nans & kTopBits))) return;
    // All four elements of such a word become NaN.
    constexpr u32 kNans = C::kIsFp16 ? 0x7e007e00 : C::kIsFp32 ? 0x7fc00000 : 0x7fc07fc0;
    FLASH_FOR(n, kCount) FLASH_FOR(j, 4) {
      if (nan_bits(format, opaque(word(narrow[n], j * kWords / 4))) & kTopBits)
        chunks[n][j] = kNans;
    }
  }

 private:
  static constexpr int kWords = sizeof(Narrow) / sizeof(u32);
  static constexpr u32 kTopBits = 0x80808080;

  static FLASH_INLINE u32 word(u32 narrow, int) { return narrow; }
  static FLASH_INLINE u32 word(u32x2 narrow, int i) { return narrow[i]; }

  static FLASH_INLINE bool is_native(Format format) {
    if constexpr (kHasInstruction) return (format == kFp8Fnuz) == C::Family::kWidensFnuz;
    return false;
  }

  // Has one of kTopBits if one of the word's four elements is NaN.
  static FLASH_INLINE u32 nan_bits(Format format, u32 word) {
    if (format == kFp8Fnuz) return word & ~((word & ~kTopBits) + ~kTopBits);
    return (word & ~kTopBits) + 0x01010101;
  }

  // Widens a chunk's word number `i`.
  static FLASH_INLINE void by_shifts(u32 word, Chunk& chunk, int i) {
    const u32 even = tops_as_fp16(word << 8), odd = tops_as_fp16(word);
    FLASH_FOR(half, 2) {
      const u32 first = bit_cast<u32>(f16_of_pair(even, half)),
                second = bit_cast<u32>(f16_of_pair(odd, half));
      if constexpr (C::kIsFp32) {
        chunk[2 * half] = first;
        chunk[2 * half + 1] = second;
      } else if constexpr (C::kIsFp16) {
        chunk[2 * i + half] = out_of_subnormals(pick_elements(even, odd, half));
      } else {
        // Three bits of mantissa need no rounding.
        chunk[2 * i + half] = pick_elements(first, second, true);
      }
    }
  }

  // The upper byte of each half of a word. The arithmetic shift leaves the sign in place.
  static FLASH_INLINE u32 tops_as_fp16(u32 word) {
    typedef short Halves __attribute__((vector_size(4)));
    return bit_cast<u32>(bit_cast<Halves>(word) >> 1) & 0xbf80bf80;
  }

  static FLASH_INLINE u32 out_of_subnormals(u32 pair) {
    if constexpr (kLog2Scale > 0) return C::Family::pair_scaler(kLog2Scale)(pair);
    return pair;
  }
};

}  // namespace flash
