// The lane layout of the 32x32 MFMA instructions.
//
// Owned rows are the B operand, so lanes l and l + 32 share owned row l, and a product's result
// is the next product's operand as it stands.
#pragma once

#include <arch/isa/amdgcn.h>

#include "arch/packing/pairs.h"
#include "base/policy.h"

namespace flash {

struct Mfma : Pairs {
  static constexpr int kWaveSize = 64;
  static constexpr int kRounds = 1;
  static constexpr int kMatrixRows = 32;
  static constexpr int kMatrixColumns = 32;
  static constexpr int kLanesPerRow = 2;
  static constexpr int kLanesBetweenRows = 1;

  using Accumulator = f32x16;
  using Operand = Chunk;
  using Fragment = Chunk;

  static FLASH_INLINE int lane() { return thread_index() % kWaveSize; }
  static FLASH_INLINE int first_row() { return lane() % 32; }
  static FLASH_INLINE int chunk_in_strip() { return lane() / 32; }

  // Result e of a lane comes from row 8 * (e / 4) + 4 * (lane / 32) + e % 4 of A. With bits 2 and
  // 3 of A's rows swapped, it is column 16 * (e / 8) + 8 * (lane / 32) + e % 8: whole chunks.
  static constexpr int row_of_a(int column) {
    return (column & ~12) | (column & 4) << 1 | (column & 8) >> 1;
  }

  static FLASH_INLINE Operand operand(const Chunk* rows) { return rows[0]; }

  static FLASH_INLINE Fragment read_fragment(Lds origin, auto row_offset) {
    return lds_load<Chunk>(origin + (row_offset(lane() % 32) + lane() / 32 * kChunkBytes));
  }

  static FLASH_INLINE Operand as_accumulator(Operand x) { return in_accumulation_registers(x); }

  // The backward kernels at head dims 128 and 192 need more than the 256 vector registers. Their
  // inputs are placed in AGPRs explicitly, since the compiler would copy its own choice back on
  // every trip of the loop.
  static constexpr Placement backward_placement(int head_dim) {
    return head_dim == 128 || head_dim == 192 ? Placement::kAccumulators : Placement::kOperands;
  }

  // Above 256 registers, the compiler keeps the result of every MFMA in the 256 AGPRs, the scores'
  // too. So at head dim 512 a team leaves each wave 128 registers of results.
  static constexpr int wide_team(Pass pass) {
    return pass == Pass::kForward || pass == Pass::kDecode ? 2 : 4;
  }

  static FLASH_INLINE Accumulator in_chunks(Accumulator sums) { return sums; }

  using Pairs::add;

  // Adds both elements to `sum`, by a dot product with ones. It flushes subnormals exactly where
  // the matrix instructions do, so this is the sum that a product sees.
  static FLASH_INLINE float add(fp16, u32 pair, float sum) {
    constexpr u32 kOnes = 0x3c003c00;
    return __builtin_amdgcn_fdot2(bit_cast<f16x2>(pair), bit_cast<f16x2>(kOnes), sum, false);
  }

  static constexpr bool adds_by_dot_product(auto type) { return kSame<decltype(type), fp16>; }

  template <class Combine>
  static FLASH_INLINE float across_row(float value, Combine combine) {
    return combine(value, shuffle_xor(value, 32));
  }
};

}  // namespace flash
