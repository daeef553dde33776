// Threads that talk through shared memory under `if (tx < n)` need a barrier there, which all threads must
// reach. So each statement of such a branch gets the condition for itself, and loops move out of it.
#include <algorithm>
#include <set>

#include "tile/divergence.h"
#include "tile/passes/passes.h"

namespace warpweld::tile {
namespace {

using namespace statement;

bool picks_one_thread(const Draft& draft, const Term& condition) {
  return condition->kind == TermKind::Apply && condition->op == ScalarOp::Equal &&
         condition->operands[0]->kind == TermKind::ThreadIndex && as_expr(condition->operands[1]) &&
         draft.function.threads[condition->operands[0]->id] == draft.threads();
}

bool may_need_barrier(const Draft& draft, Statements statements) {
  const auto is_shared_between_steps = [&](const Access& access) {
    if (draft[access.buffer].scope != Scope::Shared || !access.writes()) return false;
    int users = 0;
    for_each_statement(statements, [&](const Statement& part) {
      if (const auto* loop = as<For>(part)) {  // Its next iteration is another user.
        users += loop->kind != LoopKind::Vectorized && writes(loop->body, access.buffer) ? 1 : 0;
      } else {
        users += std::ranges::count(own_accesses(part), access.buffer, &Access::buffer) != 0 ? 1 : 0;
      }
    });
    return users > 1;
  };
  return contains<Synchronize>(statements) ||
         std::ranges::any_of(accesses(statements), is_shared_between_steps);
}

class Opener {
 public:
  explicit Opener(Draft& draft) : draft_(draft), divergence_(draft.function) {}

  // `guard` is null where all threads run the block.
  Block open(Block block, const Term& guard) {
    Block out;
    for (auto statement = block.begin(); statement != block.end(); ++statement) {
      const Location location = statement->location;
      const auto keep = [&](VariableId variable, const Term& value) {
        const Variable named = draft_.function[variable];
        const BufferId kept = draft_.add_buffer(named.name, Scope::Local, named.dtype, {}, location);
        replace_variable({statement + 1, block.end()}, variable, draft_.load(kept));
        return Statement{Store{kept, {}, value}, location};
      };
      if (can_open(*statement, guard)) {
        open_branch(*as<If>(*statement), guard, location, out);
      } else if (all_can_enter(*statement, guard)) {
        if (const auto* loop = as<For>(*statement)) common_counters_.insert(loop->counter);
        for (Block* inner : blocks_of(*statement)) *inner = open(std::move(*inner), guard);
        out.push_back(*statement);
      } else if (!guard) {
        out.push_back(*statement);
      } else {
        Block guarded = {*statement};
        if (const auto* let = as<Let>(*statement)) guarded = {keep(let->variable, let->value)};
        if (const auto result = variable_bound_by(*statement); result && is<Atomic, Call>(*statement))
          guarded.push_back(keep(*result, draft_.read(*result)));
        out.push_back({If{guard, std::move(guarded), {}}, location});
      }
    }
    return out;
  }

 private:
  bool can_open(const Statement& statement, const Term& guard) const {
    const auto* branch = as<If>(statement);
    if (branch == nullptr || !(guard || divergence_.splits(statement)) || jumps_out(alone(statement)))
      return false;
    if (contains<Arrive, Wait>(alone(statement))) return false;  // Its arms wait for each other.
    return may_need_barrier(draft_, picks_one_thread(draft_, branch->condition)
                                        ? Statements(branch->otherwise)
                                        : alone(statement));
  }

  // Whether the threads that skip a branch can compute it too, and all get the same.
  bool is_common(const Term& term) const {
    if (term->kind == TermKind::Variable)
      return !divergence_.varies(term) || common_counters_.contains(variable_of(term));
    return term->kind != TermKind::Load && term->kind != TermKind::ThreadIndex &&
           term->kind != TermKind::Shuffle &&
           std::ranges::all_of(term->operands, [&](const Term& operand) { return is_common(operand); });
  }

  bool all_can_enter(const Statement& statement, const Term& guard) const {
    if (!guard) return !divergence_.splits(statement);
    const auto* loop = as<For>(statement);
    return is<Synchronize>(statement) || (loop != nullptr && is_common(loop->end) && !jumps_out(loop->body) &&
                                          may_need_barrier(draft_, alone(statement)));
  }

  void open_branch(const If& branch, const Term& guard, const Location& location, Block& out) {
    const auto decide = [&](const Term& condition) {
      const VariableId taken = draft_.add_variable("taken", DType::Bool);
      out.push_back(
          {Let{taken, guard ? tile::apply(ScalarOp::And, {guard, condition}) : condition}, location});
      return draft_.read(taken);
    };
    const Term then = decide(cast(branch.condition, DType::Bool));
    std::ranges::move(open(branch.then, then), std::back_inserter(out));
    if (branch.otherwise.empty()) return;
    const Term otherwise = decide(tile::apply(ScalarOp::Not, {then}));
    std::ranges::move(open(branch.otherwise, otherwise), std::back_inserter(out));
  }

  Draft& draft_;
  Divergence divergence_;
  std::set<VariableId> common_counters_;  // Of the loops that all threads run.
};

}  // namespace

void open_branches(Draft& draft) { draft.function.body = Opener(draft).open(draft.function.body, {}); }

}  // namespace warpweld::tile
