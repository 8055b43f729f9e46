// What fp8 on CDNA 3 and 4 share. A lane's 16 results of one matrix are one chunk.
#pragma once

#include <arch/isa/amdgcn.h>

#include "arch/lds/staged_tile.h"
#include "arch/mma/mfma.h"
#include "arch/packing/quads.h"
#include "base/policy.h"

namespace flash {

template <Format kFormat, int kBuffers>
struct MfmaFp8 : Quads<Mfma, kFormat> {
  static constexpr int kXcds = 8;

  // Result e of a lane comes from row 8 * (e / 4) + 4 * (lane / 32) + e % 4 of A. This makes it
  // column 16 * (lane / 32) + e.
  static constexpr int row_of_a(int column) {
    return (column & ~28) | (column & 12) << 1 | (column & 16) >> 2;
  }

  static constexpr Policy policy(Pass, int head_dim, bool) {
    if (head_dim > kWidestOrdinaryHead) return in_turns(4, 1, 64, 1);
    if (head_dim > 128) {
      return {.waves = 4, .tile_rows = 64, .buffers = kBuffers, .waves_per_simd = 1};
    }
    return {
        .waves = 8, .tile_rows = 128, .step_rows = 64, .buffers = kBuffers, .waves_per_simd = 2};
  }
};

}  // namespace flash
