// How NVIDIA's cp.async fills a streamed tile, whatever its layout in LDS.
#pragma once

#include <arch/isa/ptx.h>

#include "arch/lds/streamed_tile.h"

namespace flash {

// Layout::offset(row, column) is where a chunk goes. Its pattern must repeat every 32 rows and
// every 64 columns.
template <class C, class Layout>
class AsyncLoads {
  static constexpr int kRowChunks = C::kHeadDim / kChunk;
  // Eight threads load a cache line of a row, and go on along it and down the tile.
  static constexpr int kThreadsAcross = min(kRowChunks, 8);
  static constexpr int kLoadsAcross = kRowChunks / kThreadsAcross;
  static constexpr int kRowsPerRound = C::kThreads / kThreadsAcross;
  static constexpr int kLoadsDown = C::kTileRows / kRowsPerRound;
  static_assert(kLoadsDown * kRowsPerRound == C::kTileRows);

 public:
  FLASH_INLINE AsyncLoads(u32 row_stride, int head_dim)
      : row_stride_(row_stride), head_dim_(head_dim) {}

  FLASH_INLINE void fetch(Buffer rows, Lds tile, auto is_due) const {
    static_assert(C::kBuffers == 2, "or this would overwrite the tile being read");
    if (!is_due(0, 1)) return;
    // Beside Hopper's products, checking each chunk would take too long, so full tiles go without.
    const bool is_full = (C::kTileRows - 1) * row_stride_ < rows.bytes && head_dim_ == C::kHeadDim;
    constexpr bool kIsHopper = requires { C::Family::kWavesPerProduct; };
    if (!kIsHopper || FLASH_RARELY(!is_full)) {
      copy(rows, tile, true);
    } else {
      copy(rows, tile, false);
    }
  }

  FLASH_INLINE void commit(Lds) const { wait_for_async_copies(); }

  // A thread's share of the tile, for a caller that loads it itself.
  static constexpr int kShare = kLoadsDown * kLoadsAcross;
  FLASH_INLINE Place place(int i) const {
    const u32 thread = thread_index();
    return {int(thread / kThreadsAcross) + i / kLoadsAcross * kRowsPerRound,
            int(thread % kThreadsAcross + i % kLoadsAcross * kThreadsAcross) * kChunk};
  }

  FLASH_INLINE void write(Lds tile, const Chunk* share) const {
    FLASH_FOR(down, kLoadsDown) {
      // The others are at constant distances from this one, and so take no registers.
      const auto [row, column] = place(down * kLoadsAcross);
      const Lds first = tile + Layout::offset(row, column);
      FLASH_FOR(across, kLoadsAcross) {
        lds_store(first + Layout::offset(0, across * kThreadsAcross * kChunk),
                  share[down * kLoadsAcross + across]);
      }
    }
  }

 private:
  // The compiler hoists each offset into a register, unless the thread's index is hidden from it.
  FLASH_INLINE void copy(Buffer rows, Lds tile, bool checks) const {
    const bool holds_offsets = C::kPolicy.holds_load_offsets && !checks;
    const u32 thread = holds_offsets ? thread_index() : opaque(thread_index());
    const int row = thread / kThreadsAcross, column = thread % kThreadsAcross * kChunk;
    u32 row_offset = row * row_stride_;
    u64 source = rows.address + (row_offset + column * kElementBytes);
    FLASH_FOR(down, kLoadsDown) {
      const Lds target = tile + Layout::offset(row + down * kRowsPerRound % 32, column);
      FLASH_FOR(across, kLoadsAcross) {
        const int column_offset = across * kThreadsAcross * kChunk;
        const bool is_inside = row_offset < rows.bytes && column < head_dim_ - column_offset;
        copy_to_lds_async(source + column_offset * kElementBytes, !checks || is_inside,
                          target + Layout::offset(down * kRowsPerRound / 32 * 32, column_offset));
      }
      row_offset += kRowsPerRound * row_stride_;
      source += kRowsPerRound * row_stride_;
    }
  }

  u32 row_stride_;
  int head_dim_;
};

}  // namespace flash
