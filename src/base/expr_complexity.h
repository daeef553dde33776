// Limits on the size of indices. Each reshape in a chain may double that of the composed index.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/expr.h"

namespace warpweld {

// `index` with `point` for its coordinates. None if that would be too large to work with.
std::optional<std::vector<Expr>> compose(std::span<const Expr> index, std::span<const Expr> point);

}  // namespace warpweld
