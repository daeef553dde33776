// What a graph takes for granted of its symbols, and its caller does not see to.
#pragma once

#include <string>
#include <vector>

#include "base/error.h"
#include "base/expr.h"

namespace warpweld {

struct Assumptions {
  struct Condition {
    Expr holds;
    std::string complaint = "a size or an integer is outside the range that its kernels were built for";
  };
  std::vector<Condition> conditions;
  std::vector<Expr> integers;  // Each fits 64 bits.
};

// A call breaks one of them, or has an integer argument that does not fit 64 bits. Nothing has run.
class AssumptionError : public UserError {
 public:
  using UserError::UserError;
};

}  // namespace warpweld
