// A graph's matrix product as a term, with its factors where a kernel can load them.
#pragma once

#include <functional>

#include "fusion/inliner.h"
#include "schedule/plan.h"

namespace warpweld {

// Gives a copy of a tensor that has these strides.
using Copier = std::function<Placement(const Placement&, const std::vector<Expr>& strides)>;

// At `coordinates(node.shape)`.
term::Matmul product_term(const Node& node, const Memory& memory, const Target& target, const Copier& copy);

}  // namespace warpweld
