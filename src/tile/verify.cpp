#include "tile/verify.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "tile/divergence.h"
#include "tile/regions.h"

namespace warpweld::tile {
namespace {

using namespace statement;

constexpr int most_threads = 1024;
constexpr std::int64_t most_tile_elements = 1 << 24;

void check_buffer(const Buffer& buffer) {
  if (buffer.scope == Scope::Global) return;
  std::int64_t elements = 1;
  for (const Expr& extent : buffer.shape) {
    const std::int64_t fixed = extent.as_constant().value_or(0);
    if (fixed < 1)
      fail(buffer.location, concat("the extents of '", buffer.name, "' must be positive constants."));
    if (fixed > most_tile_elements / elements)
      fail(buffer.location,
           concat(describe(buffer), " is too large for a block's registers or shared memory."));
    elements *= fixed;
  }
}

void check_launch(const Function& function) {
  std::int64_t threads = 1;
  for (const int extent : function.threads) threads *= std::clamp(extent, 0, most_threads + 1);
  if (threads < 1 || threads > most_threads)
    fail(function.location,
         concat("a block has 1 to ", most_threads, " threads, not ", join(function.threads, " x "), "."));
  if (function.grid.empty() || function.grid.size() > 3)
    fail(function.location, "a grid has one to three extents.");
  for (const Term& extent : function.grid) {
    if (!as_expr(extent))
      fail(function.location,
           "a grid's extents must be integer arithmetic on constants, sizes and integer arguments.");
  }
}

// Checks one statement.
class Checker {
 public:
  Checker(const Function& function, const Location& location) : function_(function), location_(location) {}

  void operator()(const Atomic& s) const { check_atomic(s.combiner, s.buffer); }

  void operator()(const For& s) const {
    require(!is_float(s.begin->dtype) && !is_float(s.end->dtype) && !is_float(s.step->dtype),
            "a loop's bounds must be integers.");
    require(fixed_value(s.step) != 0, "a loop's step cannot be zero.");
    require(s.stages >= 0, "num_stages cannot be negative.");
  }

  void operator()(const Parallel& s) const {
    for (const Term& extent : s.extents)
      require(!is_float(extent->dtype), "a loop's bounds must be integers.");
    require(!jumps_out(s.body),
            "the iterations of T.Parallel have no order, so it cannot break or continue.");
    require(!contains<Synchronize>(s.body), "threads cannot synchronise inside T.Parallel.");
    require(!contains<Arrive, Wait>(s.body), "threads cannot use a barrier inside T.Parallel.");
    const auto shuffles = [](const Statement& statement) {
      return has_part(statement, TermKind::Shuffle) ||
             (is<Call>(statement) && as<Call>(statement)->kind == Callee::Collective);
    };
    require(!any_statement(s.body, shuffles),
            "the compiler deals the iterations of T.Parallel to threads, so they cannot use a warp's "
            "shuffles or votes. Use a reduction.");
    check_updates(s, s.body);
  }

  void operator()(const Copy& s) const {
    const Match both = agreed(match(s.source, s.destination));
    check_inside(both.source);
    check_inside(both.destination);
    if (s.atomic) check_atomic(*s.atomic, s.destination.buffer);
  }

  void operator()(const StartCopy& s) const {
    (*this)(s.copy);
    require(function_[s.copy.source.buffer].scope == Scope::Global &&
                function_[s.copy.destination.buffer].scope == Scope::Shared,
            "a copy that a barrier tracks goes from an argument to shared memory.");
  }

  void operator()(const Call& s) const {
    for (const Pointer& pointer : pointers_of({s})) {
      const Buffer& buffer = function_[pointer.buffer];
      require(buffer.scope != Scope::Fragment, describe(buffer),
              " is spread over the threads, and has no address. Allocate it with T.alloc_local.");
    }
  }

  void operator()(const Fill& s) const { check_inside(box_of(s.destination)); }

  void operator()(const Reduce& s) const {
    check_axis(s.axis, s.source);
    check_tile(box_of(s.source));
    check_tile(agreed(match(s)).destination);
    const bool takes_bits =
        s.combiner == Combiner::And || s.combiner == Combiner::Or || s.combiner == Combiner::Xor;
    require(!takes_bits || !(is_float(function_[s.source.buffer].dtype) ||
                             is_float(function_[s.destination.buffer].dtype)),
            "a bitwise reduction takes integers or booleans.");
  }

  void operator()(const CumulativeSum& s) const {
    check_axis(s.axis, s.source);
    const Match both = agreed(match(s.source, s.destination));
    check_tile(both.source);
    check_tile(both.destination);
  }

  void operator()(const Gemm& s) const {
    const Box a = matrix_of(s.a), b = matrix_of(s.b), c = matrix_of(s.c);
    for (const Box* box : {&a, &b, &c}) {
      require(box->axes.size() == 2, "T.gemm takes matrices, not ", describe(function_, *box), ".");
      check_tile(*box);
    }
    const auto extent = [](const Box& box, bool second) { return fixed_value(box.extents[second ? 1 : 0]); };
    require(extent(a, !s.transpose_a) == extent(b, s.transpose_b) &&
                extent(a, s.transpose_a) == extent(c, false) && extent(b, !s.transpose_b) == extent(c, true),
            "T.gemm cannot multiply ", describe(function_, a), s.transpose_a ? ", transposed," : "", " by ",
            describe(function_, b), s.transpose_b ? ", transposed," : "", " into ", describe(function_, c),
            ".");
    require(s.c.buffer != s.a.buffer && s.c.buffer != s.b.buffer,
            "T.gemm cannot add to one of its own operands.");
  }

  void operator()(const auto&) const {}

 private:
  template <class... Parts>
  void require(bool holds, const Parts&... message) const {
    if (!holds) fail(location_, concat(message...));
  }

  Match agreed(Match both) const {
    require(both.agrees(), "the shapes differ: ", describe(function_, both.source), " cannot go to ",
            describe(function_, both.destination), ".");
    return both;
  }

  void check_axis(int axis, const Region& region) const {
    const int rank = static_cast<int>(region.slices.size());
    require(axis >= -rank && axis < rank, "'", function_[region.buffer].name, "' has no axis ", axis, ".");
  }

  // Only arguments are guarded.
  void check_index(BufferId id, std::size_t axis, const Term& index) const {
    const Buffer& buffer = function_[id];
    const auto fixed = as_expr(index).value_or(0).as_constant();
    if (buffer.scope != Scope::Global && fixed) verify_index(buffer, axis, *fixed, location_);
  }

  void check_inside(const Box& box) const {
    std::vector<Term> last;
    for (const Term& extent : box.extents) {
      require(fixed_value(extent).value_or(1) >= 1, "a slice of '", function_[box.buffer].name,
              "' is empty.");
      last.push_back(integer(fixed_value(extent).value_or(1) - 1));
    }
    for (const std::vector<Term>& point : {box.corner, box.at(last)}) {
      for (std::size_t axis = 0; axis < point.size(); ++axis) check_index(box.buffer, axis, point[axis]);
    }
  }

  void check_tile(const Box& box) const {
    const Buffer& buffer = function_[box.buffer];
    require(box.is_fixed(), "this needs a slice of '", buffer.name, "' with constant extents.");
    require(buffer.scope != Scope::Local, "'", buffer.name,
            "' belongs to one thread, but this works on a tile of the ",
            "whole block. Allocate it with T.alloc_fragment.");
    check_inside(box);
  }

  void check_atomic(Combiner combiner, BufferId id) const {
    const Buffer& buffer = function_[id];
    require(combiner == Combiner::Sum || combiner == Combiner::Max || combiner == Combiner::Min,
            "an atomic operation is a sum, a maximum or a minimum.");
    require(buffer.in_memory(), "'", buffer.name,
            "' is in registers, and atomics need an argument or shared memory.");
    require(size_of(buffer.dtype) > 1, "there are no atomics on ", buffer.dtype, ".");
  }

  // As in `total[i] += x[i, j]`.
  void check_updates(const Parallel& loop, const Block& block) const {
    for (const Statement& statement : block) {
      if (const auto* branch = as<If>(statement); branch != nullptr && is_edge(branch->condition))
        check_updates(loop, branch->then);
      const auto* store = as<Store>(statement);
      if (store == nullptr || function_[store->buffer].scope == Scope::Local) continue;
      const auto is_same_element = [&](const Access& access) {
        return access.buffer == store->buffer && !access.writes() && access.indices != nullptr &&
               std::ranges::equal(*access.indices, store->indices, same);
      };
      if (std::ranges::none_of(accesses(loop.body), is_same_element)) continue;
      const bool updates = std::ranges::any_of(own_accesses(statement), is_same_element);
      for (std::size_t i = 0; i < loop.counters.size(); ++i) {
        const auto depends = [&](const Term& term) { return may_depend(term, loop, loop.counters[i]); };
        if (fixed_value(loop.extents[i]) == 1 || std::ranges::any_of(store->indices, depends) ||
            !(updates || depends(store->value)))
          continue;
        fail(statement.location,
             concat("layouts conflict: T.Parallel deals the values of '", function_[loop.counters[i]].name,
                    "' to different threads, but they all update one element of '",
                    function_[store->buffer].name,
                    "'. Use a reduction, an atomic, a serial loop, or T.alloc_var."));
      }
    }
  }

  // A condition that keeps iterations inside a size, and so does not pick one of them.
  static bool is_edge(const Term& condition) {
    if (condition->kind != TermKind::Apply) return false;
    if (condition->op == ScalarOp::And) return std::ranges::all_of(condition->operands, is_edge);
    return condition->op == ScalarOp::Less && !has_part(condition, TermKind::Load) &&
           as_expr(condition->operands[1]).value_or(1) != 1;
  }

  bool may_depend(const Term& term, const Parallel& loop, VariableId counter) const {
    return any_part(term, [&](const Term& part) {
      if (part->kind == TermKind::Load) return function_[buffer_of(part)].scope == Scope::Local;
      if (part->kind != TermKind::Variable) return part->kind == TermKind::ThreadIndex;
      return variable_of(part) == counter || any_statement(loop.body, [&](const Statement& statement) {
               if (is<Atomic, Call>(statement)) return variable_bound_by(statement) == variable_of(part);
               if (const auto* inner = as<For>(statement))
                 return inner->counter == variable_of(part) &&
                        (may_depend(inner->begin, loop, counter) || may_depend(inner->end, loop, counter));
               const auto* let = as<Let>(statement);
               return let != nullptr && let->variable == variable_of(part) &&
                      may_depend(let->value, loop, counter);
             });
    });
  }

  const Function& function_;
  const Location& location_;
};

// How many of a crew's threads come to a statement together.
enum class Company : std::uint8_t { All, Some, OneIteration };

void check_teamwork(const Divergence& divergence, const Block& block, Company company) {
  const bool in_parallel = company == Company::OneIteration;  // There, another Parallel is only a loop.
  for (const Statement& statement : block) {
    const bool needs_all =
        is<Gemm, Reduce, CumulativeSum, StartCopy>(statement) || (is<Parallel>(statement) && !in_parallel);
    if (needs_all && (company != Company::All || divergence.varies(statement))) {
      fail(statement.location,
           concat("all the block's threads work on this together, so it cannot ",
                  in_parallel ? "stand inside T.Parallel." : "depend on a thread index."));
    }
    Company inside = company;
    if (company == Company::All && divergence.splits(statement)) inside = Company::Some;
    if (is<Parallel>(statement)) inside = Company::OneIteration;
    for (const Block* inner : blocks_of(statement)) check_teamwork(divergence, *inner, inside);
  }
}

// A fragment lies in the registers of the threads that use it.
void check_fragments_stay_with_crews(const Function& function) {
  std::map<BufferId, std::pair<Crew, int>> first_use;  // With its line.
  for_each_statement(function.body, function.whole_block(), [&](const Statement& statement, Crew crew) {
    for (const Access& access : own_accesses(statement)) {
      if (function[access.buffer].scope != Scope::Fragment) continue;
      const auto [holders, line] =
          first_use.try_emplace(access.buffer, crew, statement.location.line).first->second;
      if (holders == crew) continue;
      fail(statement.location,
           concat(describe(function[access.buffer]), " lies in the registers of threads ", holders.first,
                  " to ", holders.first + holders.count - 1, " from line ", line, " on, but threads ",
                  crew.first, " to ", crew.first + crew.count - 1,
                  " use it here. Use it under one T.ws, or pass it through shared memory."));
    }
  });
}

// A variable that a Parallel loop updates ends with another value in each thread, so it has none to store
// once.
void check_partial_results(const Function& function, const Divergence& divergence, const Block& block,
                           std::set<BufferId>& partial) {
  for (const Statement& statement : block) {
    const auto* store = as<Store>(statement);
    const bool is_one_element =
        store != nullptr && function[store->buffer].scope != Scope::Local &&
        std::ranges::none_of(store->indices, [&](const Term& index) { return divergence.varies(index); });
    for (const Access& access : own_accesses(statement)) {
      if (!is_one_element || !partial.contains(access.buffer) || has_part(store->value, TermKind::Shuffle))
        continue;
      fail(statement.location,
           concat("'", function[access.buffer].name,
                  "' was changed inside T.Parallel, so each thread has a value of its own. ",
                  "Combine them with an atomic, or use a fragment and a reduction."));
    }
    const bool is_entered = is<If, For, While, Specialised>(statement) && !divergence.splits(statement);
    if (is_entered) {
      for (const Block* inner : blocks_of(statement))
        check_partial_results(function, divergence, *inner, partial);
      continue;
    }
    for (const Access& access : accesses(alone(statement))) {
      if (!access.writes() || function[access.buffer].scope != Scope::Local) continue;
      partial.erase(access.buffer);
      if (is<Parallel>(statement)) partial.insert(access.buffer);
    }
  }
}

}  // namespace

void verify(const Function& function) {
  check_launch(function);
  std::ranges::for_each(function.buffers, check_buffer);
  for_each_statement(function.body, [&](const Statement& statement) {
    std::visit(Checker(function, statement.location), statement.action);
  });
  const Divergence divergence(function);
  check_teamwork(divergence, function.body, Company::All);
  check_fragments_stay_with_crews(function);
  std::set<BufferId> partial;
  check_partial_results(function, divergence, function.body, partial);
}

void verify_index(const Buffer& tile, std::size_t axis, std::int64_t index, const Location& location) {
  if (index >= 0 && index < tile.shape[axis].constant_part()) return;
  fail(location, concat("index ", index, " is outside axis ", axis, " of ", describe(tile), ", which has ",
                        tile.shape[axis], " elements."));
}

}  // namespace warpweld::tile
