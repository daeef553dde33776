// Bounds the size of unrolled code, since NVRTC's time grows faster than that.
#pragma once

#include "kernel/signature.h"

namespace warpweld {

// Leaves a loop rolled if it would grow very large and each iteration has much to compute. The arrays that it
// indexes then move from registers to local memory, which costs little beside that much arithmetic.
KernelSource with_large_loops_rolled(KernelSource launch);

}  // namespace warpweld
