// Tasks and partitions as text, for people to read.
#pragma once

#include <string>

#include "fusion/tasks.h"

namespace warpweld {

std::string to_string(const std::vector<Buffer>& buffers, const std::vector<Task>& tasks);

// Each step with its plans, best first, and with the refusals of the schedulers that were tried before.
std::string to_string(const Partition& partition);

}  // namespace warpweld
