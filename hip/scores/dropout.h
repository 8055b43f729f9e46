// Dropout on a step's weights. The plain kernels have none of it.
//
// Kept weights are not divided by 1 - p here. Each result is instead, once, after the main loop.
#pragma once

#include "block/pipeline.h"
#include "scores/philox.h"

namespace flash {

template <class C>
FLASH_INLINE float keep_probability(const Params& p) {
  return C::kIsGeneral ? p.keep_probability : 1;
}

template <class C>
FLASH_INLINE float dropout_scale(const Params& p) {
  return C::kIsGeneral ? p.dropout_scale : 1;
}

// Which weights of a step are kept: one bit for each of the lane's values.
template <class C>
struct KeepMask {
  bool drops_any = false;
  u32 bits[C::kLaneRows] = {};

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
};

template <class C>
class Dropout {
 public:
  FLASH_INLINE Dropout(const Params& p, const Work& work) : p_(p), work_(work) {}

  // A call with dropout has no whole tiles: see prefetch.h.
  FLASH_INLINE bool is_on(Step step) const {
    return C::kIsGeneral && !step.is_whole && p_.dropout.threshold != 0;
  }

  // Never call this between a product and the first use of its result: the compiler would move the
  // product past the branch here, and keep all its operands waiting in registers.
  FLASH_INLINE KeepMask<C> draw(Step step) const {
    KeepMask<C> kept;
    if constexpr (C::kIsGeneral) {
      static_assert(Scores<C>::kValues <= 32);
      kept.drops_any = is_on(step);
      if (kept.drops_any) FLASH_FOR(row, C::kLaneRows) kept.bits[row] = draw_row(step, row);
    }
    return kept;
  }

 private:
  // One call of Philox gives the bits for one query and a chunk of keys. In the dK/dV kernel a lane
  // needs the opposite, one key and a chunk of queries. So kChunk neighbouring rows each draw for
  // one of the queries, and then transpose the bits among themselves.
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

  const Params& p_;
  const Work& work_;
};

}  // namespace flash
