// The unit of a main loop's work.
#pragma once

#include "tile/config.h"

namespace flash {

// What a wave sees of a tile, by its route: none, perhaps some, or all that the lists could show.
enum Sight : u32 { kHidden, kPart, kWhole };

// A step is the part of a tile whose scores are in registers at once.
struct Step {
  Lds stage;        // The buffer in LDS that holds its tile.
  int row_in_tile;  // Its first row in the tile.
  int first;        // Its first row in the sequence.
  u32 head;         // The query head.
  // Whether it is known at compile time that the wave sees all of its tile.
  bool is_whole = false;
  int loop = 0;  // Of a general kernel's loops for whole tiles, the one that it is in.
  Sight sight = kWhole;
  // Counts the wave's streamed rows, for what must be done once in so many. Only a route makes it
  // differ from `first`.
  u32 rows_before = first;
  // In a pipelined loop on a route: whether the weights of the tile before wait for their values.
  bool follows_weights = false;

  // The same step, for a second product with one tile. Without this the compiler would keep all
  // the fragments of the first in registers.
  FLASH_INLINE Step for_reading_again() const {
    Step again = *this;
    again.stage += opaque(0);
    return again;
  }
};

}  // namespace flash
