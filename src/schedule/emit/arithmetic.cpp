#include "schedule/emit/arithmetic.h"

#include "base/error.h"
#include "base/overloaded.h"

namespace warpweld {

Value emit_arithmetic(KernelBuilder& b, const Segment& segment, const Term& term,
                      std::vector<Value> operands) {
  return std::visit(
      Overloaded{
          [&](const term::Constant& op) { return literal(value_of(op, term.dtype), term.dtype); },
          [&](const term::HostScalar& op) { return b.host_scalar(op.position, term.dtype); },
          [&](const term::AfterChecks&) { return operands.front(); },
          [&](const term::Elementwise& op) {
            return b.apply(op.op, computed_as(segment[term.operands.back()].dtype), operands);
          },
          [&](const term::Cast&) { return b.cast(operands.front(), term.dtype); },
          [&](const term::Result& op) {
            return operands.front().member(concat("result<", op.position, ">"))({});
          },
          [](const auto&) -> Value { throw InternalError("a term is used before its skeleton has made it"); },
      },
      term.op);
}

}  // namespace warpweld
