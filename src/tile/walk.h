// Walks over terms and statements.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "tile/ir.h"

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

inline BufferId buffer_of(const Term& load) { return static_cast<BufferId>(load->id); }
inline VariableId variable_of(const Term& read) { return static_cast<VariableId>(read->id); }

bool same(const Term& a, const Term& b);
bool any_part(const Term& term, const std::function<bool(const Term&)>& holds);  // The term is a part too.
bool has_part(const Term& term, TermKind kind);
bool reads(const Term& term, VariableId variable);
bool is_lazy(const Term& term);  // Its first operand decides whether the others are evaluated.

// Rebuilds a term from its leaves up, with what `change` makes of each part.
using TermChange = std::function<Term(const Term&)>;
Term transform(const Term& term, const TermChange& change);

// What a statement holds directly. No term is null.
std::vector<Block*> blocks_of(Statement& statement);
std::vector<const Block*> blocks_of(const Statement& statement);
std::vector<Term*> terms_of(Statement& statement);
std::vector<Term> terms_of(const Statement& statement);

// These go through nested blocks too, in the order of the source.
using Statements = std::span<const Statement>;
inline Statements alone(const Statement& statement) { return {&statement, 1}; }
void for_each_statement(Statements statements, const std::function<void(const Statement&)>& visit);
bool any_statement(Statements statements, const std::function<bool(const Statement&)>& holds);
void edit_statements(std::span<Statement> statements, const std::function<void(Statement&)>& edit);
void replace_variable(std::span<Statement> statements, VariableId variable, const Term& value);

template <class... Actions>
bool contains(Statements statements) {
  return any_statement(statements, is<Actions...>);
}

// Whether a Break or Continue among them belongs to a loop around them.
bool jumps_out(Statements statements);

// Replaces each statement, inner blocks first, by what `replace` appends to the block that is being rebuilt.
void rewrite(Block& block, const std::function<void(Statement, Block&)>& replace);

struct Access {
  enum class Kind : std::uint8_t { Read, Write, Atomic };
  BufferId buffer;
  Kind kind;
  const std::vector<Term>* indices = nullptr;  // Null for a region.

  bool writes() const { return kind != Kind::Read; }
};

std::vector<Access> own_accesses(const Statement& statement);  // Reads come first.
std::vector<Access> accesses(Statements statements);
bool touches(Statements statements, BufferId buffer);
bool writes(Statements statements, BufferId buffer);

}  // namespace warpweld::tile
