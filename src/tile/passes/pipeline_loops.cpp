// Software pipelines. With S stages, an iteration fetches the tiles of the one that comes S - 1 later:
//
//   Fetch 0 ... Fetch S - 2
//   for k:  Fetch k + S - 1;  Await k;  the tiles' users;  Release k
//
// No warp is set aside to fetch, so the first one waits for the stage's Release. That is an iteration old by
// then, which lets warps drift apart, and so use the tensor cores while others do arithmetic.
#include <algorithm>
#include <utility>

#include "tile/passes/passes.h"
#include "tile/transfers.h"

namespace warpweld::tile {
namespace {

using namespace statement;

Term plus(const Term& term, std::int64_t amount) {
  return amount == 0 ? term : tile::apply(ScalarOp::Add, {term, integer(amount)});
}

// Follows what one loop leaves in a tile until that is overwritten.
class Leftover {
 public:
  Leftover(const Function& function, VariableId loop, BufferId tile)
      : function_(function), loop_(loop), tile_(tile) {
    follow(function.body, false);
  }
  bool is_used() const { return is_used_; }

 private:
  // `is_there` says whether it may be there before, and the result whether it may be afterwards.
  bool follow(const Block& block, bool is_there) {
    bool may_escape = false;
    for (const Statement& statement : block) {
      is_there = follow(statement, is_there);
      may_escape |= is_there && jumps_out(alone(statement));
    }
    return is_there || may_escape;
  }

  bool follow(const Statement& statement, bool is_there) {
    if (const auto* loop = as<For>(statement); loop != nullptr && loop->counter == loop_) return true;
    const std::vector<Access> own = own_accesses(statement);
    const auto* copy = as<Copy>(statement);
    const bool overwrites = is<Fetch>(statement)
                                ? writes(alone(statement), tile_)
                                : copy != nullptr && copy->destination.buffer == tile_ && !copy->atomic &&
                                      is_whole(function_, copy->destination);
    is_used_ |= is_there && std::ranges::count(own, tile_, &Access::buffer) > (overwrites ? 1 : 0);
    bool stays = is_there && !overwrites;
    for (int round = 0; round < (is<For, While>(statement) ? 2 : 1); ++round) {
      for (const Block* block : blocks_of(statement))
        stays |= follow(*block, is<If>(statement) ? is_there : stays);
    }
    return stays;
  }

  const Function& function_;
  VariableId loop_;
  BufferId tile_;
  bool is_used_ = false;
};

// Copies whose tiles are used by the same span of statements share a ring.
struct Group {
  bool is_bulk;
  std::size_t first_use, last_use;
  std::vector<Copy> copies = {};
  int ring = 0;
};

class Pipeline {
 public:
  Pipeline(Draft& draft, Indices& indices, Statement& statement)
      : draft_(draft), indices_(indices), statement_(statement), loop_(*as<For>(statement)) {}

  // Empty if no copy can start early. `repeats` is set inside another loop.
  Block build(bool repeats) {
    if (loop_.stages < 1 || jumps_out(loop_.body)) return {};
    take_copies();
    if (groups_.empty()) return {};
    if (repeats) turns_ = draft_.add_buffer("turns", Scope::Local, DType::Int32, {}, statement_.location);
    add_rings();

    Block out;
    for (int iteration = 0; iteration < lead(); ++iteration) {
      for (const Group& group : groups_) add(out, fetch(group, integer(iteration)));
    }
    For loop = loop_;
    const bool lags = only_multiplies();
    loop.body = lags ? lagging_body() : body();
    add(out, std::move(loop));
    const Term count = tile::apply(ScalarOp::Maximum, {loop_.end, integer(0)});
    if (lags) {
      AwaitProducts all{0};
      for (const Statement& product : users_) all.results.push_back(as<Product>(product)->gemm.c.buffer);
      add(out, std::move(all));
      if (repeats) release_before(count, out);
    }
    if (turns_) add(out, Store{*turns_, {}, turn(count)});
    return out;
  }

 private:
  template <class Action>
  void add(Block& block, Action action) const {
    block.push_back({std::move(action), statement_.location});
  }

  void add_rings() {
    for (Group& group : groups_) {
      group.ring = static_cast<int>(draft_.rings.size());
      draft_.rings.push_back(
          {.stages = loop_.stages, .is_bulk = group.is_bulk, .is_released = group.is_bulk});
      for (const Copy& copy : group.copies) {
        int& stages = draft_.stages[copy.destination.buffer];
        stages = std::max(stages, loop_.stages);
      }
    }
  }

  // Whether a statement's own terms can be evaluated ahead of its iteration.
  bool is_known_early(const Statement& statement) const {
    const auto changes = [&](const Term& part) {
      if (part->kind == TermKind::Load) return draft_.may_change(buffer_of(part), loop_.body);
      return part->kind == TermKind::Variable && binds(loop_.body, variable_of(part));
    };
    return std::ranges::none_of(terms_of(statement),
                                [&](const Term& term) { return any_part(term, changes); });
  }

  bool can_start_early(Statements body, std::size_t position) const {
    const Region& target = as<Copy>(body[position])->destination;
    return is_whole(draft_.function, target) && !touches(body.first(position), target.buffer) &&
           !writes(body.subspan(position + 1), target.buffer) && is_known_early(body[position]) &&
           !Leftover(draft_.function, loop_.counter, target.buffer).is_used();
  }

  // A sparse loop's body is one branch. The iterations that skip it still take their turns.
  const Block& find_work() {
    const If* branch = loop_.body.size() == 1 ? as<If>(loop_.body.front()) : nullptr;
    if (branch == nullptr || !branch->otherwise.empty() || !is_known_early(loop_.body.front()))
      return loop_.body;
    wanted_ = branch->condition;
    return branch->then;
  }

  void take_copies() {
    const Block& work = find_work();
    std::vector<std::pair<Copy, bool>> early;
    for (std::size_t position = 0; position < work.size(); ++position) {
      const auto* copy = as<Copy>(work[position]);
      const Transfer transfer = copy != nullptr && draft_[copy->destination.buffer].scope == Scope::Shared
                                    ? plan_transfer(draft_, indices_, *copy)
                                    : Transfer{};
      const bool gains = transfer.by_tma() || (transfer.route == Route::Vectors && loop_.stages > 1);
      if (gains && can_start_early(work, position)) {
        early.emplace_back(*copy, transfer.by_tma());
      } else {
        users_.push_back(work[position]);
      }
    }
    if (users_.empty()) return;
    if (wanted_) users_ = {{If{wanted_, users_}, loop_.body.front().location}};
    for (const auto& [copy, is_bulk] : early)
      group_for(copy.destination.buffer, is_bulk).copies.push_back(copy);
  }

  // All that cp.async copies is awaited at one barrier, at the iteration's start.
  Group& group_for(BufferId tile, bool is_bulk) {
    Group wanted{is_bulk, 0, 0};
    bool is_used = false;
    for (std::size_t position = 0; is_bulk && position < users_.size(); ++position) {
      if (!touches(alone(users_[position]), tile)) continue;
      if (!std::exchange(is_used, true)) wanted.first_use = position;
      wanted.last_use = position;
    }
    const auto known = std::ranges::find_if(groups_, [&](const Group& group) {
      return group.is_bulk == is_bulk && group.first_use == wanted.first_use &&
             group.last_use == wanted.last_use;
    });
    return known != groups_.end() ? *known : groups_.emplace_back(std::move(wanted));
  }

  int lead() const { return std::max(loop_.stages - 1, 1); }
  Term now() const { return draft_.read(loop_.counter); }
  Term turn(const Term& iteration) const {
    return turns_ ? tile::apply(ScalarOp::Add, {draft_.load(*turns_), iteration}) : iteration;
  }

  Fetch fetch(const Group& group, const Term& iteration) const {
    return {.ring = group.ring,
            .turn = turn(iteration),
            .copies = group.copies,
            .condition = tile::apply(ScalarOp::Less, {iteration, loop_.end}),
            .counter = loop_.counter,
            .iteration = iteration,

            .wanted = wanted_};
  }

  Fetch fetch_ahead(const Group& group) const {
    Fetch ahead = fetch(group, plus(now(), lead()));
    ahead.follows_release = true;
    return ahead;
  }

  Await await(const Group& group) const {
    Await result{group.ring, turn(now()), {}};
    for (const Copy& copy : group.copies) result.tiles.push_back(copy.destination.buffer);
    return result;
  }

  bool is_loaded_by_threads(const Group& group) const {
    return any_statement(users_, [&](const Statement& user) {
      const auto* product = as<Product>(user);
      return std::ranges::any_of(own_accesses(user), [&](const Access& access) {
        const auto fills = [&](const Copy& copy) { return copy.destination.buffer == access.buffer; };
        const bool by_wgmma = product != nullptr && product->by_warpgroups && access.indices == nullptr;
        return !by_wgmma && std::ranges::any_of(group.copies, fills);
      });
    });
  }

  Block body() const {
    Block out;
    for (std::size_t position = 0; position < users_.size(); ++position) {
      for (const Group& group : groups_) {
        if (group.first_use != position) continue;
        if (group.is_bulk && loop_.stages > 1) add(out, fetch_ahead(group));
        add(out, await(group));
        if (!group.is_bulk) add(out, fetch_ahead(group));
      }
      out.push_back(users_[position]);
      for (const Group& group : groups_) {
        if (!group.is_bulk || group.last_use != position) continue;
        add(out, Release{group.ring, turn(now()), is_loaded_by_threads(group)});
        if (loop_.stages == 1) add(out, fetch_ahead(group));
      }
    }
    return out;
  }

  // Then nothing needs an iteration's results before the loop ends.
  bool only_multiplies() const {
    const auto reads_only_memory = [&](const Statement& statement) {
      const auto* product = as<Product>(statement);
      return product != nullptr && product->by_warpgroups && draft_.in_memory(product->gemm.a.buffer) &&
             !has_part(statement, TermKind::Load);
    };
    return loop_.stages > 1 && std::ranges::all_of(groups_, &Group::is_bulk) &&
           std::ranges::all_of(users_, reads_only_memory);
  }

  void release_before(const Term& iteration, Block& out) const {
    If any{tile::apply(ScalarOp::Greater, {iteration, integer(0)})};
    for (const Group& group : groups_) add(any.then, Release{group.ring, turn(plus(iteration, -1))});
    add(out, std::move(any));
  }

  // An iteration starts its products before it waits for those of the last, so the tensor cores never rest.
  Block lagging_body() const {
    Block out;
    for (const Group& group : groups_) add(out, await(group));
    for (const Statement& user : users_) {
      out.push_back(user);
      as<Product>(out.back())->is_awaited = false;
    }
    add(out, AwaitProducts{static_cast<int>(users_.size())});
    release_before(now(), out);
    for (const Group& group : groups_) add(out, fetch_ahead(group));
    return out;
  }

  Draft& draft_;
  Indices& indices_;
  const Statement& statement_;
  const For& loop_;
  Block users_;  // The body without the copies that start early.
  std::vector<Group> groups_;
  Term wanted_;                    // The condition of a sparse loop.
  std::optional<BufferId> turns_;  // Those of the loop's earlier runs.
};

void pipeline_in(Draft& draft, Indices& indices, Block& block, bool repeats) {
  for (auto statement = block.begin(); statement != block.end(); ++statement) {
    for (Block* inner : blocks_of(*statement))
      pipeline_in(draft, indices, *inner, repeats || is<For, While>(*statement));
    const auto* loop = as<For>(*statement);
    if (loop == nullptr || loop->kind != LoopKind::Pipelined) continue;
    const Block built = Pipeline(draft, indices, *statement).build(repeats);
    if (!built.empty())
      statement = block.insert(block.erase(statement), built.begin(), built.end()) + std::ssize(built) - 1;
  }
}

}  // namespace

void pipeline_loops(Draft& draft) {
  if (draft.function.is_specialised) return;  // Its stages are its author's.
  Indices indices(draft);
  pipeline_in(draft, indices, draft.function.body, false);
}

}  // namespace warpweld::tile
