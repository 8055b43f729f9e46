// Dropout on a step of weights. The plain kernels have none of it.
//
// Kept weights are not divided by the kept share here: each result is, once, at the end.
#pragma once

#include "block/pipeline.h"
#include "scores/philox.h"

namespace flash {

template <class C>
FLASH_INLINE float kept_share(const Params& p) {
  return C::kIsGeneral ? p.kept_share : 1;
}

template <class C>
FLASH_INLINE float kept_gain(const Params& p) {
  return C::kIsGeneral ? p.kept_gain : 1;
}

// The weights of one step that are kept, as a bit for each of the lane's values.
template <class C>
struct Kept {
  bool drops_any = false;
  u32 bits[C::kLaneRows] = {};

  // Sets each dropped value to replacement(row, i).
  template <class Replacement>
  FLASH_INLINE void replace_dropped(Scores<C>& tile, Replacement replacement) const {
    if (!drops_any) return;
    tile.assign(
        [&](int row, int i) { return bits[row] >> i & 1 ? tile(row, i) : replacement(row, i); });
  }

  FLASH_INLINE void clear_dropped(Scores<C>& tile) const {
    replace_dropped(tile, [](int, int) { return 0.0f; });
  }
};

template <class C>
class Dropout {
 public:
  FLASH_INLINE Dropout(const Params& p, const Work& work) : p_(p), work_(work) {}

  // Never call this between a product and the first use of its result: the compiler would move the
  // product past the branch here, and keep all its operands waiting in registers.
  FLASH_INLINE Kept<C> draw(Step step) const {
    Kept<C> kept;
    if constexpr (C::kIsGeneral) {
      static_assert(Scores<C>::kValues <= 32);
      kept.drops_any = p_.dropout.threshold != 0;
      if (kept.drops_any) FLASH_FOR(row, C::kLaneRows) kept.bits[row] = draw_row(step, row);
    }
    return kept;
  }

 private:
  // One draw serves a chunk of keys of a query. Where a lane has a chunk of queries of a key
  // instead, as many neighbouring rows each draw for one of the queries, and exchange the bits.
  FLASH_INLINE u32 draw_row(Step step, int row) const {
    const u32 owned = opaque(work_.wave_rows.begin + C::row_in_wave(row));
    const Philox philox(p_.dropout);
    u32 bits = 0;
    FLASH_FOR(chunk, Scores<C>::kValues / kChunk) {
      const u32 streamed = step.first + column_of(chunk * kChunk);
      const u32 query = C::kOwnsKeys ? streamed + owned % kChunk : owned;
      const u32 key = C::kOwnsKeys ? owned : streamed;
      bits |= philox.kept(work_.sequence.index, step.head, query, key / kChunk) << chunk * kChunk;
    }
    return C::kOwnsKeys ? transposed(bits, owned) : bits;
  }

  // The bits of one chunk, in kChunk neighbouring rows, are a square matrix.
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

  const Params& p_;
  const Work& work_;
};

}  // namespace flash
