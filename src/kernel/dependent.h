#pragma once

#include <string_view>

#include "kernel/signature.h"

namespace warpweld {

// The same kernel as a dependent launch: it may start before its predecessor ends, and waits for it itself.
KernelSource as_dependent(KernelSource launch);

// ptxas may move a non-coherent load before the wait, so a kernel that has one must be launched as usual.
bool can_start_early(std::string_view ptx);

}  // namespace warpweld
