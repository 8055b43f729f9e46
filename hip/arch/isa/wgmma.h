// Hopper's matrix instruction, which the four warps of a warpgroup issue together. It runs in the
// background, and reads its right side straight from LDS. The simulator replaces this header, so
// include it with angle brackets.
#pragma once

#include <arch/isa/ptx.h>

namespace flash {

FLASH_INLINE u32 lds_address(Lds lds) { return u32(u64(lds)); }

// wgmma sees only those of this thread's writes to LDS that came before this.
FLASH_INLINE void publish_to_wgmma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Instructions come in batches: begin_wgmma, any number of wgmma, end_wgmma. From the first until
// wait_for_wgmma, nothing else may touch their sums or write their operands.
FLASH_INLINE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FLASH_INLINE void end_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
FLASH_INLINE void wait_for_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// The compiler does not know that those three concern registers. It computes `value` before this
// point, and uses it only after it.
FLASH_INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
FLASH_INLINE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

#define FLASH_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FLASH_16(i) FLASH_4(i), FLASH_4(i + 4), FLASH_4(i + 8), FLASH_4(i + 12)
#define FLASH_SUMS_32 FLASH_16(0)
#define FLASH_SUMS_64 FLASH_SUMS_32, FLASH_16(16)
#define FLASH_SUMS_128 FLASH_SUMS_64, FLASH_16(32), FLASH_16(48)
#define FLASH_LIST_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FLASH_LIST_64 \
  FLASH_LIST_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FLASH_LIST_128                                               \
  FLASH_LIST_64                                                      \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FLASH_HEAD(n, type) \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" FLASH_LIST_##n "}, "

// The three ones keep the sums, and the signs of A and B.
#define FLASH_WGMMA(n, type)                                                                   \
  if constexpr (kColumns == n && kSame<A, u64>) {                                              \
    asm volatile(FLASH_HEAD(n, type) "%[a], %[b], 1, 1, 1, 0, %[t];"                           \
                 : FLASH_SUMS_##n                                                              \
                 : [a] "l"(a), [b] "l"(b), [t] "n"(int(kTransposesB)));                        \
  } else if constexpr (kColumns == n) {                                                        \
    asm volatile(FLASH_HEAD(n, type) "{%[a0], %[a1], %[a2], %[a3]}, %[b], 1, 1, 1, %[t];"      \
                 : FLASH_SUMS_##n                                                              \
                 : [a0] "r"(a[0]), [a1] "r"(a[1]), [a2] "r"(a[2]), [a3] "r"(a[3]), [b] "l"(b), \
                   [t] "n"(int(kTransposesB)));                                                \
  }

// d += A * B, for 64 rows, kColumns columns and a depth of 16. Each warp has 16 of the rows, and
// d[4j] to d[4j + 3] are as in mma_16x8x16 for the j-th 8 columns. `b` is a matrix descriptor. `a`
// is one too, or four registers as in mma_16x8x16.
template <int kColumns, bool kTransposesB, class T, class A>
FLASH_INLINE void wgmma(T, A a, u64 b, float* d) {
  static_assert(kColumns == 32 || kColumns == 64 || kColumns == 128);
  if constexpr (kSame<T, fp16>) {
    FLASH_WGMMA(32, "f16") FLASH_WGMMA(64, "f16") FLASH_WGMMA(128, "f16")
  } else {
    FLASH_WGMMA(32, "bf16") FLASH_WGMMA(64, "bf16") FLASH_WGMMA(128, "bf16")
  }
}

}  // namespace flash
