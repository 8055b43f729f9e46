// A kernel with the entry point of the attention kernels, whose blocks say where they were.

#include "entry.h"

namespace flash {

struct Argument {
  u64 places;  // An x and a y for each block's index.
  Grid grid;
};

// The simulator ignores a kernel's geometry, so this needs no Config.
struct NoConfig {};

template <class>
void report_place(const Argument& p) {
  if (thread_index() > 0) return;
  global_store(p.places + block_index(p.grid) * sizeof(u32x2), u32x2{block_x(), block_y()});
}

KERNEL(folded, Argument, NoConfig, report_place)

}  // namespace flash
