// Many launches of one kernel as a single launch.
#pragma once

#include <vector>

#include "kernel/signature.h"

namespace warpweld {

// `launches` are independent of each other. Those with the same source are joined: their grids lie
// end to end, and each block first picks its own set of arguments.
std::vector<KernelSource> side_by_side(std::vector<KernelSource> launches);

}  // namespace warpweld
