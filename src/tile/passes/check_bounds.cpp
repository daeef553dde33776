// Only arguments are guarded. An access that is sure to leave a tile is an error; one that only might, the
// user's risk.
#include <algorithm>

#include "tile/indices.h"
#include "tile/passes/passes.h"
#include "tile/verify.h"

namespace warpweld::tile {
namespace {

using namespace statement;

// Then an index takes both its bounds, since counters are independent.
bool is_linear(const Expr& index) {
  return std::ranges::all_of(index.monomials(), [](const Monomial& monomial) {
    return monomial.factors.size() == 1 && monomial.factors.front()->kind == AtomKind::Variable;
  });
}

class BoundsChecker {
 public:
  explicit BoundsChecker(const Draft& draft) : draft_(draft), indices_(draft) {}

  void check(const Block& block) {
    for (const Statement& statement : block) {
      for (const Term& term : terms_of(statement)) check(term, statement.location);
      if (const auto* store = as<Store>(statement)) check(store->buffer, store->indices, statement.location);
      if (const auto* atomic = as<Atomic>(statement))
        check(atomic->buffer, atomic->indices, statement.location);
      for (const Pointer& pointer : pointers_of(statement))
        check(pointer.buffer, pointer.indices, statement.location);
      if (is<Specialised>(statement) || (is<For, Parallel>(statement) && runs_fully(statement)))
        check(*blocks_of(statement).front());
    }
  }

 private:
  bool runs_fully(const Statement& loop) {
    const std::vector<Term> extents =
        is<For>(loop) ? std::vector{as<For>(loop)->end} : as<Parallel>(loop)->extents;
    return !jumps_out(*blocks_of(loop).front()) && std::ranges::all_of(extents, [&](const Term& extent) {
      return indices_.of(extent).as_constant() > 0;
    });
  }

  void check(const Term& term, const Location& location) {
    for (const Term& operand : std::span(term->operands).first(is_lazy(term) ? 1 : term->operands.size()))
      check(operand, location);
    if (term->kind == TermKind::Load) check(buffer_of(term), term->operands, location);
  }

  void check(BufferId id, const std::vector<Term>& point, const Location& location) {
    const Buffer& buffer = draft_[id];
    for (std::size_t axis = 0; buffer.scope != Scope::Global && axis < point.size(); ++axis) {
      const Expr index = indices_.of(point[axis]);
      if (!is_linear(index)) continue;
      verify_index(buffer, axis, -fixed_highest(-index).value_or(0), location);
      verify_index(buffer, axis, fixed_highest(index).value_or(0), location);
    }
  }

  const Draft& draft_;
  Indices indices_;
};

}  // namespace

void check_bounds(Draft& draft) { BoundsChecker(draft).check(draft.function.body); }

}  // namespace warpweld::tile
