// One bit for each of a step's scores, from a source that has them by query: dropout's generator,
// or the bit mask of a listed block.
#pragma once

#include "block/pipeline.h"

namespace flash {

// Which values of a step are kept: one bit for each of the lane's.
template <class C>
struct KeepMask {
  bool drops_any = false;
  u32 bits[C::kLaneRows] = {};

  // Bit n of of_chunk(query, key_chunk) is that of the key kChunk * key_chunk + n.
  //
  // In the dK/dV kernel a lane needs the opposite, one key and a chunk of queries. So kChunk
  // neighbouring rows each ask for one of the queries, and then transpose the bits among
  // themselves.
  FLASH_INLINE void gather(const Work& work, Step step, auto of_chunk) {
    static_assert(Scores<C>::kValues <= 32);
    FLASH_FOR(row, C::kLaneRows) {
      const u32 owned = opaque(work.wave_rows.begin + C::row_in_wave(row));
      u32 own = 0;
      FLASH_FOR(chunk, Scores<C>::kValues / kChunk) {
        const u32 streamed = step.first + column_of(chunk * kChunk);
        const u32 query = C::kOwnsKeys ? streamed + owned % kChunk : owned;
        const u32 key = C::kOwnsKeys ? owned : streamed;
        own |= of_chunk(query, key / kChunk) << chunk * kChunk;
      }
      bits[row] = C::kOwnsKeys ? transposed(own, owned) : own;
    }
  }

  // Sets each dropped value to replacement(row, i).
  template <class Replacement>
  FLASH_INLINE void replace_dropped(Scores<C>& values, Replacement replacement) const {
    if (!drops_any) return;
    values.assign(
        [&](int row, int i) { return bits[row] >> i & 1 ? values(row, i) : replacement(row, i); });
  }

  FLASH_INLINE void clear_dropped(Scores<C>& values) const {
    replace_dropped(values, [](int, int) { return 0.0f; });
  }

 private:
  // Transposes each square of kChunk bits by kChunk neighbouring rows.
  static FLASH_INLINE u32 transposed(u32 bits, u32 owned) {
    FLASH_FOR(round, __builtin_ctz(kChunk)) {
      const int span = 1 << round;
      const u32 low = round == 0 ? 0x55555555 : round == 1 ? 0x33333333 : 0x0f0f0f0f;
      const u32 other =
          bit_cast<u32>(shuffle_xor(bit_cast<float>(bits), span * Arch::kLanesBetweenRows));
      bits = owned & span ? (bits & ~low) | (other >> span & low)
                          : (bits & low) | (other & low) << span;
    }
    return bits;
  }
};

}  // namespace flash
