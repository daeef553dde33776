// Brings loops and index arithmetic into the few forms that the other passes know.
#include <algorithm>
#include <set>
#include <utility>

#include "tile/divergence.h"
#include "tile/element_loops.h"
#include "tile/passes/passes.h"

namespace warpweld::tile {
namespace {

using namespace statement;

constexpr int most_inlined_parts = 64;  // A chain of definitions that each use the last twice would explode.

int count_parts(const Term& term) {
  int count = 1;
  for (const Term& operand : term->operands) count += count_parts(operand);
  return count;
}

// A fragment that the block never works on as a whole is each thread's own array.
void find_private_fragments(Draft& draft) {
  std::vector<bool> is_common(draft.function.buffers.size());
  const Divergence divergence(draft.function);
  for_each_statement(draft.function.body, [&](const Statement& statement) {
    if (!is<Parallel, Copy, Reduce, CumulativeSum, Gemm>(statement) || divergence.varies(statement)) return;
    for (const Access& access : accesses(alone(statement))) is_common[index_of(access.buffer)] = true;
  });
  for (std::size_t id = 0; id < is_common.size(); ++id) {
    Buffer& buffer = draft.function.buffers[id];
    if (buffer.scope == Scope::Fragment && !is_common[id]) buffer.scope = Scope::Local;
  }
}

Term named(Draft& draft, const std::string& name, const Term& value, const Location& location, Block& out) {
  const VariableId variable = draft.add_variable(name, value->dtype);
  out.push_back({Let{variable, value}, location});
  return draft.read(variable);
}

// In `fill(x, x[0] + 1)` and `copy(a[x[0], :], x)`, x[0] is read before the first element is written.
void read_own_target_first(Draft& draft, Statement statement, Block& out) {
  if (!is<Copy, StartCopy, Fill, Reduce, CumulativeSum, Gemm>(statement))
    return out.push_back(std::move(statement));
  const auto is_overwritten = [&](const Term& part) {
    return part->kind == TermKind::Load && draft.may_change(buffer_of(part), alone(statement));
  };
  std::vector<std::pair<Term, Term>> names;  // Both ends of a slice must get the same, to keep its extent.
  const TermChange steadied = [&](const Term& term) -> Term {
    if (!any_part(term, is_overwritten)) return term;
    if (term->kind != TermKind::Load && !is_lazy(term)) {
      std::vector<Term> operands;
      std::ranges::transform(term->operands, std::back_inserter(operands), steadied);
      return with_operands(term, std::move(operands));
    }
    for (const auto& [value, name] : names) {
      if (same(value, term)) return name;
    }
    return names.emplace_back(term, named(draft, "before", term, statement.location, out)).second;
  };
  for (Term* term : terms_of(statement)) *term = steadied(*term);
  out.push_back(std::move(statement));
}

// Loops read their bounds once and count from 0 in steps of 1. A While tests its condition in its body.
class Loops {
 public:
  explicit Loops(Draft& draft) : draft_(draft) {
    for_each_statement(draft.function.body, [&](const Statement& statement) {
      const std::optional<VariableId> variable = variable_bound_by(statement);
      if (variable &&
          (is<Atomic, Call>(statement) || (is<Let>(statement) && is_data(as<Let>(statement)->value))))
        data_.insert(*variable);
    });
  }

  void normalise(Statement statement, Block& out) {
    const Location location = statement.location;
    for (Term* bound : is<For, Parallel>(statement) ? terms_of(statement) : std::vector<Term*>{}) {
      if (!has_part(*bound, TermKind::Load) && !has_part(*bound, TermKind::Shuffle)) continue;
      *bound = named(draft_, "bound", *bound, location, out);
      data_.insert(variable_of(*bound));
    }
    if (auto* loop = as<For>(statement)) count_from_zero(*loop);
    if (auto* loop = as<While>(statement)) {
      const Term holds = cast(std::exchange(loop->condition, boolean(true)), DType::Bool);
      const If leave{tile::apply(ScalarOp::Not, {holds}), {{Break{}, location}}};
      loop->body.insert(loop->body.begin(), {leave, location});
    }
    out.push_back(std::move(statement));
  }

 private:
  // Whether nothing is known of its value.
  bool is_data(const Term& term) const {
    return any_part(term, [&](const Term& part) {
      return part->kind == TermKind::Load || part->kind == TermKind::Shuffle ||
             (part->kind == TermKind::Variable && data_.contains(variable_of(part)));
    });
  }

  // Whether the host knows it to lie so far out that its distance from the other bound may not fit 32 bits.
  bool is_far(const Term& bound) const {
    const std::optional<Expr> known = as_expr(bound);
    return known && !draft_.facts.holds(within(*known, narrow_limit - (std::int64_t{1} << 31), narrow_limit));
  }

  // It is at most 0 if the loop does not run.
  Term count_steps(const For& loop) const {
    using enum ScalarOp;
    const Term begin = is_far(loop.begin) || is_far(loop.end) ? cast(loop.begin, DType::Int64) : loop.begin;
    const bool may_be_far_behind = is_data(begin) || is_data(loop.end);
    const auto end_ahead = [&](ScalarOp further) {
      return may_be_far_behind ? tile::apply(further, {loop.end, begin}) : loop.end;
    };
    const std::optional<std::int64_t> step = fixed_value(loop.step);
    if (!step) {
      const Term rises = tile::apply(Greater, {loop.step, integer(0)});
      const Term end =
          may_be_far_behind ? tile::apply(Where, {rises, end_ahead(Maximum), end_ahead(Minimum)}) : loop.end;
      return tile::apply(Neg, {tile::apply(FloorDiv, {tile::apply(Sub, {begin, end}), loop.step})});
    }
    Term distance = *step > 0 ? tile::apply(Sub, {end_ahead(Maximum), begin})
                              : tile::apply(Sub, {begin, end_ahead(Minimum)});
    if (std::abs(*step) == 1) return distance;
    const Term last =
        tile::apply(FloorDiv, {tile::apply(Sub, {distance, integer(1)}), integer(std::abs(*step))});
    return tile::apply(Add, {last, integer(1)});
  }

  void count_from_zero(For& loop) const {
    if (fixed_value(loop.begin) == 0 && fixed_value(loop.step) == 1) return;
    const Term counter = draft_.read(loop.counter);
    const Term value =
        tile::apply(ScalarOp::Add, {loop.begin, tile::apply(ScalarOp::Mul, {counter, loop.step})});
    replace_variable(loop.body, loop.counter, cast(value, counter->dtype));
    loop.end = count_steps(loop);
    loop.begin = integer(0);
    loop.step = integer(1);
  }

  Draft& draft_;
  std::set<VariableId> data_;
};

bool is_steady(const Draft& draft, const Term& term, Statements during) {
  return !any_part(term, [&](const Term& part) {
    return part->kind == TermKind::Shuffle ||
           (part->kind == TermKind::Load && draft.may_change(buffer_of(part), during));
  });
}

// An index that is loaded is inlined only where that lets an access be widened or started early.
void inline_indices(const Draft& draft, Block& block, bool inlines_loads) {
  for (std::size_t i = 0; i < block.size();) {
    if (const auto* let = as<Let>(block[i])) {
      const Term value = cast(let->value, draft.function[let->variable].dtype);
      const std::span<Statement> rest = std::span(block).subspan(i + 1);
      if (!is_float(value->dtype) && count_parts(value) <= most_inlined_parts &&
          is_steady(draft, value, rest) && (inlines_loads || !has_part(value, TermKind::Load))) {
        replace_variable(rest, let->variable, value);
        block.erase(block.begin() + static_cast<std::ptrdiff_t>(i));
        continue;
      }
    }
    const auto* loop = as<For>(block[i]);
    const bool gains =
        is<Parallel>(block[i]) ||
        (loop != nullptr && (loop->kind == LoopKind::Vectorized || loop->kind == LoopKind::Pipelined));
    for (Block* inner : blocks_of(block[i]))
      inline_indices(draft, *inner, gains || (inlines_loads && is<If>(block[i])));
    ++i;
  }
}

// Joins a loop with one that, but for definitions, is its whole body.
void absorb_inner_loop(const Draft& draft, Parallel& loop) {
  if (loop.body.empty() || !is<Parallel>(loop.body.back())) return;
  Parallel inner = *as<Parallel>(loop.body.back());
  const Statements before = Statements(loop.body).first(loop.body.size() - 1);
  const auto can_sink = [&](const Statement& statement) {
    return is<Let>(statement) && is_steady(draft, as<Let>(statement)->value, inner.body);
  };
  const auto is_known_outside = [](const Term& extent) { return !has_part(extent, TermKind::Variable); };
  if (!std::ranges::all_of(before, can_sink) || !std::ranges::all_of(inner.extents, is_known_outside)) return;
  loop.counters.insert(loop.counters.end(), inner.counters.begin(), inner.counters.end());
  loop.extents.insert(loop.extents.end(), inner.extents.begin(), inner.extents.end());
  loop.body.pop_back();
  std::ranges::move(inner.body, std::back_inserter(loop.body));
}

void make_serial(Statement statement, Block& out) {
  auto* loop = as<Parallel>(statement);
  if (loop == nullptr) return out.push_back(std::move(statement));
  std::ranges::move(in_order(std::move(*loop), LoopKind::Serial, statement.location),
                    std::back_inserter(out));
}

}  // namespace

void normalise(Draft& draft) {
  Block& body = draft.function.body;
  find_private_fragments(draft);
  rewrite(body,
          [&](Statement statement, Block& out) { read_own_target_first(draft, std::move(statement), out); });
  Loops loops(draft);
  rewrite(body, [&](Statement statement, Block& out) { loops.normalise(std::move(statement), out); });
  inline_indices(draft, body, false);
  rewrite(body, [&](Statement statement, Block& out) {
    if (auto* loop = as<Parallel>(statement)) {
      if (loop->body.empty()) return;
      absorb_inner_loop(draft, *loop);
      rewrite(loop->body, make_serial);
    }
    out.push_back(std::move(statement));
  });
}

}  // namespace warpweld::tile
