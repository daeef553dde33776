// Whether a product can read a matrix where it lies, or wants a copy.
#pragma once

#include "graph/graph.h"
#include "schedule/buffer.h"
#include "schedule/plan.h"

namespace warpweld::matmul {

// A batch of matrices as a factor: its last axis is K.
Placement with_k_last(Placement right_factor);

// A product that cuBLASLt cannot take needs lines that start on 16-byte boundaries, and some need them to run
// one way.
enum class Need : std::uint8_t { Nothing, EitherMajor, KMajor, MnMajor };

// The strides of the copy that a factor needs, if it needs one. `phase` is its buffer's, and `reuse` is how
// many results each of its elements contributes to.
std::optional<std::vector<Expr>> strides_for_copy(const Placement& factor, const Expr& phase, Need need,
                                                  const Expr& reuse, const Target& target);

// For a result that only kernels see.
std::vector<Expr> strides_for_result(const Shape& shape, const Target& target);

// Rows that start on 16-byte boundaries.
std::vector<Expr> aligned_strides(Shape shape, DType dtype = DType::Float16);

}  // namespace warpweld::matmul
