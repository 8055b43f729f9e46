// The tile sizes and the schedule that each family chooses for each kernel.
#pragma once

#include "base/basics.h"

namespace flash {

enum class Pass {
  kForward,
  kDq,
  kDkv,
  kDbias,
  kDecode,
  kOneWaveDecode,
  kLatent,
  // The kernels of the five-product backward pass, and the forward pass that saves what they need.
  kForwardWithResidual,
  kPrepare,
  kBandDkv,
  kBandDq,
  // The plain kernels for calls with block lists.
  kSparseForward,
  kSparseDq,
  kSparseDkv,
};

constexpr bool is_sparse(Pass pass) { return pass >= Pass::kSparseForward; }

// The pass that has the same main loop, and so takes the same policy.
constexpr Pass loop_of(Pass pass) {
  if (pass == Pass::kForwardWithResidual || pass == Pass::kSparseForward) return Pass::kForward;
  if (pass == Pass::kLatent) return Pass::kDecode;
  if (pass == Pass::kSparseDq) return Pass::kDq;
  return pass == Pass::kBandDkv || pass == Pass::kSparseDkv ? Pass::kDkv : pass;
}

// Where a wave keeps an owned input, such as Q, during the main loop. The order is from the fastest
// to the one that takes the fewest registers.
enum class Placement {
  kOperands,      // In registers, laid out as the matrix instruction's operand.
  kAccumulators,  // The same, in CDNA's accumulation registers (AGPRs).
  kPacked,        // In registers, and turned into operands at each use.
  kLds,
};

// A wave owns some rows and keeps their results in registers: queries, or keys in the dK/dV kernel.
// The block streams the other side's rows through LDS, a tile at a time. In the forward pass,
// FlashAttention's block M is `waves / team * stacked * Arch::kMatrixRows`, and its block N is
// `tile_rows`.
//
// `step_rows` must be a multiple of Arch::kMatrixColumns, and `tile_rows` of `step_rows`. A tile
// that loads straight into LDS needs two buffers. The dK/dV kernel needs two threads for each of a
// tile's rows, in whole waves. The dbias kernel needs a `tile_rows` that divides 32.
// Decoding needs one slice, and tiles of whole granules. With one wave, a tile must be one step.
struct Policy {
  int waves;
  // So many waves share the same rows, each with a part of the head dims. It is a power of two, and
  // the same in all backward kernels. See block/team.h.
  int team = 1;
  // Whether each partial score is added up by one member of the team, and not by all. That takes
  // one more barrier, but far fewer reads of LDS and registers to hold them.
  bool shares_additions = false;
  // A wave owns this many times Arch::kMatrixRows rows. Each fragment that it reads from LDS is
  // used that many times.
  int stacked = 1;
  // The streamed rows in one tile in LDS, and those in one step, whose scores are in registers at
  // once.
  int tile_rows;
  int step_rows = tile_rows;
  // Buffers for tiles in LDS. With two, the next tile is written while this one is read, which
  // saves a barrier.
  int buffers;
  // Whether the streamed tensors take turns in one buffer. See block/turns.h.
  bool takes_turns = false;
  // Whether the next tile is prefetched during this one's products. For a StagedTile that costs the
  // registers that hold it meanwhile.
  bool fetches_early = true;
  // Splits the head dim of the results over this many blocks, to save registers. Each of them
  // computes all the scores.
  int slices = 1;
  // The placement of the owned factor of the scores (Q or K), and of dP (dO or V).
  Placement score_input = Placement::kOperands;
  Placement dp_input = Placement::kOperands;
  // How many fragments are read from LDS ahead of the one being multiplied.
  int read_ahead = 2;
  // Whether one s_waitcnt covers two fragments. It matters where a matrix instruction is very
  // short.
  bool waits_in_pairs = false;
  // Whether tiles that the mask leaves whole have a loop of their own, without branches for it.
  // That doubles the code, and can take more registers. A general kernel has two such loops, for
  // calls with only a bias or only a mask, in which it prefetches those.
  bool has_whole_tile_loop = false;
  // Whether vector work is placed between the matrix instructions of an independent product. That
  // pays on CDNA, where both units run at once but a wave issues in order. In the forward pass the
  // independent products are those of the neighbouring tiles, and a tile must be one step.
  bool interleaves = false;
  // Where it interleaves, so many quarters of the next tile's loads still go before the first
  // product. That pays if the loads take as long as the products.
  int early_quarters = 0;
  // How many loads a LongSum has in flight while it carries. Each takes four registers.
  int carry_loads = 4;
  // Whether the block's Work is computed again after the main loop. NVIDIA has no scalar registers,
  // so holding it would take vector registers.
  bool recomputes_work = false;
  // Whether the offsets of a full tile's loads stay in registers, on Hopper.
  bool holds_load_offsets = false;
  // The five-product pass's dQ kernel takes one step in so many into its reference key, for one
  // more product. Where the matrix unit drifts, delta is less exact, and it must take more.
  int steps_per_sample = 4;
  // The occupancy that the register allocator must leave room for.
  int waves_per_simd;
};

// Head dims above this need teams, turns, or both.
constexpr int kWidestOrdinaryHead = 256;

// What most kernels for wider heads have in common.
constexpr Policy in_turns(int waves, int team, int tile_rows, int waves_per_simd) {
  return {.waves = waves,
          .team = team,
          .tile_rows = tile_rows,
          .buffers = 1,
          .takes_turns = true,
          .fetches_early = false,
          .read_ahead = 1,
          .carry_loads = 1,
          .waves_per_simd = waves_per_simd};
}

// Kernels with the same main loop have the same policy in every dtype, unless the family adjusts it
// for one that would spill.
template <class Family>
constexpr Policy policy_of(Pass pass, int head_dim, bool general, bool is_fp16) {
  Policy policy = Family::policy(loop_of(pass), head_dim, general);
  // A block streams all that any of its rows see, so it should not own more than a listed block.
  if (is_sparse(pass))
    policy.waves = min(policy.waves, 128 / (policy.stacked * Family::kMatrixRows));
  if constexpr (requires { &Family::adjust; }) Family::adjust(policy, pass, head_dim, is_fp16);
  return policy;
}

// Two kernels of the five-product pass wait for memory and not for the matrix unit, so one policy
// suits every family. backward/memory_bound.h has it.
template <class Family>
constexpr Policy memory_bound_policy(Pass pass, int head_dim, bool is_fp16);

}  // namespace flash
