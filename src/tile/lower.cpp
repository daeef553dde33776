#include "tile/lower.h"

#include <algorithm>

#include "tile/passes.h"
#include "tile/terms.h"

namespace warpweld::tile {
namespace {

// Leaves room for the tiles that hang over a tensor's end.
constexpr std::int64_t narrow_limit = (std::int64_t{1} << 31) - (1 << 24);

// clang-format off
constexpr void (*passes[])(Draft&) = {
    normalise,
    expand_private_copies,
    choose_index_width,
    recognise_copies,
    choose_products,
    pipeline_loops,
    stage_results,
    use_copy_engine,
    expand_tile_operations,
    check_bounds,
    infer_layouts,
    open_branches,
    single_out_effects,
    place_shared_buffers,
    insert_barriers,
};
// clang-format on

bool has_wide_part(const Term& term) {
  return any_part(term, [](const Term& part) { return part->dtype == DType::Int64; });
}

bool has_wide_index(const Statement& statement) {
  using namespace statement;
  if (is<For, Parallel, Copy, Reduce, CumulativeSum, Gemm>(statement))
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

std::vector<Use> buffer_uses(const Function& function) {
  std::vector<Use> uses(function.buffers.size());
  for (const Access& access : accesses(function.body)) {
    Use& use = uses[index_of(access.buffer)];
    use = std::max(use, access.writes() ? Use::Written : Use::Read);
  }
  return uses;
}

KernelSource lower(const Function& function, const Device& device, Facts& facts,
                   const std::vector<bool>& is_restrict) {
  verify(function);
  const auto lower_with = [&](DType least_index_dtype) {
    Draft draft{function, device, facts, is_restrict, buffer_uses(function), least_index_dtype};
    draft.is_restrict.resize(function.buffers.size());
    for (const auto pass : passes) pass(draft);
    return emit_kernel(draft);
  };
  // An offset far outside its tensor is never used, but the host computes its parts all the same.
  const auto overflows = [&](const Argument& argument) {
    const auto* integer = std::get_if<argument::Integer>(&argument);
    return integer != nullptr && integer->dtype == DType::Int32 &&
           !facts.holds(within(integer->value, -(std::int64_t{1} << 31), std::int64_t{1} << 31));
  };
  KernelSource kernel = lower_with(DType::Int32);
  return std::ranges::any_of(kernel.arguments, overflows) ? lower_with(DType::Int64) : std::move(kernel);
}

}  // namespace warpweld::tile
