#include "fusion/inliner.h"

#include "base/error.h"
#include "base/overloaded.h"

namespace warpweld {
namespace {

// Whether the result is always an operand, but for its sign, and so needs no rounding.
bool is_exact(ScalarOp op) {
  return op == ScalarOp::Where || op == ScalarOp::Neg || op == ScalarOp::Abs || op == ScalarOp::Maximum ||
         op == ScalarOp::Minimum;
}

// The negation of a comparison is a comparison, which keeps conjunctions single products.
Expr negation(const Expr& condition) {
  const Atom* atom = condition.as_atom();
  if (atom != nullptr && atom->kind == AtomKind::NonNegative) return less(atom->left, 0);
  return at_most(condition, 0);
}

}  // namespace

Expr Memory::offset_at(const Placement& placement, const std::vector<Expr>& point) const {
  const Expr in_buffer = offset_of(coordinates(placement.shape), placement.strides) + placement.offset;
  return substitute(in_buffer, Role::Axis, point) + buffers[index_of(placement.buffer)].phase;
}

TermId Inliner::value(NodeId id, const std::vector<Expr>& point, const Expr& condition) {
  if (condition == 0) return builder_.add(make_constant(0.0, graph_[id].dtype), graph_[id].dtype);
  if (const auto& placement = memory_.placements[index_of(id)]) {
    // Attention leaves one of its gradients in float32, for its readers to round.
    const TermId loaded = load(*placement, point, condition);
    return placement->dtype == graph_[id].dtype ? loaded
                                                : builder_.add(term::Cast{}, graph_[id].dtype, {loaded});
  }
  const std::tuple key(id, point, condition);
  if (const auto known = known_.find(key); known != known_.end()) return known->second;
  const TermId term = compute(graph_[id], point, condition);
  // Unrelated operators share their constants.
  if (!std::holds_alternative<term::Constant>(builder_.segment()[term].op))
    origins_.insert(graph_[id].origin);
  return known_.emplace(key, term).first->second;
}

TermId Inliner::load(const Placement& placement, const std::vector<Expr>& point, const Expr& condition) {
  const Buffer& buffer = memory_.buffers[index_of(placement.buffer)];
  const Expr offset = memory_.offset_at(placement, point);
  // A broadcast value stays one that can be loaded early and shared. But an index that is read from a tensor
  // is checked, and so within its bounds, only where it is used.
  const bool is_harmless = !depends_on_data(offset) && !axes_in(offset).meets(axes_in(condition)) &&
                           within(offset - buffer.phase, 0, buffer.span) == 1;
  return builder_.add(term::Load{placement.buffer, offset, is_harmless ? 1 : condition}, placement.dtype);
}

TermId Inliner::compute(const Node& node, const std::vector<Expr>& point, const Expr& condition) {
  const auto operands = [&] {
    std::vector<TermId> terms;
    for (const NodeId operand : node.operands) terms.push_back(value(operand, point, condition));
    return terms;
  };
  const auto rounded = [&](TermId wide) {
    return is_narrow_float(node.dtype) ? builder_.add(term::Cast{}, node.dtype, {wide}) : wide;
  };
  return std::visit(
      Overloaded{
          [&](const op::Constant& op) { return builder_.add(op, node.dtype); },
          [&](const op::HostScalar& op) { return rounded(builder_.add(op, computed_as(node.dtype))); },
          [&](const op::Iota& op) {
            return builder_.add(term::Index{substitute(op.value, Role::Axis, point)}, node.dtype);
          },
          [&](const op::Elementwise& op) {
            const TermId result = builder_.add(op, computed_as(node.dtype), operands());
            return is_exact(op.op) ? result : rounded(result);
          },
          [&](const op::Cast& op) {
            const bool is_held_so = computed_as(graph_[node.operands.front()].dtype) == node.dtype;
            return is_held_so ? operands().front() : builder_.add(op, node.dtype, operands());
          },
          [&](const op::View& op) { return view(node, op, point, condition); },
          [&](const op::Choose& op) { return choose(node, op, point, condition); },
          [](const auto&) -> TermId {
            throw InternalError("a node that must be in memory has no placement");
          },
      },
      node.op);
}

Inliner::Indexing Inliner::follow(const Node& node, const op::View& view, const std::vector<Expr>& point,
                                  const Expr& condition) {
  std::vector<TermId> checks;
  for (std::size_t k = 0; k < view.extents.size(); ++k) {
    const TermId index = value(node.operands[k + 1], point, condition);
    checks.push_back(
        builder_.add(term::Checked{view.extents[k], view.wraps_negative, condition}, DType::Int64, {index}));
  }
  std::vector<Expr> source_point;
  for (const Expr& coordinate : view.index) {
    source_point.push_back(substitute(coordinate, [&](const Variable& v) -> std::optional<Expr> {
      if (v.role == Role::Datum) return datum(static_cast<int>(checks[v.id]), view.extents[v.id]);
      return v.role == Role::Axis ? std::optional(point[v.id]) : std::nullopt;
    }));
  }
  return {source_point, checks};
}

TermId Inliner::after_checks(TermId value, DType dtype, std::vector<TermId> checks) {
  if (checks.empty()) return value;
  checks.insert(checks.begin(), value);
  return builder_.add(term::AfterChecks{}, dtype, checks);
}

TermId Inliner::view(const Node& node, const op::View& view, const std::vector<Expr>& point,
                     const Expr& condition) {
  const Indexing source = follow(node, view, point, condition);
  return after_checks(value(node.operands.front(), source.point, condition), node.dtype, source.checks);
}

Store Inliner::scatter(const Node& node, const op::View& view, std::optional<Reducer> reducer,
                       const Placement& target, const std::vector<Expr>& point) {
  const Indexing place = follow(node, view, point, 1);
  const TermId scattered = after_checks(value(node.operands.front(), point), node.dtype, place.checks);
  Store store{target.buffer, node.dtype, memory_.offset_at(target, place.point), scattered,
              builder_.segment().all()};
  if (reducer) {
    store.scatters = reducer == Reducer::Sum   ? Scattering::Sum
                     : reducer == Reducer::Max ? Scattering::Max
                                               : Scattering::Product;
  } else if (!place.checks.empty()) {
    store.scatters = Scattering::Assignment;
  }
  return store;
}

TermId Inliner::choose(const Node& node, const op::Choose& choose, const std::vector<Expr>& point,
                       const Expr& condition) {
  std::vector<std::pair<Expr, TermId>> choices;
  Expr undecided = 1;
  for (std::size_t k = 0; k < node.operands.size() && undecided != 0; ++k) {
    const Expr holds = k < choose.conditions.size() ? substitute(choose.conditions[k], Role::Axis, point) : 1;
    if (holds == 0) continue;
    choices.emplace_back(holds, value(node.operands[k], point, condition * undecided * holds));
    undecided *= negation(holds);
  }
  TermId chosen = choices.back().second;
  for (auto choice = choices.rbegin() + 1; choice != choices.rend(); ++choice) {
    const TermId holds = builder_.add(term::Index{choice->first}, DType::Bool);
    chosen = builder_.add(term::Elementwise{ScalarOp::Where}, computed_as(node.dtype),
                          {holds, choice->second, chosen});
  }
  return chosen;
}

}  // namespace warpweld
