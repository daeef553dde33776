// Brings loops and index arithmetic into the few forms that the other passes know.
#include <algorithm>
#include <utility>

#include "tile/divergence.h"
#include "tile/passes.h"
#include "tile/regions.h"
#include "tile/terms.h"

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
  std::vector<bool> is_shared(draft.function.buffers.size());
  const Divergence divergence(draft.function);
  for_each_statement(draft.function.body, [&](const Statement& statement) {
    if (!is<Parallel, Copy, Reduce, CumulativeSum, Gemm>(statement) || divergence.varies(statement)) return;
    for (const Access& access : accesses(alone(statement))) is_shared[index_of(access.buffer)] = true;
  });
  for (std::size_t id = 0; id < is_shared.size(); ++id) {
    Buffer& buffer = draft.function.buffers[id];
    if (buffer.scope == Scope::Fragment && !is_shared[id]) buffer.scope = Scope::Local;
  }
}

// A loop's bounds are read once.
void read_before(Draft& draft, Term& bound, const Location& location, Block& out) {
  if (!has_part(bound, TermKind::Load) && !has_part(bound, TermKind::Shuffle)) return;
  const VariableId variable = draft.add_variable("bound", bound->dtype);
  out.push_back({Let{variable, bound}, location});
  bound = draft.read(variable);
}

void count_from_zero(Draft& draft, For& loop) {
  using enum ScalarOp;
  if (fixed_value(loop.begin) == 0 && fixed_value(loop.step) == 1) return;
  const Term counter = draft.read(loop.counter), one = size(1);
  replace_variable(
      loop.body, loop.counter,
      cast(tile::apply(Add, {loop.begin, tile::apply(Mul, {counter, loop.step})}), counter->dtype));
  if (const auto step = fixed_value(loop.step)) {
    const Term distance =
        *step > 0 ? tile::apply(Sub, {loop.end, loop.begin}) : tile::apply(Sub, {loop.begin, loop.end});
    loop.end = tile::apply(FloorDiv,
                           {tile::apply(Add, {distance, size(std::abs(*step) - 1)}), size(std::abs(*step))});
  } else {
    loop.end =
        tile::apply(Neg, {tile::apply(FloorDiv, {tile::apply(Sub, {loop.begin, loop.end}), loop.step})});
  }
  loop.begin = size(0);
  loop.step = one;
}

void normalise_loop(Draft& draft, Statement statement, Block& out) {
  if (is<For, Parallel>(statement)) {
    for (Term* bound : terms_of(statement)) read_before(draft, *bound, statement.location, out);
  }
  if (auto* loop = as<For>(statement)) count_from_zero(draft, *loop);
  if (auto* loop = as<While>(statement)) {
    const Term condition = std::exchange(loop->condition, constant(std::int64_t{1}, DType::Bool));
    const Term ends = tile::apply(ScalarOp::Not, {cast(condition, DType::Bool)});
    loop->body.insert(loop->body.begin(), {If{ends, {{Break{}, statement.location}}}, statement.location});
  }
  out.push_back(std::move(statement));
}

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
    const bool gains = is<Parallel>(block[i]) || (loop != nullptr && loop->kind >= LoopKind::Vectorized);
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
  if (auto* loop = as<Parallel>(statement)) {
    Block body = std::move(loop->body);
    for (std::size_t i = loop->counters.size(); i-- > 0;) {
      Statement serial{
          For{loop->counters[i], size(0), loop->extents[i], size(1), LoopKind::Serial, 0, std::move(body)},
          statement.location};
      body = {std::move(serial)};
    }
    std::ranges::move(body, std::back_inserter(out));
  } else {
    out.push_back(std::move(statement));
  }
}

}  // namespace

void normalise(Draft& draft) {
  Block& body = draft.function.body;
  find_private_fragments(draft);
  rewrite(body, [&](Statement statement, Block& out) { normalise_loop(draft, std::move(statement), out); });
  inline_indices(draft, body, false);
  rewrite(body, [&](Statement statement, Block& out) {
    if (auto* loop = as<Parallel>(statement)) {
      absorb_inner_loop(draft, *loop);
      rewrite(loop->body, make_serial);
    }
    out.push_back(std::move(statement));
  });
}

}  // namespace warpweld::tile
