// Arithmetic on words of four fp8 elements, for chips that have instructions for them.
#pragma once

#include <arch/isa/amdgcn.h>

#include "arch/packing/pairs.h"
#include "base/params.h"

namespace flash {

// `Base` brings the pairs in which results are stored.
template <class Base, Format kFormat>
struct Quads : Base {
  static constexpr Format kFp8Format = kFormat;
  static constexpr bool kFlushesSubnormals = false;

  using Base::round;

  // To nearest even. It need not saturate: softmax keeps its weights in range.
  static FLASH_INLINE u32 round(fp8, float a, float b, float c, float d) {
    const int low = __builtin_amdgcn_cvt_pk_fp8_f32(a, b, bit_cast<int>(a), false);
    return __builtin_amdgcn_cvt_pk_fp8_f32(c, d, low, true);
  }

  // Packs one column of four rows into a word, for transposing. Two neighbouring columns share the
  // first two permutes.
  static FLASH_INLINE u32 column_word(const Chunk* rows, int column) {
    const auto two_columns = [&](int row) {
      const u32 selectors = column % 4 < 2 ? 0x05010400 : 0x07030602;
      return __builtin_amdgcn_perm(rows[row + 1][column / 4], rows[row][column / 4], selectors);
    };
    const u32 upper = two_columns(0), lower = two_columns(2);
    return pick_elements(upper, lower, column % 2 == 1);
  }
};

}  // namespace flash
