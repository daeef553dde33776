// The plans of a forward pass that has Work::caches, and their kernels.
#pragma once

#include "schedule/attention/work.h"

namespace warpweld::attention {

std::vector<Plan> plan_decoding(const std::shared_ptr<const Work>& work, const Target& target);

}  // namespace warpweld::attention
