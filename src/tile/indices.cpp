#include "tile/indices.h"

#include <algorithm>
#include <limits>

#include "tile/terms.h"

namespace warpweld::tile {
namespace {

// Larger factors are those of hash functions, whose products wrap.
constexpr std::int64_t greatest_plain_factor = 1 << 24;

bool may_wrap(const Expr& e, DType index_dtype) {
  const auto most = fixed_highest(e), negated = fixed_highest(-e);
  const bool is_bounded = most && negated;
  if (is_bounded && std::max(*most, *negated - 1) <= std::numeric_limits<std::int32_t>::max()) return false;
  return (is_bounded && index_dtype == DType::Int32) ||
         std::ranges::any_of(e.monomials(), [](const Monomial& m) {
           return std::abs(m.coefficient) > greatest_plain_factor;
         });
}

}  // namespace

Indices::Indices(const Draft& draft) : draft_(draft) {
  const Function& function = draft.function;
  for (int axis = 0; axis < 3; ++axis) {
    add_axis(block_axis(axis), axis < std::ssize(function.grid) ? function.grid[axis] : size(1));
    add_axis(thread_axis(axis), size(function.threads[axis]));
  }
  for_each_statement(function.body, [&](const Statement& statement) {
    if (const auto* loop = as<statement::For>(statement)) add_axis(counter_axis(loop->counter), loop->end);
    if (const auto* loop = as<statement::Parallel>(statement)) {
      for (std::size_t i = 0; i < loop->counters.size(); ++i)
        add_axis(counter_axis(loop->counters[i]), loop->extents[i]);
    }
  });
}

void Indices::add_axis(int id, const Term& extent) {
  std::optional<Expr> last = highest(of(extent) - 1);
  if (last && last->as_constant()) last = max(*last, 0);  // A loop that never runs still has a body.
  axes_[id] = variable({Role::Axis, id, 0, last});
}

std::optional<Expr> Indices::exactly(const Term& term) const {
  const OtherTerms axis = [&](const Term& part) -> std::optional<Expr> {
    const auto known = axes_.find(part->kind == TermKind::BlockIndex    ? block_axis(part->id)
                                  : part->kind == TermKind::ThreadIndex ? thread_axis(part->id)
                                  : part->kind == TermKind::Variable    ? counter_axis(variable_of(part))
                                                                        : -1);
    return known == axes_.end() ? std::nullopt : std::optional(known->second);
  };
  const auto exceeds_indices = [&](const Term& part) {
    if (part->dtype == DType::Int64)
      return draft_.index_dtype == DType::Int32 && term->kind != TermKind::Constant;
    const bool grows =
        part->kind == TermKind::Apply && (part->op == ScalarOp::Mul || part->op == ScalarOp::ShiftLeft);
    return grows && may_wrap(as_expr(part, axis).value_or(0), draft_.index_dtype);
  };
  const std::optional<Expr> value = as_expr(term, axis);
  return !value || any_part(term, exceeds_indices) ? std::nullopt : value;
}

Expr Indices::of(const Term& term) {
  if (auto value = exactly(term)) return *std::move(value);
  if (term->kind == TermKind::Apply && (term->dtype == DType::Int32 || term->dtype == DType::Int64)) {
    if (term->op == ScalarOp::Add) return of(term->operands[0]) + of(term->operands[1]);
    if (term->op == ScalarOp::Sub) return of(term->operands[0]) - of(term->operands[1]);
    if (term->op == ScalarOp::Mul) return of(term->operands[0]) * of(term->operands[1]);
  }
  if (term->kind == TermKind::Cast && term->dtype == DType::Int64 && term->operands[0]->dtype == DType::Int32)
    return of(term->operands[0]);
  const auto id =
      std::ranges::find_if(data_, [&](const Term& seen) { return same(seen, term); }) - data_.begin();
  if (id == std::ssize(data_)) data_.push_back(term);
  return variable({Role::Datum, static_cast<int>(id)});
}

std::vector<Expr> Indices::of(std::span<const Term> terms) {
  std::vector<Expr> values;
  for (const Term& term : terms) values.push_back(of(term));
  return values;
}

Expr with_counter(const Expr& e, VariableId counter, const Expr& value) {
  return substitute(e, [&](const warpweld::Variable& v) {
    return v.role == Role::Axis && v.id == counter_axis(counter) ? std::optional(value) : std::nullopt;
  });
}

std::optional<std::int64_t> fixed_highest(const Expr& e) {
  if (const Atom* atom = e.as_atom(); atom != nullptr && atom->kind == AtomKind::Min) {
    const auto left = fixed_highest(atom->left), right = fixed_highest(atom->right);
    return left && right ? std::min(left, right) : std::max(left, right);
  }
  const std::optional<Expr> bound = highest(e);
  return bound ? bound->as_constant() : std::nullopt;
}

}  // namespace warpweld::tile
