// Where a sequence lies in the tensors.
//
// Its indices come from device memory, where the host cannot check them. Each is clamped here, so
// that no other code has to distrust them.
#pragma once

#include "base/params.h"
#include "tile/config.h"

namespace flash {

// The rows of one sequence among the queries, or among the keys. Row numbers elsewhere count from
// `first`.
struct Extent {
  u32 batch;
  int first;
  int length;         // The rows in use.
  int padded_length;  // Those in use, and the padding up to the next sequence.
};

struct Sequence {
  u32 index;
  Extent queries, keys;

  // Query i lies on key i + diagonal.
  FLASH_INLINE int diagonal(const Params& p) const {
    return p.is_bottom_right ? keys.length - queries.length : 0;
  }
};

FLASH_INLINE bool is_packed(const Params& p) { return p.queries.starts.data != 0; }

namespace detail {

FLASH_INLINE int index_at(const Indices& indices, u32 index, int least, int most) {
  return uniform(clamp(uniform_load<int>(indices.data + index * indices.stride), least, most));
}

// The first row of a packed sequence. Two extra sequences, numbered -1 and p.sequences, hold the
// rows before the first real one and after the last. Their length is 0, so those rows get zeros
// like any other padding.
FLASH_INLINE int start_of(const Params& p, const Side& side, int index) {
  if (index < 0) return 0;
  return u32(index) > p.sequences ? side.rows : index_at(side.starts, index, 0, side.rows);
}

}  // namespace detail

FLASH_INLINE Extent extent_of(const Params& p, const Side& side, u32 index) {
  Extent extent = {.batch = index, .first = 0, .length = side.rows, .padded_length = side.rows};
  if (is_packed(p)) {
    const int first = detail::start_of(p, side, index);
    const int padded_length = max(detail::start_of(p, side, index + 1) - first, 0);
    if (index >= p.sequences)
      return {.batch = 0, .first = first, .length = 0, .padded_length = padded_length};
    extent = {.batch = 0,
              .first = first,
              .length = min(padded_length, side.longest),
              .padded_length = padded_length};
  }
  if (side.used.data) extent.length = detail::index_at(side.used, index, 0, extent.length);
  return extent;
}

// If two launches share the forward pass, each takes the other's queries for padding.
FLASH_INLINE Extent for_this_launch(const Params& p, Extent queries) {
  if ((queries.length <= p.few_queries) != bool(p.takes_few)) queries.length = 0;
  return queries;
}

FLASH_INLINE Sequence sequence_at(const Params& p, u32 index) {
  return {index, extent_of(p, p.queries, index), extent_of(p, p.keys, index)};
}

// Finds the packed sequence that a block's tile of `rows` belongs to. Each sequence starts a new
// tile.
//
// The tiles of sequence s are numbered from start(s) / rows + s + 1 on. That wastes at most one
// block on each sequence, and in return needs neither a prefix sum nor the longest length. Where a
// tile holds several heads, each row of the tensor counts `heads` times.
struct VarlenTiles {
  static FLASH_INLINE u32 count(const Params& p, const Side& side, int rows, int heads = 1) {
    return side.rows * heads / rows + p.sequences + 2;
  }

  static FLASH_INLINE u32 first_tile(int first_row, int sequence, int rows, int heads = 1) {
    return first_row * heads / rows + sequence + 1;
  }

  // The sequence that a tile belongs to, and the number of its first tile.
  int sequence = -1;
  u32 first = 0;

  FLASH_INLINE VarlenTiles(const Params& p, const Side& side, u32 tile, int rows, int heads = 1) {
    for (int beyond = p.sequences + 1; beyond - sequence > 1;) {
      const int middle = (sequence + beyond) / 2;
      const u32 its_first = first_tile(detail::start_of(p, side, middle), middle, rows, heads);
      if (its_first <= tile) {
        sequence = middle;
        first = its_first;
      } else {
        beyond = middle;
      }
    }
  }
};

}  // namespace flash
