// The choices that each family makes for each kernel.
#pragma once

namespace flash {

enum class Pass { kForward, kQuery, kKeyValue, kBias, kDecode };

// Where a wave keeps an owned input through the main loop, from the fastest to the smallest.
enum class Home {
  kOperands,      // In registers, as the matrix instruction takes it.
  kAccumulators,  // The same, in CDNA's accumulation registers (AGPRs).
  kPacked,        // In registers, and turned into operands at each use.
  kLds,
};

// A wave owns some rows (queries, or keys in the dK/dV phase) and keeps their results in
// registers, while the block streams the other side's rows through LDS.
//
// A step is whole matrices, and a tile is whole steps. A tile that loads straight into LDS needs
// two buffers. The dK/dV phase needs two waves or more, and no more tile rows than a wave has
// lanes. The bias's gradient needs a step that divides 32. Decoding needs one slice, and tiles of
// whole sheets.
struct Policy {
  int waves;
  // Matrices of owned rows that a wave stacks. They share each fragment that it reads from LDS.
  int stacked = 1;
  // Streamed rows in LDS at a time, and how many of them have their scores in registers at once.
  int tile_rows;
  int step_rows = tile_rows;
  // With two, the next tile is written while this one is read, which saves a barrier.
  int buffers;
  // Whether the next tile loads during the products. A StagedTile then holds registers meanwhile.
  bool fetches_early = true;
  // Blocks that compute the same scores, each for its slice of the results' columns.
  int slices = 1;
  // Of Q or K, which gives the scores; and of dO or V, which gives dP.
  Home first_input = Home::kOperands;
  Home second_input = Home::kOperands;
  // Fragments that are read from LDS ahead of the one being multiplied.
  int read_ahead = 2;
  // Whether one wait covers two of them, where products are so short that it counts.
  bool waits_in_pairs = false;
  // Loads in flight while an fp32 LongSum carries. Each takes four registers.
  int carry_loads = 4;
  // Without scalar registers, finding the block's work again beats holding it through the loop.
  bool forgets_work = false;
  // The occupancy that the register allocator must leave room for.
  int waves_per_simd;
};

}  // namespace flash
