// What every Arch::StreamedTile<C, kReading> provides:
//
//   kBytes                         Its size in LDS.
//   A constructor                  From the row stride, the head dim and the slice's first column.
//   fetch(rows, tile, is_due)      Starts loading a tile from a Buffer: those of a thread's n loads
//                                  for which is_due(i, n) holds.
//   commit(tile)                   Finishes that. The block sees the tile after the next barrier.
//   kShare, place(i), write(...)   The same for a caller that loads its share of the chunks itself.
//   by_rows, by_columns            One Fragment, for each way of Reading. In a team, both count
//                                  columns from the wave's slice.
#pragma once

namespace flash {

// The ways in which a streamed tile is multiplied.
enum Reading {
  kByRows = 1,     // Summing over the head dim, as K for the scores.
  kByColumns = 2,  // Summing over the tile's rows, as V for the output.
  kBothWays = kByRows | kByColumns,
};

// Where a chunk lies in a streamed tile.
struct Place {
  int row, column;
};

// An offset that lies outside every Buffer.
constexpr unsigned kOutside = 1u << 31;

}  // namespace flash
