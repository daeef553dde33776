#include "schedule/emit/arithmetic.h"

#include "base/error.h"
#include "base/overloaded.h"
#include "kernel/device_names.h"

namespace warpweld {
namespace {

// ptxas would fuse such a result with its user, wrongly: see `opaque` in device/types.cuh.
bool selects_integer(ScalarOp op, DType dtype) {
  const bool selects =
      op == ScalarOp::Where || op == ScalarOp::Maximum || op == ScalarOp::Minimum || op == ScalarOp::Abs;
  return selects && !is_float(dtype) && dtype != DType::Bool && dtype != DType::Int64;
}

}  // namespace

Value emit_arithmetic(KernelBuilder& b, const Segment& segment, const Term& term,
                      std::vector<Value> operands) {
  return std::visit(
      Overloaded{
          [&](const term::Constant& op) { return literal(value_of(op, term.dtype), term.dtype); },
          [&](const term::HostScalar& op) { return b.host_scalar(op.position, term.dtype); },
          [&](const term::AfterChecks&) { return operands.front(); },
          [&](const term::Elementwise& op) {
            const Value result = b.apply(op.op, computed_as(segment[term.operands.back()].dtype), operands);
            return selects_integer(op.op, term.dtype) ? b.function(cuh::opaque)({result}) : result;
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
