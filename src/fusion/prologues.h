// Lets GEMMs with few rows compute their own left factor, as Q, K and V do the norm before them.
#pragma once

#include <optional>
#include <vector>

#include "fusion/tasks.h"

namespace warpweld {

// For each batch of GEMMs, the batch whose one loop could be its prologue: that stores their left factor for
// no one else, and would read the same if it ran with them.
std::vector<std::optional<std::size_t>> find_prologues(const std::vector<std::vector<Task>>& batches,
                                                       const Partition& partition);

// One step for the loop and the GEMMs, whose own steps are `apart`, if that is expected to be faster.
std::optional<FusedStep> with_prologue(const Task& producer, const std::vector<Task>& gemms,
                                       const std::vector<FusedStep>& apart,
                                       const std::vector<Buffer>& buffers, const Target& target);

}  // namespace warpweld
