// Passing over the keys that a mask or a bias of -inf hides from all of a block's rows.
//
// The decode kernels have too few rows to be worth the launches that find a route. Each wave
// surveys its own split instead, before the main loop, and keeps the result in one register.
#pragma once

#include "block/survey.h"
#include "decode/packed_heads.h"

namespace flash {

// A call over a cache has neither.
FLASH_INLINE bool may_hide_keys(const Params& p) {
  return FLASH_RARELY(p.mask.elements.data || p.bias.elements.data);
}

template <class C>
class ShownKeys {
  // Any further squares count as shown. The plan keeps splits shorter than that.
  static constexpr u32 kSquares = 32 * Arch::kWaveSize;

 public:
  FLASH_INLINE ShownKeys(const Params& p, const GroupWork& work, Span keys)
      : origin_(keys.begin & -kSquare) {
    if (!may_hide_keys(p)) return;
    next_check_ = 0;
    const int end = min<int>(keys.end, origin_ + kSquares * kSquare);
    for (int first = origin_; first < end; first += kSurveyKeys) {
      const u32 square = u32(first - origin_) / kSquare;
      const u32 own = ~survey(p, work, {first, end}) & ((1 << kSurveySquares) - 1);
      hidden_ |= u32(Arch::lane()) == square / 32 ? own << square % 32 : 0;
    }
  }

  // Moves the start of `rows` past any hidden squares.
  FLASH_INLINE void skip_hidden(Span& rows) {
    if (!FLASH_RARELY(rows.begin >= next_check_)) return;
    while (!rows.is_empty() && is_hidden(u32(rows.begin - origin_) / kSquare)) {
      rows.begin = (rows.begin & -kSquare) + kSquare;
    }
    next_check_ = (rows.begin & -kSquare) + kSquare;
  }

 private:
  static FLASH_INLINE u32 survey(const Params& p, const GroupWork& work, Span keys) {
    const int first_head = work.kv_head * work.group;
    const auto query_of = [&](u32 row) { return uniform(row / work.group); };
    const ScoreRows rows = {
        work.sequence,
        {first_head, first_head + work.group},
        {query_of(work.block_rows.begin), query_of(work.block_rows.end - 1) + 1}};
    const u32 shown =
        p.mask.elements.data ? shown_squares(p.mask.elements, u8(0), rows, keys) : ~0u;
    if (!p.bias.elements.data || !shown) return shown;
    if (C::kIsFp32 || p.bias.is_f32)
      return shown & shown_squares(p.bias.elements, bit_cast<u32>(-kInfinity), rows, keys);
    constexpr u16 kMinusInfinity = C::kIsFp16 ? 0xfc00 : 0xff80;
    return shown & shown_squares(p.bias.elements, kMinusInfinity, rows, keys);
  }

  FLASH_INLINE bool is_hidden(u32 square) const {
    return vote_any(u32(Arch::lane()) == square / 32 && hidden_ >> square % 32 & 1);
  }

  int origin_;
  int next_check_ = __INT_MAX__;
  u32 hidden_ = 0;  // Lane n has a bit for each of the squares from 32 * n on.
};

// For a cache of fp8.
struct AllKeysShown {
  FLASH_INLINE AllKeysShown(const Params&, const GroupWork&, Span) {}
  FLASH_INLINE void skip_hidden(Span&) {}
};

}  // namespace flash
