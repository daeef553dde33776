// Rewrites of a graph that keep its meaning.
#pragma once

#include <optional>
#include <string>

#include "base/dump.h"
#include "graph/graph.h"

namespace warpweld {

// Of one value. A loop has room for 63, and needs some for the axes that it splits.
inline constexpr std::size_t most_axes = 48;

// The first rule of graph.h that the graph breaks, if any.
std::optional<std::string> verify(const Graph& graph);
std::optional<std::string> verify(const Graph& graph, NodeId id);

// Runs all the passes.
Graph optimize(Graph graph, const Dump& dump = {});

}  // namespace warpweld
