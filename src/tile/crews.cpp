#include "tile/crews.h"

#include <algorithm>
#include <map>

#include "base/device.h"
#include "tile/divergence.h"
#include "tile/matrix_layouts.h"

namespace warpweld::tile {
namespace {

using namespace statement;

constexpr int warpgroup_threads = warpgroup_warps * warp_size;

// None unless they are whole warpgroups that lie side by side.
std::optional<Crew> crew_of(const std::vector<int>& threads) {
  if (threads.empty()) return Crew{};
  const Crew crew{threads.front(), static_cast<int>(threads.size())};
  const bool is_whole = crew.first % warpgroup_threads == 0 && crew.count % warpgroup_threads == 0;
  return is_whole && threads.back() - crew.first + 1 == crew.count ? std::optional(crew) : std::nullopt;
}

class CrewFinder {
 public:
  explicit CrewFinder(const Function& function) : threads_(function.threads), divergence_(function) {}

  // For a block that all of `crew` run.
  Block specialise(const Block& block, Crew crew) {
    Block out;
    for (Statement statement : block) {
      if (const auto* let = as<Let>(statement)) define(*let, crew);
      if (const auto crews = split(statement, crew)) {
        add_arms(*as<If>(statement), *crews, statement.location, out);
        continue;
      }
      if (!is<Parallel>(statement)) {
        for (Block* inner : blocks_of(statement)) *inner = specialise(*inner, crew);
      }
      out.push_back(std::move(statement));
    }
    return out;
  }

 private:
  // None unless the term is a function of the thread's index alone.
  std::optional<std::int64_t> value_in(const Term& term, int thread) const {
    const OtherTerms leaf = [&](const Term& part) -> std::optional<Expr> {
      if (part->kind == TermKind::ThreadIndex) {
        const int stride = part->id == 0 ? 1 : part->id == 1 ? threads_[0] : threads_[0] * threads_[1];
        return thread / stride % threads_[part->id];
      }
      const auto known =
          part->kind == TermKind::Variable ? values_.find({variable_of(part), thread}) : values_.end();
      return known == values_.end() ? std::nullopt : std::optional<Expr>(known->second);
    };
    const std::optional<Expr> value = as_expr(term, leaf);
    return value ? value->as_constant() : std::nullopt;
  }

  void define(const Let& let, Crew crew) {
    for (int thread = crew.first; thread < crew.first + crew.count; ++thread) {
      const std::optional<std::int64_t> value = value_in(let.value, thread);
      if (!value) return;
      values_[{let.variable, thread}] = *value;
    }
  }

  using Arms = std::array<std::optional<Crew>, 2>;

  // An arm whose threads are no crew stays a branch.
  void add_arms(const If& branch, const Arms& crews, const Location& location, Block& out) {
    for (const bool is_taken : {true, false}) {
      const Block& body = is_taken ? branch.then : branch.otherwise;
      const std::optional<Crew> crew = crews[is_taken ? 0 : 1];
      if (body.empty() || crew == Crew{}) continue;
      if (crew) {
        out.push_back({Specialised{*crew, specialise(body, *crew)}, location});
      } else {
        out.push_back({is_taken ? If{branch.condition, body} : If{branch.condition, {}, body}, location});
      }
    }
  }

  // The crews that take a branch's two arms, if either has one.
  std::optional<Arms> split(const Statement& statement, Crew crew) const {
    const auto* branch = as<If>(statement);
    if (branch == nullptr || !divergence_.varies(statement) || jumps_out(alone(statement))) return {};
    std::vector<int> taking, skipping;
    for (int thread = crew.first; thread < crew.first + crew.count; ++thread) {
      const std::optional<std::int64_t> holds = value_in(branch->condition, thread);
      if (!holds) return {};
      (*holds != 0 ? taking : skipping).push_back(thread);
    }
    const Arms crews = {crew_of(taking), crew_of(skipping)};
    return crews[0] || crews[1] ? std::optional(crews) : std::nullopt;
  }

  std::array<int, 3> threads_;
  Divergence divergence_;
  std::map<std::pair<VariableId, int>, std::int64_t> values_;  // By variable and thread.
};

}  // namespace

Function with_crews(Function function) {
  if (function.is_specialised)
    function.body = CrewFinder(function).specialise(function.body, function.whole_block());
  return function;
}

}  // namespace warpweld::tile
