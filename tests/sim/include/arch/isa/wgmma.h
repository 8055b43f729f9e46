// Stands in for hip/arch/isa/wgmma.h. Each warp computes its own 16 rows, at once.
#pragma once

#include <arch/isa/ptx.h>

namespace sim {

// A matrix descriptor, as the PTX manual defines it for a swizzle of 128 bytes.
class Descriptor {
 public:
  explicit Descriptor(flash::u64 bits)
      : start_(field(bits, 0)), leading_(field(bits, 16)), stride_(field(bits, 32)) {
    if (bits >> 46 != 1 << 16) __builtin_trap();
  }

  // The elements at `depth` and `depth + 1` of a row of A or a column of B.
  u32 pair(u32 across, u32 depth, bool is_transposed) const {
    if (!is_transposed) return word(across / 8 * stride_ + across % 8 * 128 + depth * 2);
    const u32 first =
        across / 64 * leading_ + across % 64 / 2 * 4 + depth / 8 * stride_ + depth % 8 * 128;
    return flash::pick_elements(word(first), word(first + 128), across % 2);
  }

 private:
  static u32 field(flash::u64 bits, int lowest) { return (bits >> lowest & 0x3fff) * 16; }

  u32 word(u32 offset) const {
    const u32 address = start_ + offset;
    return hooks.lds_read_published(address ^ (address >> 7 & 7) << 4);
  }

  u32 start_, leading_, stride_;
};

}  // namespace sim

namespace flash {

inline u32 lds_address(Lds lds) { return lds; }
inline void publish_to_wgmma() { sim::hooks.lds_publish(); }
inline void begin_wgmma() {}
inline void end_wgmma() {}
inline void wait_for_wgmma() {}
inline void pin(auto&) {}

template <int kColumns, bool kTransposesB, class T, class A>
__attribute__((noinline)) void wgmma(T type, A a, u64 b, float* d) {
  const u32 group = thread_index() % 32 / 4, depth = thread_index() % 4 * 2;
  u32x4 left;
  if constexpr (kSame<A, u64>) {
    SIM_EXECUTE(int, kWgmma, (u32x4{u32(b), u32(b >> 32), u32(a), u32(a >> 32)}));
    const u32 row = thread_index() / 32 % 4 * 16 + group;
    FLASH_FOR(i, 4) left[i] = sim::Descriptor(a).pair(row + i % 2 * 8, depth + i / 2 * 8, false);
  } else {
    SIM_EXECUTE(int, kWgmma, (u32x4{u32(b), u32(b >> 32)}));
    left = a;
  }
  for (int j = 0; j < kColumns / 8; ++j, d += 4) {
    u32x2 right;
    FLASH_FOR(i, 2) right[i] = sim::Descriptor(b).pair(8 * j + group, depth + i * 8, kTransposesB);
    const f32x4 sums = mma_16x8x16(type, left, right, f32x4{d[0], d[1], d[2], d[3]});
    FLASH_FOR(e, 4) d[e] = sums[e];
  }
}

}  // namespace flash
