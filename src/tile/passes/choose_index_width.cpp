#include <algorithm>

#include "tile/passes/passes.h"

namespace warpweld::tile {
namespace {

using namespace statement;

bool has_wide_part(const Term& term) {
  return any_part(term, [](const Term& part) { return part->dtype == DType::Int64; });
}

bool has_wide_index(const Statement& statement) {
  if (is<For, Parallel, Copy, StartCopy, Reduce, CumulativeSum, Gemm, Call>(statement))
    return std::ranges::any_of(terms_of(statement), has_wide_part);
  if (const auto* fill = as<Fill>(statement))
    return has_wide_index({Copy{fill->destination, fill->destination}});
  return std::ranges::any_of(own_accesses(statement), [](const Access& access) {
    return access.indices != nullptr && std::ranges::any_of(*access.indices, has_wide_part);
  });
}

}  // namespace

void choose_index_width(Draft& draft) {
  const Function& function = draft.function;
  const auto is_large = [&](const Expr& e) {
    return !draft.facts.holds(within(e, -narrow_limit, narrow_limit));
  };
  const auto spans_far = [&](const Buffer& buffer) {
    Expr span = 0;
    for (std::size_t axis = 0; axis < buffer.strides.size(); ++axis)
      span += (buffer.shape[axis] - 1) * buffer.strides[axis];
    return is_large(span) || std::ranges::any_of(buffer.shape, is_large);
  };
  const auto has_large_size = [&](const Term& term) {
    return any_part(term,
                    [&](const Term& part) { return part->kind == TermKind::Size && is_large(part->size); });
  };
  const auto needs_width = [&](const Statement& statement) {
    return has_wide_index(statement) || std::ranges::any_of(terms_of(statement), has_large_size);
  };
  draft.has_vast_argument = std::ranges::any_of(function.buffers, spans_far);
  if (draft.has_vast_argument || any_statement(function.body, needs_width) ||
      std::ranges::any_of(function.grid, has_wide_part) ||
      std::ranges::any_of(function.grid, has_large_size)) {
    draft.index_dtype = DType::Int64;
  }
}

}  // namespace warpweld::tile
