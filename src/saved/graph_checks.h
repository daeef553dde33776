#pragma once

#include <optional>
#include <string>

#include "graph/graph.h"

namespace warpweld::saved {

// Like `verify`, for a graph that no GraphBuilder has made.
std::optional<std::string> find_flaw(const Graph& graph);

// Whether it has no variables but symbols, of which there are so many.
bool is_of_symbols(const Expr& e, int symbol_count);

}  // namespace warpweld::saved
