// The part of the cost model that is for few rows, in the units of schedule/matmul/cost.h.
#pragma once

#include "schedule/matmul/skinny/tiling.h"

namespace warpweld::matmul::skinny {

double microseconds(std::span<const Work> works, const Tiling& tiling, const Target& target);

}  // namespace warpweld::matmul::skinny
