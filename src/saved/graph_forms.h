// A graph as JSON.
#pragma once

#include <string>

#include "graph/graph.h"
#include "saved/json.h"

namespace warpweld::saved {

std::string encode_graph(const Graph& graph);
Graph decode_graph(const Json& json);  // The result is well formed.

}  // namespace warpweld::saved
