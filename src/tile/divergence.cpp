#include "tile/divergence.h"

#include <algorithm>
#include <map>

namespace warpweld::tile {

using namespace statement;

Divergence::Divergence(const Function& function) : function_(function) {
  if (function.is_specialised) find_partly_written_locals();
  const auto count_varying = [&] { return variables_.size() + locals_.size(); };
  std::size_t before = 0;
  do {
    before = count_varying();
    spread(function.body, false);
  } while (count_varying() != before);
}

// What one crew has written, threads outside it lack.
void Divergence::find_partly_written_locals() {
  std::map<BufferId, std::set<Crew>> writers, users;
  for_each_statement(function_.body, function_.whole_block(), [&](const Statement& statement, Crew crew) {
    for (const Access& access : own_accesses(statement)) {
      if (function_[access.buffer].scope == Scope::Local)
        (access.writes() ? writers : users)[access.buffer].insert(crew);
    }
  });
  for (const auto& [local, crews] : writers) {
    for (const Crew& writer : crews) {
      const auto straddles = [&](const Crew& user) { return writer.meets(user) && !writer.covers(user); };
      if (std::ranges::any_of(users[local], straddles)) locals_.insert(local);
    }
  }
}

void Divergence::spread(const Block& block, bool is_split) {
  for (const Statement& statement : block) {
    if (is_split || varies(statement)) {
      if (const auto variable = variable_bound_by(statement)) variables_.insert(*variable);
      for (const Access& access : own_accesses(statement)) {
        if (access.writes() && function_[access.buffer].scope == Scope::Local) locals_.insert(access.buffer);
      }
    }
    for (const Block* inner : blocks_of(statement)) spread(*inner, is_split || splits(statement));
  }
}

bool Divergence::varies(const Term& term) const {
  return any_part(term, [&](const Term& part) {
    return part->kind == TermKind::ThreadIndex || part->kind == TermKind::Shuffle ||
           (part->kind == TermKind::Variable && variables_.contains(variable_of(part))) ||
           (part->kind == TermKind::Load && locals_.contains(buffer_of(part)));
  });
}

bool Divergence::varies(const Statement& statement) const {
  if (is<Atomic>(statement) && function_.rules.repeats_atomics) return true;
  if (const auto* call = as<Call>(statement)) {
    const auto is_own = [&](const Pointer& pointer) { return locals_.contains(pointer.buffer); };
    if (call->kind != Callee::Pure || std::ranges::any_of(pointers_of(statement), is_own)) return true;
  }
  return std::ranges::any_of(terms_of(statement), [&](const Term& term) { return varies(term); });
}

bool Divergence::jumps_apart(const Block& block) const {
  return std::ranges::any_of(block, [&](const Statement& statement) {
    const auto* branch = as<If>(statement);
    if (branch == nullptr) return false;
    return varies(statement) ? jumps_out(alone(statement))
                             : jumps_apart(branch->then) || jumps_apart(branch->otherwise);
  });
}

bool Divergence::splits(const Statement& statement) const {
  if (is<For, While>(statement)) return varies(statement) || jumps_apart(*blocks_of(statement).front());
  return is<If>(statement) ? varies(statement) : is<Parallel, Once>(statement);
}

void Divergence::rewrite(Block& block, const std::function<void(Statement, bool, Block&)>& replace,
                         bool is_split) const {
  Block rebuilt;
  for (Statement& statement : block) {
    const bool is_own = is_split || varies(statement), is_split_inside = is_split || splits(statement);
    for (Block* inner : blocks_of(statement)) rewrite(*inner, replace, is_split_inside);
    replace(std::move(statement), is_own, rebuilt);
  }
  block = std::move(rebuilt);
}

}  // namespace warpweld::tile
