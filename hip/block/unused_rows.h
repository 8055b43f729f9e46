// Writes the results of padding rows, which no sequence uses. A block does that before its main
// loop.
#pragma once

#include "block/owned_rows.h"

namespace flash {

template <class C>
class UnusedRows {
 public:
  FLASH_INLINE explicit UnusedRows(const Work& work) : work_(work) {}

  FLASH_INLINE bool exist() const {
    return !work_.unused_rows.is_empty() && (C::kSlices == 1 || work_.slice_begin == 0);
  }

  // Both leave a null tensor alone.
  FLASH_INLINE void clear(const Rows& tensor) const {
    const Span rows = work_.unused_rows;
    const Buffer buffer = buffer_over(head_start(tensor, work_.owned, work_.head),
                                      tensor.row_stride, rows, C::kBlockRows);
    const u32 row_chunks = tensor.columns * (tensor.is_f32 ? 4 : 2) / kChunkBytes;
    for (u32 i = thread_index(); i < (rows.end - rows.begin) * row_chunks; i += C::kThreads) {
      buffer.store(i / row_chunks * tensor.row_stride + i % row_chunks * kChunkBytes, Chunk{});
    }
  }

  FLASH_INLINE void fill(const Elements& tensor, int column, float value) const {
    static_assert(C::kBlockRows <= C::kThreads);
    const int row = work_.unused_rows.begin + thread_index();
    if (!tensor.data || row >= work_.unused_rows.end) return;
    global_store(address_in(tensor, work_.owned, work_.head, row, column), value);
  }

 private:
  Work work_;
};

}  // namespace flash
