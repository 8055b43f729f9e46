// Misuses of Hopper's wgmma, in the manner of broken.hip.

#include "tile/config.h"

namespace flash {

struct Argument {
  u64 data;
  u64 broken;
};

// Multiplies 32 rows of zeros in LDS.
static void fill_and_multiply(bool publishes, bool multiplies) {
  const Lds lds = lds_allocate<4096>();
  FLASH_FOR(half, 2) lds_store(lds + 16 * thread_index() + 2048 * half, Chunk{});
  if (publishes) Arch::publish_lds();
  barrier();
  Arch::Accumulator sums = {};
  if (multiplies) {
    Arch::start_multiply_add<1>(fp16{}, Arch::Operand{}, Swizzled<32>::by_rows(lds, 0, 0), &sums);
  }
}

FLASH_KERNEL(product_of_unpublished_lds, Argument, 128, 1, 1, 1) {
  fill_and_multiply(!p.broken, true);
}

FLASH_KERNEL(wave_skips_a_shared_product, Argument, 128, 1, 1, 1) {
  fill_and_multiply(true, !p.broken || wave_index() != 2);
}

}  // namespace flash
