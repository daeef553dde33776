// A loss picks each row's target from its log-probabilities, and may sum them too. If the logits come from a
// matrix product, both become reductions of the logits themselves. One epilogue then does all, and nothing is
// stored.
#include <algorithm>
#include <limits>
#include <map>

#include "graph/builder.h"
#include "graph/rewrite.h"

namespace warpweld {
namespace {

constexpr std::int64_t fewest_classes = 512, most_classes = std::numeric_limits<std::int32_t>::max();

class LogitReducer {
 public:
  explicit LogitReducer(const Graph& graph) : graph_(graph), b_(graph.symbol_count) {
    std::vector<bool> follows_product;
    for (const Node& node : graph.nodes) {
      const bool inherits =
          std::ranges::any_of(node.operands, [&](NodeId id) { return follows_product[index_of(id)]; });
      follows_product.push_back(node.is<op::Matmul>() ||
                                (inherits && (is_arithmetic(node) || is_plain_view(node))));
      if (const auto* reduce = node.as<op::Reduce>(); reduce != nullptr && inherits)
        note_logits(*reduce, node.operands.front());
    }
    for (const Node& node : graph.nodes) {
      const bool inherits =
          (is_arithmetic(node) || is_plain_view(node)) &&
          std::ranges::any_of(node.operands, [&](NodeId id) { return follows_logits_[index_of(id)]; });
      follows_logits_.push_back(inherits ||
                                class_axes_.contains(static_cast<NodeId>(follows_logits_.size())));
    }
  }

  Graph run() && {
    if (class_axes_.empty()) return graph_;
    for (const Node& node : graph_.nodes) {
      b_.set_origin(node.origin);
      const std::optional<NodeId> replacement =
          node.is<op::Result>() ? sum(graph_[node.operands.front()]) : gather(node);
      moved_.push_back(replacement ? *replacement : b_.add(with_operands(node, moved_)));
    }
    return std::move(b_).finish(renamed(graph_.outputs, moved_));
  }

 private:
  void note_logits(const op::Reduce& reduce, NodeId logits) {
    if (reduce.reducer != Reducer::MaxAndSumExp || reduce.axes.size() != 1) return;
    const std::int64_t classes = graph_[logits].shape[reduce.axes.front()].as_constant().value_or(0);
    if (classes < fewest_classes || classes > most_classes) return;
    class_axes_.emplace(logits, reduce.axes.front());
    const Node& node = graph_[logits];
    if (node.is<op::Cast>() && is_narrow_float(graph_[node.operands.front()].dtype))
      class_axes_.emplace(node.operands.front(), reduce.axes.front());
  }

  NodeId moved(NodeId id) const { return moved_[index_of(id)]; }

  std::optional<NodeId> gather(const Node& node) {
    const auto* view = node.as<op::View>();
    if (view == nullptr || view->extents.size() != 1 || !follows_logits_[index_of(node.operands.front())])
      return {};
    gathered_.clear();
    return gathered(node, node.operands.front(), view->index);
  }

  // Gathering commutes with elementwise arithmetic, so it can move up to the logits.
  NodeId gathered(const Node& gather, NodeId source, const std::vector<Expr>& index) {
    const auto key = std::pair(source, index);
    if (const auto known = gathered_.find(key); known != gathered_.end()) return known->second;
    return gathered_[key] = [&] {
      const Node& node = graph_[source];
      if (const std::optional<NodeId> picked = pick(gather, source, index)) return *picked;
      if (class_axes_.contains(source) || !follows_logits_[index_of(source)])
        return read(gather, moved(source), index);
      if (const auto* view = node.as<op::View>()) {
        std::vector<Expr> inner;
        for (const Expr& coordinate : view->index) inner.push_back(substitute(coordinate, Role::Axis, index));
        return gathered(gather, node.operands.front(), inner);
      }
      std::vector<NodeId> operands;
      for (const NodeId operand : node.operands) operands.push_back(gathered(gather, operand, index));
      return b_.add({node.op, node.dtype, gather.shape, std::move(operands), node.origin});
    }();
  }

  NodeId read(const Node& gather, NodeId source, std::vector<Expr> index) {
    Node copy = with_operands(gather, moved_);
    copy.operands.front() = source;
    copy.dtype = b_[source].dtype;
    std::get<op::View>(copy.op).index = std::move(index);
    return b_.add(std::move(copy));
  }

  // One class of each row, as the largest of a row in which all others are hidden.
  std::optional<NodeId> pick(const Node& gather, NodeId logits, std::vector<Expr> index) {
    const auto along = class_axes_.find(logits);
    if (along == class_axes_.end()) return {};
    const Node& node = graph_[logits];
    const Expr classes = node.shape[along->second], chosen = index[along->second];
    const int last = static_cast<int>(gather.shape.size());
    index[along->second] = axis(last, classes);
    const auto is_gathered = [](const Expr& coordinate) { return mentions(coordinate, Role::Datum, 0); };
    if (chosen != datum(0, classes) || std::ranges::any_of(index, is_gathered) ||
        product(gather.shape) * classes != product(node.shape))
      return {};

    Shape rows = gather.shape;
    rows.push_back(classes);
    const std::vector<Expr> row = coordinates(gather.shape);
    const NodeId is_target = b_.apply(
        ScalarOp::Equal,
        {b_.cast(b_.iota(axis(last, classes), rows), DType::Int32), b_.view(target_of(gather), rows, row)});
    const DType dtype = computed_as(node.dtype);
    const NodeId shown =
        b_.apply(ScalarOp::Where, {is_target, b_.cast(b_.view(moved(logits), rows, index), dtype),
                                   b_.constant(-std::numeric_limits<double>::infinity(), dtype)});
    // This gather only checks the target, where that costs the GEMM nothing.
    return read(gather, b_.cast(b_.reduce(shown, Reducer::Max, {last}).front(), node.dtype), row);
  }

  NodeId target_of(const Node& gather) {
    const op::View& view = *gather.as<op::View>();
    const NodeId target = b_.cast(moved(gather.operands.back()), DType::Int32);
    if (!view.wraps_negative) return target;
    const NodeId wrapped =
        b_.apply(ScalarOp::Add, {target, b_.constant(view.extents.front().constant_part(), DType::Int32)});
    const NodeId is_negative = b_.apply(ScalarOp::Less, {target, b_.constant(std::int64_t{0}, DType::Int32)});
    return b_.apply(ScalarOp::Where, {is_negative, wrapped, target});
  }

  std::optional<NodeId> sum(const Node& node) {
    const auto* reduce = node.as<op::Reduce>();
    if (reduce == nullptr || reduce->reducer != Reducer::Sum || reduce->axes.size() != 1) return {};
    return class_axes_.contains(node.operands.front()) ? std::nullopt
                                                       : sum_of(node.operands.front(), reduce->axes.front());
  }

  // Of logits less some numbers that are the same along each row.
  std::optional<NodeId> sum_of(NodeId id, int along) {
    if (const auto logits = class_axes_.find(id); logits != class_axes_.end())
      return logits->second == along ? std::optional(b_.reduce(moved(id), Reducer::Sum, {along}).front())
                                     : std::nullopt;
    const Node& node = graph_[id];
    if (!is_op(node, ScalarOp::Sub) || !is_plain_view(graph_[node.operands[1]])) return {};
    const auto varies = [&](const Expr& coordinate) { return mentions(coordinate, Role::Axis, along); };
    if (std::ranges::any_of(graph_[node.operands[1]].as<op::View>()->index, varies)) return {};
    const std::optional<NodeId> rest = sum_of(node.operands[0], along);
    if (!rest) return {};
    const NodeId classes = b_.constant(node.shape[along].constant_part(), node.dtype);
    return b_.apply(
        ScalarOp::Sub,
        {*rest, b_.apply(ScalarOp::Mul, {b_.select(moved(node.operands[1]), along, 0), classes})});
  }

  const Graph& graph_;
  GraphBuilder b_;
  std::vector<NodeId> moved_;
  std::map<NodeId, int> class_axes_;  // Of the logits: what a softmax reduces, also before it is widened.
  std::vector<bool> follows_logits_;
  std::map<std::pair<NodeId, std::vector<Expr>>, NodeId> gathered_;
};

}  // namespace

Graph reduce_logits_once(const Graph& graph) { return LogitReducer(graph).run(); }

}  // namespace warpweld
