// Local rewrites. Each is exact for every value, NaN and signed zeros included.
#include <optional>

#include "base/expr_complexity.h"
#include "graph/rewrite.h"

namespace warpweld {
namespace {

NodeId add_simplified(Graph& graph, Node node);

bool holds_every_value_of(DType wide, DType narrow) {
  if (wide == narrow) return true;
  if (narrow == DType::Bool) return wide != DType::Float8E8M0;
  if (is_unsigned(wide) && !is_unsigned(narrow)) return false;
  if (wide == DType::Float16 && narrow == DType::Float8E8M0) return false;
  return is_float(wide) == is_float(narrow) && size_of(wide) > size_of(narrow);
}

std::optional<NodeId> simplify_view(Graph& graph, const Node& node, const op::View& view) {
  if (!view.extents.empty()) return {};  // A gather checks its indices, whatever it reads.
  const Node source = graph[node.operands.front()];
  if (node.shape == source.shape && view.index == coordinates(node.shape)) return node.operands.front();

  Node folded{source.op, node.dtype, node.shape, source.operands, node.origin};
  if (auto* iota = std::get_if<op::Iota>(&folded.op)) {
    const auto composed = compose({&iota->value, 1}, view.index);
    if (!composed) return {};
    iota->value = composed->front();
  } else if (auto* inner = std::get_if<op::View>(&folded.op); inner != nullptr && inner->extents.empty()) {
    auto composed = compose(inner->index, view.index);
    if (!composed) return {};
    inner->index = *std::move(composed);
  } else if (!source.is<op::Constant>() && !source.is<op::HostScalar>()) {
    return {};
  }
  return add_simplified(graph, std::move(folded));
}

std::optional<NodeId> simplify_cast(Graph& graph, const Node& node) {
  const Node source = graph[node.operands.front()];
  if (source.dtype == node.dtype) return node.operands.front();
  if (const auto* constant = source.as<op::Constant>(); constant &&
                                                        holds_every_value_of(DType::Float64, source.dtype) &&
                                                        (is_float(node.dtype) || node.dtype == DType::Bool)) {
    return graph.add({make_constant(value_of(*constant, source.dtype), node.dtype),
                      node.dtype,
                      node.shape,
                      {},
                      node.origin});
  }
  if (source.is<op::Cast>() && holds_every_value_of(source.dtype, graph[source.operands.front()].dtype) &&
      is_float(source.dtype) == is_float(node.dtype)) {
    return add_simplified(graph, {op::Cast{}, node.dtype, node.shape, source.operands, node.origin});
  }
  return {};
}

std::optional<NodeId> simplify_elementwise(const Graph& graph, const Node& node, ScalarOp op) {
  const auto is = [&](std::size_t operand, double value) {
    return is_constant(graph[node.operands[operand]], value);
  };
  const double neutral_zero = is_float(node.dtype) ? -0.0 : 0.0;  // -0.0 + 0.0 is 0.0.
  switch (op) {
    case ScalarOp::Add:
    case ScalarOp::Mul: {
      const double neutral = op == ScalarOp::Mul ? 1 : neutral_zero;
      if (is(0, neutral)) return node.operands[1];
      if (is(1, neutral)) return node.operands[0];
      return {};
    }
    case ScalarOp::Sub: return is(1, 0) ? std::optional(node.operands[0]) : std::nullopt;
    case ScalarOp::Div: return is(1, 1) ? std::optional(node.operands[0]) : std::nullopt;
    case ScalarOp::Where:
      if (is(0, 1) || node.operands[1] == node.operands[2]) return node.operands[1];
      return is(0, 0) ? std::optional(node.operands[2]) : std::nullopt;
    default: return {};
  }
}

std::optional<NodeId> simplify_choose(const Node& node, const op::Choose& choose) {
  std::size_t first = 0;
  while (first < choose.conditions.size() && choose.conditions[first] == 0) ++first;
  if (first == choose.conditions.size() || choose.conditions[first] == 1) return node.operands[first];
  return {};
}

std::optional<NodeId> simpler(Graph& graph, const Node& node) {
  if (const auto* view = node.as<op::View>()) return simplify_view(graph, node, *view);
  if (const auto* elementwise = node.as<op::Elementwise>())
    return simplify_elementwise(graph, node, elementwise->op);
  if (const auto* choose = node.as<op::Choose>()) return simplify_choose(node, *choose);
  if (node.is<op::Cast>()) return simplify_cast(graph, node);
  return {};
}

NodeId add_simplified(Graph& graph, Node node) {
  const std::optional<NodeId> replacement = simpler(graph, node);
  return replacement ? *replacement : graph.add(std::move(node));
}

}  // namespace

Graph simplify(const Graph& graph) {
  return rewrite(graph,
                 [](Graph& result, Node node, NodeId) { return add_simplified(result, std::move(node)); });
}

}  // namespace warpweld
