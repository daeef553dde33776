// Keeps the logits of a large vocabulary out of memory.
#pragma once

#include <optional>

#include "graph/graph.h"
#include "schedule/plan.h"

namespace warpweld {

// The same graph, in which a huge product with many columns is computed and used up one band of columns after
// the other. None if it has no such product, or needs one whole.
std::optional<Graph> in_bands(const Graph& graph, const Target& target);

}  // namespace warpweld
