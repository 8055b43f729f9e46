// Arithmetic on words that hold one fp32 element. It has the interface of Pairs, and ignores the
// second element.
#pragma once

#include "base/basics.h"

namespace flash {

struct Singles {
  static FLASH_INLINE float widen(fp32, u32 word, int) { return bit_cast<float>(word); }
  static FLASH_INLINE u32 round(fp32, float only, float) { return bit_cast<u32>(only); }

  static FLASH_INLINE float add(fp32, u32 word, float sum) { return sum + bit_cast<float>(word); }

  static FLASH_INLINE float multiply_add(fp32, u32 a, u32 b, float sum) {
    return fma(bit_cast<float>(a), bit_cast<float>(b), sum);
  }

  static FLASH_INLINE u32 column_word(const Chunk* rows, int column) { return rows[0][column]; }
};

}  // namespace flash
