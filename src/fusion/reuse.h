#pragma once

#include <vector>

#include "fusion/tasks.h"

namespace warpweld {

// Lets an elementwise loop store its result over a large operand that nothing reads later. That lowers the
// peak of memory, which an activation function between two matrix products would otherwise set.
void reuse_buffers(std::vector<Task>& tasks, const std::vector<Buffer>& buffers,
                   std::vector<Placement>& outputs, const Target& target);

}  // namespace warpweld
