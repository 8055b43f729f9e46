// Vega: elements are widened for the fp32 multiply-add.
#pragma once

#include <arch/isa/amdgcn.h>

#include "arch/mma/vector_products.h"
#include "arch/packing/pairs.h"

namespace flash {

using Arch = VectorProducts<Pairs>;

}  // namespace flash
