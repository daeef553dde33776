// A loop that stores a GEMM's factor, seen from the GEMM.
#pragma once

#include <optional>
#include <vector>

#include "base/facts.h"
#include "schedule/segment.h"

namespace warpweld::matmul::skinny {

// The point at which a loop stores the element at `offset`. None unless its one store fills a dense tensor.
std::optional<std::vector<Expr>> point_that_stores(const Segment& producer, const Expr& offset,
                                                   const Facts& facts);

}  // namespace warpweld::matmul::skinny
