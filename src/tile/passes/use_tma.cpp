// A load starts where its copy stood, and is awaited only before the first statement that needs its tile.
#include <algorithm>

#include "tile/passes/passes.h"
#include "tile/transfers.h"

namespace warpweld::tile {
namespace {

using namespace statement;

class TmaCopies {
 public:
  explicit TmaCopies(Draft& draft) : draft_(draft), indices_(draft) {}

  // `repeats` is set inside a loop.
  Block replace_in(const Block& block, bool repeats) {
    Block out;
    std::vector<Underway> underway;
    for (Statement statement : block) {
      for (Block* inner : blocks_of(statement))
        *inner = replace_in(*inner, repeats || is<For, While>(statement));
      std::erase_if(underway, [&](const Underway& copies) {
        const bool is_due = jumps_out(alone(statement)) || tells_others(statement) ||
                            std::ranges::any_of(copies.await.tiles, [&](BufferId tile) {
                              return touches(alone(statement), tile);
                            });
        if (is_due) finish(copies, out);
        return is_due;
      });
      const auto* copy = as<Copy>(statement);
      if (copy == nullptr || !plan_transfer(draft_, indices_, *copy).by_tma()) {
        out.push_back(std::move(statement));
      } else if (draft_[copy->source.buffer].scope == Scope::Shared) {
        out.push_back({Send{*copy, repeats}, statement.location});
      } else {
        // Neighbouring copies share a barrier.
        if (underway.empty() || underway.back().position + 1 != out.size())
          underway.push_back(start(statement.location, repeats, out));
        as<Fetch>(out.back())->copies.push_back(*copy);
        underway.back().await.tiles.push_back(copy->destination.buffer);
      }
    }
    for (const Underway& copies : underway) finish(copies, out);
    return out;
  }

 private:
  // Whether other crews may take the statement to mean that the copies before it are done.
  bool tells_others(const Statement& statement) const {
    return draft_.function.is_specialised && contains<Arrive, Synchronize, Specialised>(alone(statement));
  }

  struct Underway {
    std::size_t position;  // Of the Fetch.
    Await await;
    std::optional<BufferId> turns;  // Counts them, in a loop.
    Location location;
  };

  Underway start(const Location& location, bool repeats, Block& out) {
    const int ring = static_cast<int>(draft_.rings.size());
    draft_.rings.emplace_back();
    std::optional<BufferId> turns;
    if (repeats) turns = draft_.add_buffer("turns", Scope::Local, DType::Int32, {}, location);
    const Term turn = turns ? draft_.load(*turns) : integer(0);
    out.push_back({Fetch{ring, turn, {}}, location});
    return {out.size() - 1, {ring, turn, {}}, turns, location};
  }

  static void finish(const Underway& copies, Block& out) {
    out.push_back({copies.await, copies.location});
    if (copies.turns)
      out.push_back({Store{*copies.turns, {}, tile::apply(ScalarOp::Add, {copies.await.turn, integer(1)})},
                     copies.location});
  }

  Draft& draft_;
  Indices indices_;
};

}  // namespace

void use_tma(Draft& draft) { draft.function.body = TmaCopies(draft).replace_in(draft.function.body, false); }

}  // namespace warpweld::tile
