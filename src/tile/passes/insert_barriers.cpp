// Follows the effects on memory since the last barrier, and puts another before a statement that conflicts.
// No barrier can stand where threads go different ways, so such a statement counts as one.
//
// A barrier is one crew's. It is inferred where one of two accesses is that whole crew's, and the other lies
// within it.
#include <algorithm>
#include <set>

#include "base/expr_internal.h"
#include "tile/divergence.h"
#include "tile/indices.h"
#include "tile/passes/passes.h"

namespace warpweld::tile {
namespace {

using namespace statement;

enum class Agent : std::uint8_t { AnyThread, FirstThread, Tma };

struct Effect {
  BufferId buffer;
  Access::Kind kind;
  Agent agent;
  Crew crew;
  bool is_ordered_by_hand;  // Against others of its kind.
  bool is_by_proxy;
  Crew ordered_in = {};                   // A part of the block that has passed a barrier of its own since.
  std::optional<Combiner> combiner = {};  // Of an atomic whose order among its like cannot be seen.
  std::vector<Expr> owner = {};  // If two are equal and not empty, they give each element to the same thread.

  auto operator<=>(const Effect&) const = default;
};

using Effects = std::set<Effect>;

// Who runs a statement.
struct Runner {
  Crew crew;
  bool is_ordered_by_hand = false;  // In a branch of some threads, which use mbarriers there.
  Agent agent = Agent::AnyThread;
  std::vector<Expr> dealers = {};  // What decides the thread: its own indices, or the counters of a Parallel.
};

// TMA and wgmma reach shared memory through a proxy of their own.
bool uses_proxy(const Draft& draft, const Statement& statement) {
  if (const auto* fetch = as<Fetch>(statement)) return draft.rings[fetch->ring].is_bulk;
  if (const auto* product = as<Product>(statement)) return product->by_warpgroups;
  return is<Send, StartCopy>(statement);
}

// The iterations of such a loop are independent.
bool is_vector(const Statement& statement) {
  const auto* loop = as<For>(statement);
  return loop != nullptr && loop->kind == LoopKind::Vectorized && loop->body.size() == 1 &&
         is<Store>(loop->body.front());
}

// Where a thread's index or a loop's counter can be read off an index: its stride there, and the part of the
// index that never changes in a block.
std::optional<std::pair<Expr, Expr>> place_in(const Expr& index, const Expr& digit) {
  const std::optional<Expr> stride = stride_of(index, Role::Axis, digit.as_atom()->variable.id);
  const std::optional<std::int64_t> last = fixed_highest(digit);
  if (!last || !stride || stride->as_constant().value_or(0) <= 0) return {};
  Expr fixed;
  for (const Monomial& monomial : index.monomials()) {
    bool changes = false;
    for_each_variable(to_expr(monomial), [&](const warpweld::Variable& v) {
      changes |= v.role == Role::Datum || (v.role == Role::Axis && v.id >= thread_axis(0));
    });
    if (!changes) fixed += to_expr(monomial);
  }
  if ((index - fixed) / *stride % (*last + 1) != digit) return {};
  return std::pair(*stride, fixed);
}

// Empty unless all of a Runner's dealers can be read off the point.
std::vector<Expr> owner_of(std::span<const Expr> point, std::span<const Expr> dealers) {
  std::vector<Expr> owner;
  for (const Expr& dealer : dealers) {
    const std::size_t known = owner.size();
    for (int axis = 0; dealer != 0 && owner.size() == known && axis < std::ssize(point); ++axis) {
      if (const auto place = place_in(point[axis], dealer))
        owner.insert(owner.end(), {dealer, axis, place->first, place->second});
    }
    if (dealer != 0 && owner.size() == known) return {};
  }
  return owner;
}

class Barriers {
 public:
  explicit Barriers(const Draft& draft) : draft_(draft), divergence_(draft.function), indices_(draft) {
    for (int axis = 0; axis < 3; ++axis) thread_indices_.push_back(indices_.of(thread_index(axis)));
    for_each_statement(draft.function.body, [&](const Statement& statement) {
      if (!uses_proxy(draft, statement)) return;
      for (const Access& access : own_accesses(statement)) {
        if (draft[access.buffer].scope == Scope::Shared)
          is_written_by_proxy_[access.buffer] |= access.writes();
      }
    });
  }

  // `pending` is what has happened since the last barrier. `escaped` collects that at each jump.
  void insert(Block& block, Crew crew, Effects& pending, Effects& escaped) {
    const Runner threads{.crew = crew, .dealers = thread_indices_};
    for (auto statement = block.begin(); statement != block.end(); ++statement) {
      const bool is_entered = is<If, For, While, Specialised>(*statement) &&
                              !divergence_.splits(*statement) && !is_vector(*statement);
      // A barrier before a loop is cheaper than one in it.
      const Effects effects = is_entered && is<If>(*statement) ? own_effects(*statement, threads)
                                                               : all_effects(*statement, threads);
      if (conflict(pending, effects, crew))
        statement = block.insert(statement, {Synchronize{}, statement->location});

      if (auto* barrier = as<Synchronize>(*statement)) {
        barrier->publishes |= needs_publishing(pending);
        pending = after_barrier(pending, crew);
      } else if (!is_entered) {
        add(pending, effects);
        if (jumps_out(alone(*statement))) add(escaped, pending);
        publish_at_arrivals(*statement, crew, pending);
      } else {
        add(pending, own_effects(*statement, threads));
        enter(*statement, crew, pending, escaped);
      }
    }
  }

 private:
  // What TMA writes is ordered by an Await or a Wait.
  static void add(Effects& effects, const Effects& more) {
    std::ranges::copy_if(more, std::inserter(effects, effects.end()),
                         [](const Effect& effect) { return effect.agent != Agent::Tma; });
  }

  Effects after_barrier(const Effects& pending, Crew crew) const {
    Effects left;
    if (crew == draft_.function.whole_block()) return left;
    for (Effect effect : pending) {
      if (crew.covers(effect.crew) && !effect.ordered_in.covers(crew)) effect.ordered_in = crew;
      left.insert(std::move(effect));
    }
    return left;
  }

  // Whoever waits for the arrival may start a copy or a wgmma.
  void publish_at_arrivals(Statement& statement, Crew crew, Effects pending) const {
    if (!draft_.function.is_specialised) return;
    std::erase_if(pending, [&](const Effect& effect) {
      return effect.is_by_proxy || !crew.meets(effect.crew) || effect.ordered_in.covers(effect.crew);
    });
    edit_statements({&statement, 1}, [&](Statement& part) {
      if (auto* arrival = as<Arrive>(part)) arrival->publishes |= needs_publishing(pending);
    });
  }

  void enter(Statement& statement, Crew crew, Effects& pending, Effects& escaped) {
    if (auto* specialised = as<Specialised>(statement))
      return insert(specialised->body, specialised->crew, pending, escaped);
    if (auto* branch = as<If>(statement)) {
      Effects otherwise = pending;
      insert(branch->then, crew, pending, escaped);
      insert(branch->otherwise, crew, otherwise, escaped);
      return add(pending, otherwise);
    }
    // The second round sees what the first leaves to the next iteration.
    for (int round = 0; round < 2; ++round) {
      Effects after = pending, jumped;
      insert(*blocks_of(statement).front(), crew, after, jumped);
      add(pending, after);
      add(pending, jumped);
    }
  }

  std::vector<Expr> counters_of(const Parallel& loop) {
    std::vector<Expr> counters;
    for (std::size_t i = 0; i < loop.counters.size(); ++i) {
      if (!as_expr(loop.extents[i])) return {};  // The deal may differ from one run to the next.
      counters.push_back(indices_.of(draft_.read(loop.counters[i])));
    }
    return counters;
  }

  Effects own_effects(const Statement& statement, const Runner& runner) {
    Effects effects;
    const auto* fetch = as<Fetch>(statement);
    for (const Access& access : own_accesses(statement)) {
      const bool is_fetched = is<Fetch, StartCopy>(statement) && access.writes();
      if (!draft_.in_memory(access.buffer) || (is_fetched && fetch != nullptr && fetch->follows_release))
        continue;
      Effect effect{.buffer = access.buffer,
                    .kind = access.kind,
                    .agent = is_fetched ? Agent::Tma : runner.agent,
                    .crew = runner.crew,
                    .is_ordered_by_hand = runner.is_ordered_by_hand,
                    .is_by_proxy =
                        access.indices == nullptr && (uses_proxy(draft_, statement) || is<Await>(statement))};
      if (const auto* atomic = as<Atomic>(statement);
          atomic != nullptr && access.writes() && !atomic->previous)
        effect.combiner = atomic->combiner;
      if (access.indices != nullptr && !draft_.is_read_only(access.buffer))
        effect.owner = owner_of(indices_.of(*access.indices), runner.dealers);
      effects.insert(std::move(effect));
    }
    return effects;
  }

  Effects all_effects(const Statement& statement, Runner runner) {
    Effects effects = own_effects(statement, runner);
    runner.crew = crew_inside(statement, runner.crew);
    runner.is_ordered_by_hand |= divergence_.splits(statement) && contains<Arrive, Wait>(alone(statement));
    if (is<Once>(statement)) runner.agent = Agent::FirstThread;
    if (const auto* loop = as<Parallel>(statement)) runner.dealers = counters_of(*loop);
    for (const Block* block : blocks_of(statement)) {
      for (const Statement& inner : *block) effects.merge(all_effects(inner, runner));
    }
    return effects;
  }

  bool conflict(const Effects& earlier, const Effects& later, Crew crew) const {
    return std::ranges::any_of(earlier, [&](const Effect& a) {
      return std::ranges::any_of(later, [&](const Effect& b) {
        const bool is_for_this_crew = (a.crew == crew || b.crew == crew) && crew.covers(a.crew) &&
                                      crew.covers(b.crew) && !a.ordered_in.covers(crew);
        const bool commute =
            a.kind == b.kind && (a.kind == Access::Kind::Read || (a.combiner && a.combiner == b.combiner));
        const bool are_in_order = (a.agent == Agent::FirstThread && b.agent == Agent::FirstThread &&
                                   a.crew.first == b.crew.first) ||
                                  (a.is_ordered_by_hand && b.is_ordered_by_hand) ||
                                  (a.buffer == b.buffer && !a.owner.empty() && a.owner == b.owner);
        return is_for_this_crew && !commute && !are_in_order && draft_.may_overlap(a.buffer, b.buffer);
      });
    });
  }

  bool needs_publishing(const Effects& pending) const {
    return std::ranges::any_of(pending, [&](const Effect& effect) {
      return std::ranges::any_of(is_written_by_proxy_, [&](const auto& seen) {
        return (seen.second || effect.kind != Access::Kind::Read) &&
               draft_.may_overlap(seen.first, effect.buffer);
      });
    });
  }

  const Draft& draft_;
  Divergence divergence_;
  Indices indices_;
  std::vector<Expr> thread_indices_;
  std::map<BufferId, bool> is_written_by_proxy_;  // Of all that TMA or wgmma accesses.
};

}  // namespace

void insert_barriers(Draft& draft) {
  Effects pending, escaped;
  Barriers(draft).insert(draft.function.body, draft.function.whole_block(), pending, escaped);
}

}  // namespace warpweld::tile
