// Lets GEMMs compute their own left factor, as Q, K and V do the norm before them if they have few rows.
#pragma once

#include <optional>
#include <vector>

#include "fusion/tasks.h"

namespace warpweld {

// A batch whose one loop stores a factor of some GEMMs, which use it first, and would read the same if it ran
// with them.
struct Prologue {
  std::size_t batch;
  bool is_shared;  // Others use its buffer too.
};

// For each batch of GEMMs, those to try.
std::vector<std::vector<Prologue>> find_prologues(const std::vector<std::vector<Task>>& batches,
                                                  const Partition& partition);

// One step for the loop and the GEMMs, whose own steps are `apart`, if that is expected to be faster.
std::optional<FusedStep> with_prologue(const Task& producer, bool is_shared, const std::vector<Task>& gemms,
                                       const std::vector<FusedStep>& apart,
                                       const std::vector<Buffer>& buffers, const Target& target);

}  // namespace warpweld
