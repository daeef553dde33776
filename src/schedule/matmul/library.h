// The plan that leaves a segment's products to cuBLASLt, and the rest to a kernel that follows.
#pragma once

#include <optional>

#include "schedule/schedulers.h"

namespace warpweld::matmul {

// None if cuBLASLt has no strides for a factor, or no scheduler takes the rest.
std::optional<Plan> library_plan(const SharedSegment& segment, const Target& target);

}  // namespace warpweld::matmul
