// Kernels with one mistake each. With `broken` at 0 each is correct, and writes what the test
// expects.

#include "tile/config.h"

namespace flash {

struct Argument {
  u64 data;  // 128 dwords.
  u64 broken;
};

#define TEST_KERNEL(name) FLASH_KERNEL(name, Argument, 128, 1, 1, 1)

static void report(const Argument& p, u32 value) {
  global_store(p.data + 4 * thread_index(), value);
}

TEST_KERNEL(read_past_allocation) {
  report(p, global_load<u32>(p.data + 4 * (thread_index() + p.broken)));
}

TEST_KERNEL(buffer_past_allocation) {
  Buffer(p.data, 512 + 16 * p.broken).store(16 * thread_index(), Chunk{});
}

TEST_KERNEL(misaligned_buffer) { Buffer(p.data + 8 * p.broken, 16).load(0); }

TEST_KERNEL(write_past_lds) {
  lds_store(lds_allocate<2048>() + 16 * (thread_index() + p.broken), 1);
}

TEST_KERNEL(read_before_barrier) {
  const Lds lds = lds_allocate<512>();
  lds_store(lds + 4 * thread_index(), thread_index());
  if (!p.broken) barrier();
  report(p, lds_load<u32>(lds + 4 * (thread_index() ^ 64)));
}

// The lanes are in step, as the vote shows, but that is no barrier.
TEST_KERNEL(trust_the_wave) {
  const Lds lds = lds_allocate<512>();
  lds_store(lds + 4 * thread_index(), thread_index());
  if (p.broken) {
    vote_any(true);
  } else {
    barrier();
  }
  report(p, lds_load<u32>(lds + 4 * (thread_index() ^ 1)));
}

TEST_KERNEL(overwrite_before_barrier) {
  const Lds lds = lds_allocate<512>();
  report(p, lds_load<u32>(lds));
  if (!p.broken) barrier();
  if (thread_index() == 127) lds_store(lds, 1);
}

TEST_KERNEL(wave_skips_barrier) {
  if (!p.broken || thread_index() < 64) barrier();
}

TEST_KERNEL(lane_skips_barrier) {
  if (!p.broken || thread_index() != 5) barrier();
}

TEST_KERNEL(different_barriers) {
  if (p.broken && thread_index() < 64) {
    barrier();
  } else {
    barrier();
  }
}

TEST_KERNEL(read_before_wait) {
  const Lds lds = lds_allocate<2048>();
  copy_to_lds_async(Buffer(p.data, 0), 0, lds + thread_index() / 64 * 1024);
  if (!p.broken) wait_for_async_copies();
  barrier();
  report(p, lds_load<u32>(lds));
  wait_for_async_copies();
}

TEST_KERNEL(wait_without_barrier) {
  const Lds lds = lds_allocate<2048>();
  if (thread_index() < 64) copy_to_lds_async(Buffer(p.data, 0), 0, lds);
  barrier();
  wait_for_async_copies();
  if (!p.broken) barrier();
  report(p, lds_load<u32>(lds));
}

TEST_KERNEL(end_before_wait) {
  copy_to_lds_async(Buffer(p.data, 0), 0, lds_allocate<2048>() + thread_index() / 64 * 1024);
  if (!p.broken) wait_for_async_copies();
}

TEST_KERNEL(varying_scalar) { uniform(thread_index() / (p.broken ? 32 : 64)); }

TEST_KERNEL(varying_quad) { from_quad(Chunk{}, p.broken ? thread_index() % 4 : 0); }

// One product in fp16, in however many instructions the family takes.
template <class Family = Arch>
FLASH_INLINE Arch::Accumulator product(auto owned, auto streamed) {
  Arch::Accumulator sums = {};
  if constexpr (kInstructionsOf<Family> > 1) {
    FLASH_FOR(n, kInstructionsOf<Family>)
    sums = Family::multiply_add(fp16{}, owned, streamed, sums, n);
    return sums;
  } else {
    return Family::multiply_add(fp16{}, owned, streamed, sums);
  }
}

TEST_KERNEL(partial_matrix_product) {
  if (!p.broken || thread_index() % 2) product(Arch::Operand{}, Arch::Fragment{});
}

TEST_KERNEL(unrepeated_operand) {
  const u32x8 operand = {u32(thread_index() % (p.broken ? 32 : 16))};
  __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(operand, operand, f32x8{});
}

// Not mistakes: these show what the simulator gives a kernel.

TEST_KERNEL(read_fresh_lds) { report(p, lds_load<u32>(lds_allocate<4>())); }

// Every element of both operands is fp16's smallest subnormal, 2^-24.
TEST_KERNEL(multiply_subnormals) {
  const Arch::Operand operand = Arch::Operand{} + 0x00010001;
  report(p, bit_cast<u32>(product(operand, operand)[0]));
}

}  // namespace flash
