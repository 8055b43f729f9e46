// fp32 on AMD chips without MFMA. WMMA has no such inputs.
#pragma once

#include <arch/isa/amdgcn.h>

#include "arch/mma/vector_products.h"
#include "arch/packing/singles.h"

namespace flash {

using Arch = VectorProducts<Singles>;

}  // namespace flash
