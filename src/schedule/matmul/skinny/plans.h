// GEMMs with at most 128 rows, as in decoding, which are bound by reading their weights.
#pragma once

#include <span>
#include <vector>

#include "schedule/matmul/gemm.h"

namespace warpweld::matmul::skinny {

// Plans that run all these GEMMs in one launch, best first, with their decoders inside. `producer`, if any,
// is the loop that stores their left factor, and is inside too.
std::vector<Plan> list_plans(std::span<const Gemm> gemms, const Segment* producer, const Target& target);

}  // namespace warpweld::matmul::skinny
