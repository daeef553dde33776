// Brings together independent loops that are alike, such as an optimizer's or the projections of attention,
// so that they can share a launch.
#pragma once

#include <vector>

#include "fusion/tasks.h"

namespace warpweld {

// The same tasks, in an order that can run. A batch of several holds only loops.
std::vector<std::vector<Task>> batch(std::vector<Task> tasks, const std::vector<Buffer>& buffers,
                                     const Facts& facts);

// If the loops of a batch have many lengths, replaces these by stand-ins, so that they get the same few
// kernels.
bool hide_lengths(std::vector<Task>& alike, Facts& facts);

// One step that does the work of the steps of a batch. No stand-in is left in it.
FusedStep together(std::vector<FusedStep> steps, const Facts& facts);

// The steps of a batch of GEMMs: one for all, if that is expected to be faster.
std::vector<FusedStep> sharing_launch(std::vector<FusedStep> steps, const std::vector<Task>& gemms,
                                      const Target& target);

}  // namespace warpweld
