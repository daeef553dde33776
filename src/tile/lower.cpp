#include "tile/lower.h"

#include <algorithm>

#include "tile/emit/kernel.h"
#include "tile/passes/passes.h"
#include "tile/verify.h"

namespace warpweld::tile {
namespace {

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
    arrange_arguments,
    check_bounds,
    infer_layouts,
    open_branches,
    single_out_effects,
    place_shared_buffers,
    insert_barriers,
};
// clang-format on

}  // namespace

KernelSource lower(const Function& function, const Device& device, Facts& facts,
                   const std::vector<bool>& is_restrict) {
  verify(function);
  const auto lower_with = [&](DType least_index_dtype) {
    Draft draft{.function = function,
                .device = device,
                .facts = facts,
                .is_restrict = is_restrict,
                .uses = buffer_uses(function),
                .index_dtype = least_index_dtype};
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
