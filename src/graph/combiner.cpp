// The part of GraphBuilder that adds a scan with the user's own way to combine values.
#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "graph/builder.h"
#include "graph/rewrite.h"

namespace warpweld {
namespace {

// Every node has one element, so a view or a store changes nothing. Narrow floats become float32.
op::Combiner as_combiner(const Graph& function, std::vector<DType> dtypes) {
  op::Combiner combiner{std::move(dtypes)};
  const auto add = [&](op::Combiner::Step step) {
    combiner.steps.push_back(std::move(step));
    return static_cast<int>(2 * combiner.dtypes.size() + combiner.steps.size()) - 1;
  };
  const auto value_for = [&](const Node& node, const std::vector<int>& operands) {
    const DType dtype = computed_as(node.dtype);
    if (product(node.shape) != 1) throw UserError("a combiner works on single elements");
    if (const auto* input = node.as<op::Input>()) {
      if (input->position >= 2 * std::ssize(combiner.dtypes) || combiner.dtype_of(input->position) != dtype)
        throw UserError("a combiner takes an element of each scanned tensor, twice");
      return input->position;
    }
    if (const auto* constant = node.as<op::Constant>())
      return add({make_constant(value_of(*constant, node.dtype), dtype), dtype});
    if (const auto* elementwise = node.as<op::Elementwise>()) return add({*elementwise, dtype, operands});
    if (node.is<op::Cast>() && combiner.dtype_of(operands.front()) != dtype)
      return add({op::Cast{}, dtype, operands});
    if (node.is<op::Cast>() || node.is<op::Store>() || is_plain_view(node)) return operands.front();
    throw UserError("its combiner is not elementwise");
  };

  std::vector<int> values;
  const auto values_of = [&](const std::vector<NodeId>& ids) {
    std::vector<int> found;
    for (const NodeId id : ids) found.push_back(values[index_of(id)]);
    return found;
  };
  for (const Node& node : function.nodes) values.push_back(value_for(node, values_of(node.operands)));
  combiner.results = values_of(function.outputs);
  return combiner;
}

}  // namespace

DType op::Combiner::dtype_of(int value) const {
  const auto parameters = 2 * std::ssize(dtypes);
  return value < parameters ? dtypes[value % dtypes.size()] : steps[value - parameters].dtype;
}

std::vector<NodeId> GraphBuilder::scan_with(const std::vector<NodeId>& xs, const Graph& function, int axis) {
  if (xs.empty()) throw UserError("a scan needs a tensor");
  extent(xs.front(), axis);
  std::vector<DType> dtypes;
  for (const NodeId x : xs) dtypes.push_back(graph_[x].dtype);
  const Shape shape = graph_[xs.front()].shape;
  op::Combiner combiner = as_combiner(drop_dead_nodes(merge_duplicates(simplify(function))), dtypes);
  const NodeId scan = add(op::Scan{Reducer::Custom, axis, std::move(combiner)}, dtypes.front(), shape, xs);
  std::vector<NodeId> results;
  for (const DType dtype : dtypes)
    results.push_back(add(op::Result{static_cast<int>(results.size())}, dtype, shape, {scan}));
  return results;
}

}  // namespace warpweld
