// The forward pass on fp8 inputs. They have no backward pass.

#include "entry.h"
#include "forward.h"

namespace flash {

ATTENTION_KERNEL(fwd, , Params, Forward, false, forward)

}  // namespace flash
