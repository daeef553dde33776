#pragma once

#include <cstdint>
#include <vector>

#include "base/dtype.h"
#include "base/expr.h"
#include "kernel/signature.h"

namespace warpweld {

// A range of global memory that kernels address by element.
struct Buffer {
  enum class Kind : std::uint8_t {
    Input,      // The tensor argument at `position`.
    Returned,   // A result of an external call.
    Allocated,  // Lives from its first use to its last, or on if it is an output.
    Zeroed,     // Allocated, and cleared before its first use.
  };

  Kind kind = Kind::Allocated;
  DType dtype = DType::UInt8;
  Expr span;       // Elements from the first to the last.
  Expr phase = 0;  // Elements from the 16-byte boundary at or before the first. Only an input can have any.
  int position = -1;
  bool is_donated = false;   // An input that may be stored over.
  bool is_constant = false;  // An input that no kernel writes.
};

// A tensor inside a buffer. `offset` counts elements from the buffer's first.
struct Placement {
  BufferId buffer{};
  DType dtype = DType::Bool;
  std::vector<Expr> shape;
  std::vector<Expr> strides;
  Expr offset;
};

}  // namespace warpweld
