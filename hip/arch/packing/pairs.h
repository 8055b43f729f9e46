// Arithmetic on pairs of 16-bit elements on AMD chips. gfx950 replaces the rounding to bf16.
#pragma once

#include <arch/isa/amdgcn.h>

namespace flash {

// The upper half is the nearest bf16.
FLASH_INLINE u32 rounded_upper_half(float value) {
  const u32 bits = bit_cast<u32>(value);
  return bits + 0x7fff + (bits >> 16 & 1);
}

struct Pairs {
  static FLASH_INLINE float widen(fp16, u32 pair, int index) { return f16_of_pair(pair, index); }
  static FLASH_INLINE float widen(bf16, u32 pair, int index) { return bf16_of_pair(pair, index); }

  // To nearest even. A NaN survives if its low 16 bits are clear, as they are in one that
  // arithmetic made or a 16-bit input brought.
  static FLASH_INLINE u32 round(fp16, float first, float second) { return f16_pair(first, second); }
  static FLASH_INLINE u32 round(bf16, float first, float second) {
    return pick_elements(rounded_upper_half(first), rounded_upper_half(second), true);
  }

  // Does at this point what `round` can do with the first element alone. That halves its burst of
  // instructions, which would be longer than a matrix instruction.
  static FLASH_INLINE void start_rounding(fp16, float) {}
  static FLASH_INLINE void start_rounding(bf16, float first) {
    compute_here(rounded_upper_half(first));
  }

  // Adds both elements to `sum`.
  template <class T>
  static FLASH_INLINE float add(T type, u32 pair, float sum) {
    return sum + widen(type, pair, 0) + widen(type, pair, 1);
  }

  // Packs one column of two rows into a word, for transposing.
  static FLASH_INLINE u32 column_word(const Chunk* rows, int column) {
    const u32 upper = rows[0][column / 2], lower = rows[1][column / 2];
    return pick_elements(upper, lower, column % 2 == 1);
  }

  // Adds the products of the first elements and of the second to `sum`.
  template <class T>
  static FLASH_INLINE float multiply_add(T type, u32 a, u32 b, float sum) {
    FLASH_FOR(i, 2) sum = fma(widen(type, a, i), widen(type, b, i), sum);
    return sum;
  }
};

// For chips with v_fma_mix, which widens or rounds an fp16 as a part of a multiply-add. The
// compiler uses it only where there is a multiplication, so fusing_one() gives it a factor of 1
// that it cannot fold away.
struct MixedPairs : Pairs {
  static FLASH_INLINE float fusing_one() { return hidden_scalar(1.0f); }

  using Pairs::add;

  static FLASH_INLINE float add(fp16 type, u32 pair, float sum) {
    FLASH_FOR(i, 2) sum = fma(widen(type, pair, i), fusing_one(), sum);
    return sum;
  }
};

}  // namespace flash
