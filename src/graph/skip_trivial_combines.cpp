// Reductions, scans and sorts over one element, and reductions over none, need no reducer.
#include <limits>

#include "graph/rewrite.h"

namespace warpweld {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

double result_of_nothing(Reducer reducer, int position, DType dtype) {
  if (position == 1) return 0;
  switch (reducer) {
    case Reducer::Sum: return 0;
    case Reducer::Product: return 1;
    case Reducer::Moments: return std::numeric_limits<double>::quiet_NaN();
    case Reducer::Min: return infinity;
    default: return dtype == DType::Bool ? 0 : -infinity;
  }
}

}  // namespace

Graph skip_trivial_combines(const Graph& graph) {
  return rewrite(graph, [](Graph& result, Node node, NodeId) {
    const auto* which = node.as<op::Result>();
    const auto combining = which != nullptr ? as_combining(result[node.operands.front()]) : std::nullopt;
    if (!combining) return result.add(std::move(node));
    const Node combined = result[node.operands.front()];
    const Reducer reducer = combining->reducer;
    const Shape& shape = result[combined.operands.front()].shape;

    Expr count = 1;
    std::vector<Expr> index = coordinates(node.shape);
    for (const int axis : combining->axes) {
      count *= shape[axis];
      if (!combining->keeps_axes) index.insert(index.begin() + axis, 0);
    }
    if (count != 0 && count != 1) return result.add(std::move(node));

    const auto add = [&](Op op, std::vector<NodeId> operands) {
      return result.add({std::move(op), node.dtype, node.shape, std::move(operands), node.origin});
    };
    if (count == 0 || (which->position == 1 && traits(reducer).has_position)) {
      return add(make_constant(result_of_nothing(reducer, which->position, node.dtype), node.dtype), {});
    }
    if (reducer == Reducer::Custom) return combined.operands[which->position];
    const NodeId only = add(op::View{index}, combined.operands);
    return which->position == 0 ? only : add(op::Elementwise{ScalarOp::Sub}, {only, only});
  });
}

}  // namespace warpweld
