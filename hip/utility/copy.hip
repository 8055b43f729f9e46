// Copies between a tensor of any layout and an aligned copy of it in the workspace. Columns that
// the source lacks become zero.

#include "block/work.h"

namespace flash {

constexpr int kThreads = 256;
constexpr int kThreadsPerRow = 32;
constexpr int kBlockRows = kThreads / kThreadsPerRow;

template <class Bits>
FLASH_INLINE void copy_row(const CopyParams& p, u64 index) {
  const u32 row = index % p.sequence, head = index / p.sequence % p.heads;
  const u64 batch = index / p.sequence / p.heads;
  for (u32 column = thread_index() % kThreadsPerRow; column < p.to_dim; column += kThreadsPerRow) {
    const Bits bits =
        column < p.from_dim ? global_load<Bits>(p.from.address(batch, head, row, column)) : 0;
    global_store(p.to.address(batch, head, row, column), bits);
  }
}

FLASH_KERNEL(flash_copy, CopyParams, kThreads, 1, kBlockRows, 1, 0) {
  if (block_index(p.grid) >= p.grid.blocks) return;
  const u64 first = u64(block_index(p.grid)) * kBlockRows + thread_index() / kThreadsPerRow;
  for (u64 index = first; index < p.rows; index += u64(p.grid.blocks) * kBlockRows) {
    if (p.element_bytes == 1) copy_row<u8>(p, index);
    if (p.element_bytes == 2) copy_row<u16>(p, index);
    if (p.element_bytes == 4) copy_row<u32>(p, index);
  }
}

}  // namespace flash
