#include "tile/walk.h"

#include <algorithm>

#include "base/overloaded.h"

namespace warpweld::tile {
namespace {

using namespace statement;

class TermList {
 public:
  std::vector<Term*> terms;

  template <class... Parts>
  void add(Parts&... parts) {
    (add_one(parts), ...);
  }

 private:
  void add_one(Term& term) {
    if (term) terms.push_back(&term);
  }
  void add_one(Slice& slice) { add(slice.begin, slice.end); }
  void add_one(Region& region) { add(region.slices); }
  void add_one(Copy& copy) { add(copy.source, copy.destination); }
  void add_one(Gemm& gemm) { add(gemm.a, gemm.b, gemm.c, gemm.clear); }
  void add_one(Pointer& pointer) { add(pointer.indices); }
  void add_one(std::variant<Term, Pointer>& argument) {
    std::visit([&](auto& part) { add_one(part); }, argument);
  }
  template <class Part>
  void add_one(std::vector<Part>& parts) {
    for (Part& part : parts) add_one(part);
  }
};

void add_loads(const Term& term, std::vector<Access>& found) {
  for (const Term& operand : term->operands) add_loads(operand, found);
  if (term->kind == TermKind::Load) found.push_back({buffer_of(term), Access::Kind::Read, &term->operands});
}

}  // namespace

std::vector<Block*> blocks_of(Statement& statement) {
  if (auto* branch = as<If>(statement)) return {&branch->then, &branch->otherwise};
  return std::visit(
      [](auto& action) -> std::vector<Block*> {
        if constexpr (requires { action.body; }) return {&action.body};
        return {};
      },
      statement.action);
}

std::vector<const Block*> blocks_of(const Statement& statement) {
  const std::vector<Block*> blocks = blocks_of(const_cast<Statement&>(statement));
  return {blocks.begin(), blocks.end()};
}

std::vector<Term*> terms_of(Statement& statement) {
  TermList list;
  std::visit(Overloaded{
                 [&](Let& s) { list.add(s.value); },
                 [&](Store& s) { list.add(s.indices, s.value); },
                 [&](Atomic& s) { list.add(s.indices, s.value); },
                 [&](For& s) { list.add(s.begin, s.end, s.step); },
                 [&](Parallel& s) { list.add(s.extents); },
                 [&](If& s) { list.add(s.condition); },
                 [&](While& s) { list.add(s.condition); },
                 [&](Copy& s) { list.add(s); },
                 [&](Fill& s) { list.add(s.destination, s.value); },
                 [&](Reduce& s) { list.add(s.source, s.destination); },
                 [&](CumulativeSum& s) { list.add(s.source, s.destination); },
                 [&](Gemm& s) { list.add(s); },
                 [&](Print& s) {
                   if (auto* term = std::get_if<Term>(&s.subject)) list.add(*term, s.position);
                 },
                 [&](Assert& s) { list.add(s.condition); },
                 [&](Product& s) { list.add(s.gemm); },
                 [&](Fetch& s) { list.add(s.turn, s.copies, s.condition, s.iteration, s.wanted); },
                 [&](Await& s) { list.add(s.turn); },
                 [&](Release& s) { list.add(s.turn); },
                 [&](Send& s) { list.add(s.copy); },
                 [&](Call& s) { list.add(s.arguments); },
                 [&](Arrive& s) { list.add(s.barrier); },
                 [&](Wait& s) { list.add(s.barrier, s.parity); },
                 [&](StartCopy& s) { list.add(s.copy, s.barrier); },
                 [](auto&) {},
             },
             statement.action);
  return std::move(list.terms);
}

std::vector<Term> terms_of(const Statement& statement) {
  std::vector<Term> terms;
  for (const Term* term : terms_of(const_cast<Statement&>(statement))) terms.push_back(*term);
  return terms;
}

bool has_part(const Statement& statement, TermKind kind) {
  return std::ranges::any_of(terms_of(statement), [&](const Term& term) { return has_part(term, kind); });
}

std::optional<VariableId> variable_bound_by(const Statement& statement) {
  if (const auto* let = as<Let>(statement)) return let->variable;
  if (const auto* loop = as<For>(statement)) return loop->counter;
  if (const auto* atomic = as<Atomic>(statement)) return atomic->previous;
  if (const auto* call = as<Call>(statement)) return call->result;
  return {};
}

bool any_statement(Statements statements, const std::function<bool(const Statement&)>& holds) {
  return std::ranges::any_of(statements, [&](const Statement& statement) {
    return holds(statement) || std::ranges::any_of(blocks_of(statement), [&](const Block* block) {
             return any_statement(*block, holds);
           });
  });
}

void for_each_statement(Statements statements, const std::function<void(const Statement&)>& visit) {
  for_each_statement(statements, {}, [&](const Statement& statement, Crew) { visit(statement); });
}

void edit_statements(std::span<Statement> statements, const std::function<void(Statement&)>& edit) {
  edit_statements(statements, {}, [&](Statement& statement, Crew) { edit(statement); });
}

void replace_variable(std::span<Statement> statements, VariableId variable, const Term& value) {
  const TermChange change = [&](const Term& part) {
    return part->kind == TermKind::Variable && variable_of(part) == variable ? value : part;
  };
  edit_statements(statements, [&](Statement& statement) {
    for (Term* term : terms_of(statement)) *term = transform(*term, change);
  });
}

bool binds(Statements statements, VariableId variable) {
  return any_statement(statements,
                       [&](const Statement& each) { return variable_bound_by(each) == variable; });
}

bool jumps_out(Statements statements) {
  return std::ranges::any_of(statements, [](const Statement& statement) {
    const auto* branch = as<If>(statement);
    return branch != nullptr ? jumps_out(branch->then) || jumps_out(branch->otherwise)
                             : is<Break, Continue>(statement);
  });
}

void rewrite(Block& block, const std::function<void(Statement, Block&)>& replace) {
  rewrite(block, {}, [&](Statement statement, Crew, Block& out) { replace(std::move(statement), out); });
}

Crew crew_inside(const Statement& statement, Crew outside) {
  const auto* specialised = as<Specialised>(statement);
  return specialised != nullptr ? specialised->crew : outside;
}

void for_each_statement(Statements statements, Crew crew,
                        const std::function<void(const Statement&, Crew)>& visit) {
  for (const Statement& statement : statements) {
    visit(statement, crew);
    for (const Block* block : blocks_of(statement))
      for_each_statement(*block, crew_inside(statement, crew), visit);
  }
}

void edit_statements(std::span<Statement> statements, Crew crew,
                     const std::function<void(Statement&, Crew)>& edit) {
  for (Statement& statement : statements) {
    edit(statement, crew);
    for (Block* block : blocks_of(statement)) edit_statements(*block, crew_inside(statement, crew), edit);
  }
}

void rewrite(Block& block, Crew crew, const std::function<void(Statement, Crew, Block&)>& replace) {
  Block rebuilt;
  for (Statement& statement : block) {
    for (Block* inner : blocks_of(statement)) rewrite(*inner, crew_inside(statement, crew), replace);
    replace(std::move(statement), crew, rebuilt);
  }
  block = std::move(rebuilt);
}

std::vector<Pointer> pointers_of(const Statement& statement) {
  std::vector<Pointer> pointers;
  if (const auto* call = as<Call>(statement)) {
    for (const auto& argument : call->arguments) {
      if (const auto* pointer = std::get_if<Pointer>(&argument)) pointers.push_back(*pointer);
    }
  }
  return pointers;
}

bool is_addressed(const Function& function, BufferId buffer) {
  return any_statement(function.body, [&](const Statement& statement) {
    return std::ranges::count(pointers_of(statement), buffer, &Pointer::buffer) != 0;
  });
}

std::vector<Access> own_accesses(const Statement& statement) {
  using enum Access::Kind;
  std::vector<Access> found;
  for (const Term& term : terms_of(statement)) add_loads(term, found);
  const auto add = [&](Access::Kind kind, auto... buffers) { (found.push_back({buffers, kind}), ...); };
  const auto add_copy = [&](const Copy& s) {
    add(Read, s.source.buffer);
    add(s.atomic ? Atomic : Write, s.destination.buffer);
  };
  const auto add_gemm = [&](const Gemm& s) {
    add(Read, s.a.buffer, s.b.buffer, s.c.buffer);
    add(Write, s.c.buffer);
  };
  std::visit(Overloaded{
                 [&](const Store& s) { found.push_back({s.buffer, Write, &s.indices}); },
                 [&](const statement::Atomic& s) { found.push_back({s.buffer, Atomic, &s.indices}); },
                 add_copy,
                 add_gemm,
                 [&](const Fill& s) { add(Write, s.destination.buffer); },
                 [&](const Reduce& s) {
                   add(Read, s.source.buffer, s.destination.buffer);
                   add(Write, s.destination.buffer);
                 },
                 [&](const CumulativeSum& s) { add_copy({s.source, s.destination}); },
                 [&](const Print& s) {
                   if (const auto* buffer = std::get_if<BufferId>(&s.subject)) add(Read, *buffer);
                 },
                 [&](const Product& s) { add_gemm(s.gemm); },
                 [&](const Fold& s) {
                   add(Read, s.source);
                   add(Write, s.result);
                   if (s.exchange) add(Write, *s.exchange);
                 },
                 [&](const Fetch& s) { std::ranges::for_each(s.copies, add_copy); },
                 [&](const Await& s) {
                   for (const BufferId tile : s.tiles) add(Read, tile);
                 },
                 [&](const Send& s) { add_copy(s.copy); },
                 [&](const StartCopy& s) { add_copy(s.copy); },
                 [&](const Call&) {
                   const std::vector<Pointer> pointers = pointers_of(statement);
                   for (const Pointer& pointer : pointers) add(Read, pointer.buffer);
                   for (const Pointer& pointer : pointers) {
                     if (pointer.is_written) add(Write, pointer.buffer);
                   }
                 },
                 [](const auto&) {},
             },
             statement.action);
  return found;
}

std::vector<Access> accesses(Statements statements) {
  std::vector<Access> found;
  for_each_statement(statements, [&](const Statement& statement) {
    std::ranges::copy(own_accesses(statement), std::back_inserter(found));
  });
  return found;
}

bool touches(Statements statements, BufferId buffer) {
  return std::ranges::any_of(accesses(statements),
                             [&](const Access& access) { return access.buffer == buffer; });
}

bool writes(Statements statements, BufferId buffer) {
  return std::ranges::any_of(
      accesses(statements), [&](const Access& access) { return access.buffer == buffer && access.writes(); });
}

std::vector<Use> buffer_uses(const Function& function) {
  std::vector<Use> uses(function.buffers.size());
  for (const Access& access : accesses(function.body)) {
    for (const BufferId id : {access.buffer, function.owner_of(access.buffer)})
      uses[index_of(id)] = std::max(uses[index_of(id)], access.writes() ? Use::Written : Use::Read);
  }
  return uses;
}

}  // namespace warpweld::tile
