// Writes the mask that dropout applies, as bytes.

#include "block/work.h"
#include "scores/philox.h"

namespace flash {

constexpr int kThreads = 256;
constexpr int kThreadsPerRow = 32;
constexpr int kBlockRows = kThreads / kThreadsPerRow;

// The sequence that a row of the mask belongs to, and the row's position in it.
struct Query {
  u32 sequence, position;
  bool is_in_a_sequence;
};

// The starts need no clamping: they choose the counters of the generator, and never an address.
FLASH_INLINE Query locate(const DropoutMaskParams& p, u32 batch, u32 row) {
  if (!p.starts.data) return {batch, row, true};
  const auto start = [&](u32 index) {
    return global_load<u32>(p.starts.data + index * p.starts.stride);
  };
  u32 sequence = 0, beyond = p.packed_sequences;
  if (row < start(sequence) || row >= start(beyond)) return {0, 0, false};
  while (beyond - sequence > 1) {
    const u32 middle = (sequence + beyond) / 2;
    if (start(middle) <= row) {
      sequence = middle;
    } else {
      beyond = middle;
    }
  }
  return {sequence, row - start(sequence), true};
}

FLASH_INLINE void write_row(const DropoutMaskParams& p, const Philox& philox, u64 index) {
  const u32 row = index % p.queries, head = index / p.queries % p.heads;
  const u32 batch = index / p.queries / p.heads;
  const Query query = locate(p, batch, row);
  for (u32 key = thread_index() % kThreadsPerRow * kChunk; key < p.keys;
       key += kThreadsPerRow * kChunk) {
    const u32 kept = query.is_in_a_sequence
                         ? philox.kept(query.sequence, head, query.position, key / kChunk)
                         : 0;
    for (u32 n = 0; n < min<u32>(kChunk, p.keys - key); ++n) {
      global_store(p.mask.address(batch, head, row, key + n), u8(kept >> n & 1));
    }
  }
}

FLASH_KERNEL(flash_dropout_mask, DropoutMaskParams, kThreads, 1, kBlockRows, 1, 0) {
  if (block_index(p.grid) >= p.grid.blocks) return;
  const Philox philox(p.dropout);
  const u64 first = u64(block_index(p.grid)) * kBlockRows + thread_index() / kThreadsPerRow;
  for (u64 index = first; index < p.rows; index += u64(p.grid.blocks) * kBlockRows) {
    write_row(p, philox, index);
  }
}

}  // namespace flash
