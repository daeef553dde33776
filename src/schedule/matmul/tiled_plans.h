// The plans of one tiled GEMM.
#pragma once

#include <vector>

#include "schedule/matmul/work.h"

namespace warpweld::matmul {

// The best few, best first. The last needs the least of the device.
std::vector<Plan> tiled_plans(Work own, const Target& target);

}  // namespace warpweld::matmul
