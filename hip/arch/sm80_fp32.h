// fp32 on NVIDIA. The tensor cores would round it to 10 bits of mantissa.
#pragma once

#include <arch/isa/ptx.h>

#include "arch/mma/vector_products.h"
#include "arch/packing/singles.h"

namespace flash {

struct Arch : VectorProducts<Singles> {
  static constexpr Policy policy(Pass pass, int head_dim, bool general) {
    Policy policy = VectorProducts::policy(pass, head_dim, general);
    // The widest dK/dV kernel would spill if it did.
    policy.recomputes_work =
        head_dim >= 128 && (pass != Pass::kDkv || head_dim <= kWidestOrdinaryHead);
    // Otherwise its two rows a lane would spill.
    if (pass == Pass::kForward && head_dim == 128) {
      policy.carry_loads = 1;
      policy.read_ahead = 0;
      policy.fetches_early = false;
    }
    return policy;
  }
};

}  // namespace flash
