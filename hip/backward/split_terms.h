// The columns that a split of the dQ kernel adds to its row terms under a softcap.
#pragma once

#include "base/params.h"

namespace flash {

// There the rounding of a row of dS is spread over its keys in proportion to P * J. A split with
// only light keys would charge each of them with far more than its share. So it leaves both sums to
// utility/sum_splits.hip, which divides those of the whole row.
enum CappedSplitTerm {
  kCappedRounding = kRowTerms,  // What rounding added to the row of dS.
  kCappedMass,                  // The sum of P * J, and the sink's weight.
};

}  // namespace flash
