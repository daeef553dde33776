// Puts a barrier between any two statements of which one may write what another thread accesses in the other.
// No barrier can stand where threads go different ways, so such a statement counts as one.
#include <algorithm>
#include <set>

#include "tile/divergence.h"
#include "tile/passes.h"

namespace warpweld::tile {
namespace {

using namespace statement;

enum class Agent : std::uint8_t { AnyThread, FirstThread, Engine };

struct Effect {
  BufferId buffer;
  Access::Kind kind;
  Agent agent;

  auto operator<=>(const Effect&) const = default;
};

using Effects = std::set<Effect>;

class Barriers {
 public:
  explicit Barriers(const Draft& draft) : draft_(draft), divergence_(draft.function) {
    for_each_statement(draft.function.body, [&](const Statement& statement) {
      if (!is<Fetch, Send>(statement) && !(is<Product>(statement) && as<Product>(statement)->by_warpgroups))
        return;
      if (is<Fetch>(statement) && !draft.rings[as<Fetch>(statement)->ring].is_bulk) return;
      for (const Access& access : own_accesses(statement)) {
        if (draft[access.buffer].scope == Scope::Shared) seen_by_proxy_.insert(access.buffer);
      }
    });
  }

  // `pending` is what has happened since the last barrier. `escaped` collects that at each jump.
  void insert(Block& block, Effects& pending, Effects& escaped) const {
    for (auto statement = block.begin(); statement != block.end(); ++statement) {
      const bool is_entered = is<If, For, While>(*statement) && !divergence_.splits(*statement);
      // A barrier before a loop is cheaper than one in it.
      const Effects effects = effects_of(*statement, !is<If>(*statement) || !is_entered);
      if (conflict(pending, effects))
        statement = block.insert(statement, {Synchronize{}, statement->location});

      if (auto* barrier = as<Synchronize>(*statement)) {
        barrier->publishes |= needs_publishing(pending);
        pending.clear();
      } else if (!is_entered) {
        add(pending, effects);
        if (jumps_out(alone(*statement))) add(escaped, pending);
      } else {
        add(pending, effects_of(*statement, false));
        enter(*statement, pending, escaped);
      }
    }
  }

 private:
  // A Fetch's writes are ordered by its Await.
  static void add(Effects& effects, const Effects& more) {
    std::ranges::copy_if(more, std::inserter(effects, effects.end()),
                         [](const Effect& effect) { return effect.agent != Agent::Engine; });
  }

  void enter(Statement& statement, Effects& pending, Effects& escaped) const {
    if (auto* branch = as<If>(statement)) {
      Effects otherwise = pending;
      insert(branch->then, pending, escaped);
      insert(branch->otherwise, otherwise, escaped);
      return add(pending, otherwise);
    }
    // The second round sees what the first leaves to the next iteration.
    for (int round = 0; round < 2; ++round) {
      Effects after = pending, jumped;
      insert(*blocks_of(statement).front(), after, jumped);
      add(pending, after);
      add(pending, jumped);
    }
  }

  Effects effects_of(const Statement& statement, bool with_blocks, Agent agent = Agent::AnyThread) const {
    Effects effects;
    const auto* fetch = as<Fetch>(statement);
    for (const Access& access : own_accesses(statement)) {
      const bool is_fetched = fetch != nullptr && access.writes();
      if (draft_.in_memory(access.buffer) && !(is_fetched && fetch->follows_release))
        effects.insert({access.buffer, access.kind, is_fetched ? Agent::Engine : agent});
    }
    if (!with_blocks) return effects;
    for (const Block* block : blocks_of(statement)) {
      for (const Statement& inner : *block)
        effects.merge(effects_of(inner, true, is<Once>(statement) ? Agent::FirstThread : agent));
    }
    return effects;
  }

  bool conflict(const Effects& earlier, const Effects& later) const {
    return std::ranges::any_of(earlier, [&](const Effect& a) {
      return std::ranges::any_of(later, [&](const Effect& b) {
        const bool commute = a.kind == b.kind && a.kind != Access::Kind::Write;
        const bool are_in_order = a.agent == Agent::FirstThread && b.agent == Agent::FirstThread;
        return !commute && !are_in_order && draft_.may_overlap(a.buffer, b.buffer);
      });
    });
  }

  bool needs_publishing(const Effects& pending) const {
    return std::ranges::any_of(pending, [&](const Effect& effect) {
      return effect.kind != Access::Kind::Read && std::ranges::any_of(seen_by_proxy_, [&](BufferId seen) {
               return draft_.may_overlap(seen, effect.buffer);
             });
    });
  }

  const Draft& draft_;
  Divergence divergence_;
  std::set<BufferId> seen_by_proxy_;  // What the copy engine or wgmma accesses.
};

}  // namespace

void insert_barriers(Draft& draft) {
  Effects pending, escaped;
  Barriers(draft).insert(draft.function.body, pending, escaped);
}

}  // namespace warpweld::tile
