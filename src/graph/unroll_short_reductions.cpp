// A reduction over a few values that are all made of broadcast ones, as a distance between each of two sets
// of points is, becomes elementwise. Its results are most of its traffic, and are then stored as vectors or
// not at all.
#include <algorithm>
#include <map>
#include <optional>

#include "graph/rewrite.h"

namespace warpweld {
namespace {

constexpr std::int64_t most_unrolled = 8;
constexpr int too_many_steps = 24;

std::optional<ScalarOp> operator_of(Reducer reducer) {
  switch (reducer) {
    case Reducer::Sum: return ScalarOp::Add;
    case Reducer::Product: return ScalarOp::Mul;
    case Reducer::Max: return ScalarOp::Maximum;
    case Reducer::Min: return ScalarOp::Minimum;
    default: return {};
  }
}

bool repeats_its_operand(const Node& node) {
  const auto* view = node.as<op::View>();
  if (view == nullptr || !view->extents.empty()) return false;
  for (int i = 0; i < std::ssize(node.shape); ++i) {
    const auto follows = [&](const Expr& e) { return mentions(e, Role::Axis, i); };
    if (node.shape[i] != 1 && std::ranges::none_of(view->index, follows)) return true;
  }
  return false;
}

// For each node, the steps of arithmetic that make it of broadcast values alone. Anything else has too many.
std::vector<int> count_steps(const Graph& graph) {
  std::vector<int> counts;
  for (const Node& node : graph.nodes) {
    int steps = node.is<op::Constant>() || node.is<op::HostScalar>() || repeats_its_operand(node)
                    ? 0
                    : too_many_steps;
    if (is_arithmetic(node)) {
      steps = 1;
      for (const NodeId operand : node.operands) steps += counts[index_of(operand)];
    }
    counts.push_back(std::min(steps, too_many_steps));
  }
  return counts;
}

// One position along an axis. The arithmetic is done again on slices, so that the whole is not shared and
// stored.
class Slicer {
 public:
  Slicer(Graph& graph, const Shape& shape, int axis, int position)
      : graph_(graph), shape_(shape), index_(coordinates(shape)) {
    index_.insert(index_.begin() + axis, position);
  }

  NodeId slice(NodeId id) {
    if (const auto known = slices_.find(id); known != slices_.end()) return known->second;
    Node node = graph_[id];
    node.shape = shape_;
    if (is_arithmetic(node)) {
      for (NodeId& operand : node.operands) operand = slice(operand);
    } else {
      node.op = op::View{index_};
      node.operands = {id};
    }
    return slices_[id] = graph_.add(std::move(node));
  }

 private:
  Graph& graph_;
  Shape shape_;
  std::vector<Expr> index_;
  std::map<NodeId, NodeId> slices_;
};

}  // namespace

Graph unroll_short_reductions(const Graph& graph) {
  const std::vector<int> steps = count_steps(graph);
  return rewrite(graph, [&](Graph& result, Node node, NodeId old) {
    const Node* reduction = node.is<op::Result>() ? &graph[graph[old].operands.front()] : nullptr;
    const auto* reduce = reduction != nullptr ? reduction->as<op::Reduce>() : nullptr;
    if (reduce == nullptr || reduce->axes.size() != 1 ||
        steps[index_of(reduction->operands.front())] == too_many_steps)
      return result.add(std::move(node));
    const NodeId data = result[node.operands.front()].operands.front();
    const int axis = reduce->axes.front();
    const std::int64_t count = result[data].shape[axis].as_constant().value_or(0);
    const std::optional<ScalarOp> merge = operator_of(reduce->reducer);
    if (!merge || count == 0 || count > most_unrolled) return result.add(std::move(node));

    const auto add = [&](Op op, std::vector<NodeId> operands) {
      return result.add({std::move(op), node.dtype, node.shape, std::move(operands), node.origin});
    };
    NodeId total = Slicer(result, node.shape, axis, 0).slice(data);
    // A sum starts from +0.0, which shows if all its values are -0.0.
    if (*merge == ScalarOp::Add)
      total = add(op::Elementwise{*merge}, {add(make_constant(0.0, node.dtype), {}), total});
    for (int position = 1; position < count; ++position)
      total = add(op::Elementwise{*merge}, {total, Slicer(result, node.shape, axis, position).slice(data)});
    return total;
  });
}

}  // namespace warpweld
