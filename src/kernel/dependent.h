#pragma once

#include <string_view>

#include "kernel/signature.h"

namespace warpweld {

// The same kernel as a dependent launch: it may start before its predecessor ends, and waits for it itself.
KernelSource as_dependent(KernelSource launch);

// The wait comes first, unless the kernel calls this function of device/dependent_launch.cuh to say where.
inline constexpr std::string_view end_of_early_loads = "end_of_early_loads";

// ptxas may move a non-coherent load before the wait, so a kernel that has one must be launched as usual.
bool can_start_early(std::string_view ptx);

}  // namespace warpweld
