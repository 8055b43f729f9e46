// The last kernel of the five-product backward pass. It computes the dK of each sequence's first
// key again, from a dS that has not been rounded.
//
// In most language models that key is an attention sink. It takes much of every query's weight, so
// its row is most of a head's dK. It is also a sum over all queries that largely cancels, which
// magnifies the rounding of dS.
#pragma once

#include "block/owned_rows.h"

namespace flash {

// A block sums kColumns columns of one key head. Its threads take turns at the queries.
template <class T>
struct FirstKey {
  static constexpr int kThreads = 512;
  static constexpr int kColumns = 32;
  static constexpr int kAcross = kColumns / kChunk, kDown = kThreads / kAcross;
  static constexpr int kInFlight = 8;  // Rows that a thread loads at a time.
  static constexpr int kLdsBytes = kThreads * sizeof(f32x8);

  static FLASH_INLINE void run(const Params& p) {
    const u32 slices = ceil_div(p.q.columns, kColumns), index = block_index(p.grid);
    const u32 kv_head = uniform(index / slices % p.kv_heads);
    const Sequence sequence = sequence_at(p, uniform(index / slices / p.kv_heads));
    if (sequence.keys.length == 0) return;
    const int column = index % slices * kColumns + thread_index() % kAcross * kChunk;
    const bool has_column = column < p.q.columns;
    f32x8 sums = has_column ? thread_share(p, sequence, kv_head, column) : f32x8{};

    const Lds own = lds_allocate<kLdsBytes>() + thread_index() * sizeof(float);
    for (int half = kThreads / 2; half >= kAcross; half /= 2) {
      if (thread_index() >= half && thread_index() < 2 * half) {
        FLASH_FOR(n, kChunk) lds_store(own + n * kThreads * 4, float(sums[n]));
      }
      barrier();
      if (thread_index() < half) {
        FLASH_FOR(n, kChunk) sums[n] += lds_load<float>(own + (n * kThreads + half) * 4);
      }
    }
    if (thread_index() < kAcross && has_column) {
      store(p.dk, head_start(p.dk, sequence.keys, kv_head), column, sums * p.scale);
    }
  }

 private:
  static FLASH_INLINE f32x8 thread_share(const Params& p, const Sequence& sequence, u32 kv_head,
                                         int column) {
    const int diagonal = sequence.diagonal(p);
    const Span seeing =
        Span{-diagonal - p.right, -diagonal + p.left + 1}.within({0, sequence.queries.length});
    const u32 group = p.heads / p.kv_heads;
    f32x8 sums = {};
    for (u32 head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      const u64 start = head_start(p.q, sequence.queries, head) + column * kElementBytes;
      for (int first = seeing.begin + thread_index() / kAcross; first < seeing.end;
           first += kInFlight * kDown) {
        float ds[kInFlight];
        Chunk q[kInFlight];
        FLASH_FOR(i, kInFlight) {
          const int row = min(first + i * kDown, seeing.end - 1);
          ds[i] =
              global_load<float>(address_in(p.row_terms, sequence.queries, head, row, kFirstKeyDs));
          q[i] = global_load<Chunk>(start + u64(u32(row)) * p.q.row_stride);
        }
        FLASH_FOR(i, kInFlight) {
          const float factor = first + i * kDown < seeing.end ? ds[i] : 0;
          FLASH_FOR(n, kChunk) sums[n] = fma(factor, Arch::widen(T{}, q[i][n / 2], n % 2), sums[n]);
        }
      }
    }
    return sums;
  }

  static FLASH_INLINE void store(const Rows& dk, u64 row, int column, f32x8 sums) {
    if (dk.is_f32) {
      FLASH_FOR(n, kChunk) global_store(row + (column + n) * sizeof(float), float(sums[n]));
    } else {
      Chunk pairs;
      FLASH_FOR(j, 4) {
        pairs[j] = Arch::round(T{}, canonical_nan(sums[2 * j]), canonical_nan(sums[2 * j + 1]));
      }
      global_store(row + column * kElementBytes, pairs);
    }
  }
};

}  // namespace flash
