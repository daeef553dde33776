// An index of unknown sign stays as it is: padded windows count on reading zeros before a tensor's start.
#include "base/overloaded.h"
#include "tile/indices.h"
#include "tile/passes/passes.h"

namespace warpweld::tile {
namespace {

using namespace statement;

class Wrapper {
 public:
  explicit Wrapper(const Draft& draft) : draft_(draft), indices_(draft) {}

  void wrap(Statement& statement) {
    for (Term* term : terms_of(statement)) {
      *term = transform(*term, [&](const Term& part) {
        if (part->kind != TermKind::Load) return part;
        std::vector<Term> point = part->operands;
        wrap(buffer_of(part), point);
        return with_operands(part, std::move(point));
      });
    }
    std::visit(Overloaded{
                   [&](Store& s) { wrap(s.buffer, s.indices); },
                   [&](Atomic& s) { wrap(s.buffer, s.indices); },
                   [&](Copy& s) { wrap({&s.source, &s.destination}); },
                   [&](StartCopy& s) { wrap({&s.copy.source, &s.copy.destination}); },
                   [&](Fill& s) { wrap({&s.destination}); },
                   [&](Reduce& s) { wrap({&s.source, &s.destination}); },
                   [&](CumulativeSum& s) { wrap({&s.source, &s.destination}); },
                   [&](Gemm& s) { wrap({&s.a, &s.b, &s.c}); },
                   [&](Call& s) {
                     for (auto& argument : s.arguments) {
                       if (auto* pointer = std::get_if<Pointer>(&argument))
                         wrap(pointer->buffer, pointer->indices);
                     }
                   },
                   [](auto&) {},
               },
               statement.action);
  }

 private:
  bool is_negative(const Term& index) {
    const std::optional<Expr> most = highest(indices_.of(index));
    return most && provably_nonnegative(-1 - *most);
  }

  Term from_end(BufferId buffer, std::size_t axis, const Term& index) const {
    const Term extent = size(draft_[buffer].shape[axis], draft_.index_dtype);
    return tile::apply(ScalarOp::Add, {index, extent});
  }

  void wrap(BufferId buffer, std::vector<Term>& point) {
    for (std::size_t axis = 0; axis < point.size(); ++axis) {
      if (is_negative(point[axis])) point[axis] = from_end(buffer, axis, point[axis]);
    }
  }

  // A slice that crosses zero starts before the buffer.
  void wrap(std::initializer_list<Region*> regions) {
    for (Region* region : regions) {
      for (std::size_t axis = 0; axis < region->slices.size(); ++axis) {
        auto& [begin, end] = region->slices[axis];
        if (!is_negative(begin) || (end && !is_negative(tile::apply(ScalarOp::Sub, {end, integer(1)}))))
          continue;
        begin = from_end(region->buffer, axis, begin);
        if (end) end = from_end(region->buffer, axis, end);
      }
    }
  }

  const Draft& draft_;
  Indices indices_;
};

}  // namespace

void wrap_negative_indices(Draft& draft) {
  if (!draft.function.rules.wraps_negative_indices) return;
  Wrapper wrapper(draft);
  edit_statements(draft.function.body, [&](Statement& statement) { wrapper.wrap(statement); });
}

}  // namespace warpweld::tile
