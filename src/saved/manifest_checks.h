#pragma once

#include "graph/graph.h"
#include "saved/archive.h"
#include "saved/manifest.h"

namespace warpweld::saved {

// Throws a FormatError unless the manifest, the graph and the weights are those of one model.
void check_manifest(const Manifest& manifest, const Graph& graph, const Archive& archive);

// The graph's inputs, by position.
std::vector<const Node*> inputs_of(const Graph& graph);

}  // namespace warpweld::saved
