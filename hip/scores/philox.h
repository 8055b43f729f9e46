// The random bits of dropout. src/problem/philox.rs describes the generator, and computes the same
// bits.
#pragma once

#include "base/params.h"
#include "tile/config.h"

namespace flash {

class Philox {
 public:
  FLASH_INLINE explicit Philox(const DropoutParams& dropout)
      : seed_(dropout.seed_is_address ? uniform_load<u64>(dropout.seed) : dropout.seed),
        threshold_(dropout.threshold) {}

  // Bit n says whether the weight of key kChunk * key_chunk + n is kept.
  FLASH_INLINE u32 kept(u32 sequence, u32 head, u32 query, u32 key_chunk) const {
    u32x4 counter = {key_chunk / kCounterChunks, query, head, sequence};
    FLASH_FOR(round, kRounds) {
      const u64 first = u64(0xd2511f53) * counter[0], second = u64(0xcd9e8d57) * counter[2];
      counter = u32x4{
          u32(second >> 32) ^ counter[1] ^ (u32(seed_) + round * 0x9e3779b9), u32(second),
          u32(first >> 32) ^ counter[3] ^ (u32(seed_ >> 32) + round * 0xbb67ae85), u32(first)};
    }
    u32 bits = 0;
    FLASH_FOR(n, kCounterKeys) bits |= u32(u16(counter[n / 2] >> n % 2 * 16) >= threshold_) << n;
    return bits >> key_chunk % kCounterChunks * kChunk & ((1 << kChunk) - 1);
  }

 private:
  static constexpr int kRounds = 7;
  static constexpr int kCounterKeys = 8, kCounterChunks = ceil_div(kCounterKeys, kChunk);

  u64 seed_;
  u32 threshold_;
};

}  // namespace flash
