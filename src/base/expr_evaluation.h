// The value of an Expr, for those who cannot accept one that has wrapped.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "base/expr.h"

namespace warpweld {

// None if the value does not fit 64 bits, or a step on the way to it does not fit 128.
std::optional<std::int64_t> exact_value(const Expr& e, std::span<const std::int64_t> symbols);

}  // namespace warpweld
