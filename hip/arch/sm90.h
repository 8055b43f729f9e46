// Hopper (H100, H200): wgmma, which four warps issue together and which runs beside their vector
// work.
#pragma once

#include "arch/lds/swizzled_tile.h"
#include "arch/mma/layout_16x8.h"

namespace flash {

struct Arch : Layout16x8 {
  static constexpr int kWavesPerProduct = 4;
  static constexpr int kLdsAlignment = kSwizzleBytes;

  using Fragment = MatrixInLds;
  template <class C, Reading>
  using StreamedTile = SwizzledTile<C>;
  template <class C>
  using InputInLds = SwizzledInput<C>;

  // wgmma reads a row's elements in their own order, in which lane t has pair t of every chunk. An
  // owned input has chunk t there instead.
  static FLASH_INLINE Operand for_product_by_rows(Operand input) {
    FLASH_FOR(row, 2) {
      Chunk pairs;
      FLASH_FOR(j, 4) pairs[j] = input.halves[j / 2][j % 2 * 2 + row];
      pairs = bit_cast<Chunk>(transposed_in_quad(bit_cast<f32x4>(pairs)));
      FLASH_FOR(j, 4) input.halves[j / 2][j % 2 * 2 + row] = pairs[j];
    }
    return input;
  }

  static FLASH_INLINE void pin(Accumulator& sums) {
    FLASH_FOR(i, 16) {
      float sum = sums[i];
      flash::pin(sum);
      sums[i] = sum;
    }
  }

  static FLASH_INLINE void pin(Operand& operand) {
    FLASH_FOR(half, 2) FLASH_FOR(i, 4) {
      u32 word = operand.halves[half][i];
      flash::pin(word);
      operand.halves[half][i] = word;
    }
  }

  static FLASH_INLINE void pin(MatrixInLds) {}

  static FLASH_INLINE void publish_lds() { publish_to_wgmma(); }
  static FLASH_INLINE void begin_products() { begin_wgmma(); }
  static FLASH_INLINE void end_products() { end_wgmma(); }
  static FLASH_INLINE void wait_for_products() { wait_for_wgmma(); }

  // Starts adding one strip of the depth to all the columns of `sums`.
  template <int kParts>
  static FLASH_INLINE void start_multiply_add(auto type, auto owned, MatrixInLds streamed,
                                              Accumulator* sums) {
    constexpr int kColumns = kParts * kMatrixColumns;
    float d[kColumns / 2];
    FLASH_FOR(i, kColumns / 2) d[i] = sums[i / 16][element_of(i / 4 % 4, i % 4)];
    FLASH_FOR(half, 2) {
      if (streamed.is_by_columns) {
        wgmma<kColumns, true>(type, owned.halves[half], streamed.halves[half], d);
      } else {
        wgmma<kColumns, false>(type, owned.halves[half], streamed.halves[half], d);
      }
    }
    FLASH_FOR(i, kColumns / 2) sums[i / 16][element_of(i / 4 % 4, i % 4)] = d[i];
  }

  // Chosen by timing on an H200. Several small blocks on a multiprocessor beat one large one, since
  // one block's products run during another's softmax. The dK/dV kernel lacks the registers for
  // that.
  static constexpr Policy policy(Pass pass, int head_dim, bool) {
    Policy policy = {.waves = 4,
                     .tile_rows = 64,
                     .buffers = 2,
                     .read_ahead = 0,
                     .has_whole_tile_loop = true,
                     .interleaves = true,
                     .carry_loads = 1,
                     .recomputes_work = true,
                     .waves_per_simd = 2};
    if (pass == Pass::kForward) {
      policy.holds_load_offsets = true;
      if (head_dim == 64) policy.waves_per_simd = 4;
      return policy;
    }
    policy.score_input = policy.dp_input = Placement::kLds;
    // With that loop, ptxas 12.9 crashes on the dQ kernel.
    if (pass == Pass::kDq) policy.has_whole_tile_loop = false;
    if (pass == Pass::kDkv && head_dim == 128) policy.waves = 8;
    if (pass == Pass::kDkv && head_dim == 64) policy.waves_per_simd = 3;
    return policy;
  }

  static constexpr void adjust(Policy& policy, Pass pass, int, bool is_fp16) {
    // This one also stores the scales of dS, for which the policy leaves no registers.
    if (pass == Pass::kBandDkv && is_fp16) {
      policy.interleaves = false;
      policy.waves_per_simd = 2;
    }
  }
};

}  // namespace flash
