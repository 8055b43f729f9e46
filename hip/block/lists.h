// Looking a block up in the caller's block lists.
//
// The host cannot check them. Whatever they hold, nothing here reads outside their tensors.
#pragma once

#include "block/work.h"

namespace flash {

// The list of one block of queries.
//
// Its kernel is short of scalar registers, so the lists' sizes are read one by one, where needed.
class BlockList {
 public:
  // What `find` gives in place of the number of a bit mask.
  static constexpr int kWholeBlock = -1, kUnlisted = -2;

  FLASH_INLINE BlockList(const BlockLists& lists, u32 sequence, u32 head, int query)
      : lists_(lists) {
    const u64 offset = lists.offsets.address(sequence, head / read_here(lists.heads_per_list),
                                             query >> read_here(lists.log2_size), 0);
    given_ = {uniform_load<int>(offset), uniform_load<int>(offset + lists.offsets.row_stride)};
  }

  // The bit mask of the block that has this key.
  FLASH_INLINE int find(int key) const {
    const int block = key >> read_here(lists_.log2_size);
    for (Span left = entries(); !left.is_empty();) {
      const int middle = u32(left.begin + left.end) / 2, listed = block_at(middle);
      if (listed == block)
        return max(min(mask_at(middle), read_here(lists_.masks) - 1), kWholeBlock);
      left = listed < block ? Span{middle + 1, left.end} : Span{left.begin, middle};
    }
    return kUnlisted;
  }

  // Whether it breaks the rules of src/attention/block_lists.rs. A wave's lanes share the work.
  FLASH_INLINE bool is_broken(int keys) const {
    bool is_bad =
        given_.begin < 0 || given_.end < given_.begin || given_.end > read_here(lists_.entries);
    const Span all = entries();
    for (int entry = all.begin + Arch::lane(); entry < all.end; entry += Arch::kWaveSize) {
      const int block = block_at(entry), mask = mask_at(entry);
      is_bad |= block <= (entry == all.begin ? -1 : block_at(entry - 1));
      is_bad |= block > (keys - 1) >> read_here(lists_.log2_size) || mask < -1 ||
                mask >= read_here(lists_.masks);
    }
    return vote_any(is_bad);
  }

 private:
  FLASH_INLINE Span entries() const {
    return {clamp(given_.begin, 0, read_here(lists_.entries)),
            clamp(given_.end, 0, read_here(lists_.entries))};
  }

  static FLASH_INLINE int at(const Indices& indices, u32 entry) {
    return uniform_load<int>(indices.data + entry * indices.stride);
  }

  FLASH_INLINE int block_at(int entry) const { return at(lists_.indices, entry); }

  FLASH_INLINE int mask_at(int entry) const {
    return lists_.mask_indices.data ? at(lists_.mask_indices, entry) : kWholeBlock;
  }

  const BlockLists& lists_;
  Span given_;  // Its entries, by the offsets.
};

}  // namespace flash
