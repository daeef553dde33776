#include <algorithm>

#include "tile/indices.h"
#include "tile/passes/passes.h"

namespace warpweld::tile {
namespace {

using namespace statement;

class Arranger {
 public:
  explicit Arranger(const Draft& draft) : draft_(draft), indices_(draft) {}

  void arrange(Statement& statement) const {
    for (Term* term : terms_of(statement)) {
      *term = transform(*term, [&](const Term& part) {
        if (part->kind != TermKind::Load || draft_.function.arrangement_of(buffer_of(part)) == nullptr)
          return part;
        return draft_.load(buffer_of(part), place_of(buffer_of(part), part->operands));
      });
    }
    if (auto* store = as<Store>(statement)) store->indices = place_of(store->buffer, store->indices);
    if (auto* atomic = as<Atomic>(statement)) atomic->indices = place_of(atomic->buffer, atomic->indices);
    if (auto* call = as<Call>(statement)) {
      for (auto& argument : call->arguments) {
        if (auto* pointer = std::get_if<Pointer>(&argument))
          pointer->indices = place_of(pointer->buffer, pointer->indices);
      }
    }
  }

 private:
  // A point outside the argument stays outside.
  std::vector<Term> place_of(BufferId buffer, const std::vector<Term>& point) const {
    using enum ScalarOp;
    const Arrangement* arrangement = draft_.function.arrangement_of(buffer);
    if (arrangement == nullptr) return point;
    std::vector<Term> place;
    for (const Term& index : arrangement->place) {
      place.push_back(transform(index, [&](const Term& part) {
        if (part->kind != TermKind::Variable) return part;
        const auto axis =
            std::ranges::find(arrangement->point, variable_of(part)) - arrangement->point.begin();
        return cast(point[static_cast<std::size_t>(axis)], part->dtype);
      }));
    }
    for (std::size_t axis = 0; axis < point.size(); ++axis) {
      const Expr& extent = draft_[buffer].shape[axis];
      if (const auto known = indices_.exactly(point[axis]); known && within(*known, 0, extent) == 1) continue;
      const Term inside =
          tile::apply(And, {tile::apply(GreaterEqual, {point[axis], integer(0)}),
                            tile::apply(Less, {point[axis], size(extent, draft_.index_dtype)})});
      place.front() = tile::apply(Where, {inside, place.front(), integer(-1)});
    }
    return place;
  }

  const Draft& draft_;
  Indices indices_;
};

}  // namespace

void arrange_arguments(Draft& draft) {
  if (draft.function.arrangements.empty()) return;
  const Arranger arranger(draft);
  edit_statements(draft.function.body, [&](Statement& statement) { arranger.arrange(statement); });
}

}  // namespace warpweld::tile
