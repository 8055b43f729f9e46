// Writes new keys and values into a cache, and rotates the keys and the queries. A block takes one
// head of one token at a time.

#include "decode/paging.h"
#include "tile/format.h"
#include "tile/fp8.h"

namespace flash {

constexpr int kThreads = 128;

struct Token {
  u32 sequence, index, head;

  FLASH_INLINE Token(u64 row, u32 tokens, u32 heads)
      : sequence(uniform(row / heads / tokens)),
        index(uniform(row / heads % tokens)),
        head(uniform(row % heads)) {}

  FLASH_INLINE u64 address(const Elements& tensor, u32 column) const {
    return tensor.address(sequence, head, index, column);
  }
};

FLASH_INLINE float rotated(const AppendParams& p, const Elements& tensor, Token token, u32 column,
                           u32 position) {
  const Rotary& rotary = p.rotary;
  const float own = load(p.format, token.address(tensor, column));
  if (column >= 2 * rotary.pairs) return own;
  if (position >= rotary.positions) return __builtin_nanf("");

  const bool is_second = rotary.is_interleaved ? column % 2 : column >= rotary.pairs;
  const u32 gap = rotary.is_interleaved ? 1 : rotary.pairs;
  const u32 pair = rotary.is_interleaved ? column / 2 : column - is_second * gap;
  const float other =
      load(p.format, token.address(tensor, is_second ? column - gap : column + gap));
  const float cos = load(rotary.format, rotary.cos.address(0, 0, position, pair));
  const float sin = load(rotary.format, rotary.sin.address(0, 0, position, pair));
  return own * cos + (is_second ? other : -other) * sin;
}

FLASH_INLINE void append_token(const AppendParams& p, Token token) {
  Slots slots(p.cache, token.sequence);
  if (!slots.is_valid) return;
  const u32 slot = slots.used.end - p.cache.appended + token.index;
  const Location target = slots.locate(slot);
  if (!slots.is_valid) return;

  const auto write = [&](const Elements& cache, const Elements& scales, u32 columns,
                         auto value_at) {
    const float scale = fp8_descale(scales, token.sequence, token.head);
    for (u32 column = thread_index(); column < columns; column += kThreads) {
      const u64 address = cache.address(target.page, token.head, target.row, column);
      if (is_fp8(p.cache.format)) {
        global_store(address, round_to_fp8(p.cache.format, value_at(column), scale));
      } else {
        store(p.cache.format, address, value_at(column));
      }
    }
  };
  write(p.k_cache, p.k_descale, p.head_dim,
        [&](u32 column) { return rotated(p, p.k, token, column, slot); });
  write(p.v_cache, p.v_descale, p.value_dim,
        [&](u32 column) { return load(p.format, token.address(p.v, column)); });
}

FLASH_INLINE void rotate_query(const AppendParams& p, Token token) {
  const Slots slots(p.cache, token.sequence);
  const u32 position = slots.used.end - p.cache.appended + (p.queries_advance ? token.index : 0);
  for (u32 column = thread_index(); column < p.rotated_columns; column += kThreads) {
    const float value = column < p.head_dim ? rotated(p, p.q, token, column, position) : 0;
    store(p.format, token.address(p.rotated_q, column), value);
  }
}

FLASH_KERNEL(flash_append, AppendParams, kThreads, 1, 1, 1, 0) {
  if (block_index(p.grid) >= p.grid.blocks) return;
  for (u64 row = block_index(p.grid); row < p.key_rows + p.query_rows; row += p.grid.blocks) {
    if (row < p.key_rows) {
      append_token(p, Token(row, p.cache.appended, p.kv_heads));
    } else {
      rotate_query(p, Token(row - p.key_rows, p.queries, p.heads));
    }
  }
}

}  // namespace flash
