// Walks over statements, and finds what they access.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "tile/terms.h"

namespace warpweld::tile {

template <class Action>
const Action* as(const Statement& statement) {
  return std::get_if<Action>(&statement.action);
}
template <class Action>
Action* as(Statement& statement) {
  return std::get_if<Action>(&statement.action);
}
template <class... Actions>
bool is(const Statement& statement) {
  return (std::holds_alternative<Actions>(statement.action) || ...);
}

// What a statement holds directly. No term is null.
std::vector<Block*> blocks_of(Statement& statement);
std::vector<const Block*> blocks_of(const Statement& statement);
std::vector<Term*> terms_of(Statement& statement);
std::vector<Term> terms_of(const Statement& statement);
bool has_part(const Statement& statement, TermKind kind);
std::optional<VariableId> variable_bound_by(const Statement& statement);  // A Parallel's counters aside.

// These go through nested blocks too, in the order of the source.
using Statements = std::span<const Statement>;
inline Statements alone(const Statement& statement) { return {&statement, 1}; }
void for_each_statement(Statements statements, const std::function<void(const Statement&)>& visit);
bool any_statement(Statements statements, const std::function<bool(const Statement&)>& holds);
void edit_statements(std::span<Statement> statements, const std::function<void(Statement&)>& edit);
void replace_variable(std::span<Statement> statements, VariableId variable, const Term& value);

bool binds(Statements statements, VariableId variable);

template <class... Actions>
bool contains(Statements statements) {
  return any_statement(statements, is<Actions...>);
}

// Whether a Break or Continue among them belongs to a loop around them.
bool jumps_out(Statements statements);

// Replaces each statement, inner blocks first, by what `replace` appends to the block that is being rebuilt.
void rewrite(Block& block, const std::function<void(Statement, Block&)>& replace);

// The same walks, which also tell whose each statement is. `crew` is that of the outermost ones.
void for_each_statement(Statements statements, Crew crew,
                        const std::function<void(const Statement&, Crew)>& visit);
void edit_statements(std::span<Statement> statements, Crew crew,
                     const std::function<void(Statement&, Crew)>& edit);
void rewrite(Block& block, Crew crew, const std::function<void(Statement, Crew, Block&)>& replace);
Crew crew_inside(const Statement& statement, Crew outside);

std::vector<Pointer> pointers_of(const Statement& statement);
bool is_addressed(const Function& function, BufferId buffer);  // By some Call.

struct Access {
  enum class Kind : std::uint8_t { Read, Write, Atomic };
  BufferId buffer;
  Kind kind;
  const std::vector<Term>* indices = nullptr;  // Null for a region, or through a Pointer.

  bool writes() const { return kind != Kind::Read; }
};

std::vector<Access> own_accesses(const Statement& statement);  // Reads come first.
std::vector<Access> accesses(Statements statements);
bool touches(Statements statements, BufferId buffer);
bool writes(Statements statements, BufferId buffer);

enum class Use : std::uint8_t { None, Read, Written };   // What is written may be read too.
std::vector<Use> buffer_uses(const Function& function);  // By BufferId. A view's count for its owner too.

}  // namespace warpweld::tile
