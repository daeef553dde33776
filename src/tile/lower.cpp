#include "tile/lower.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "tile/emit/kernel.h"
#include "tile/invariants.h"
#include "tile/passes/passes.h"
#include "tile/print.h"
#include "tile/verify.h"

namespace warpweld::tile {
namespace {

struct Pass {
  std::string_view name;
  void (*run)(Draft&);
};

constexpr Pass passes[] = {
    {"normalise", normalise},
    {"expand_private_copies", expand_private_copies},
    {"choose_index_width", choose_index_width},  // Before any pass that asks about an index.
    {"wrap_negative_indices", wrap_negative_indices},
    {"settle_started_copies", settle_started_copies},
    {"recognise_copies", recognise_copies},
    {"choose_products", choose_products},
    {"pipeline_loops", pipeline_loops},  // After the products, which decide how a stage is released.
    {"stage_results", stage_results},
    {"use_tma", use_tma},
    {"expand_tile_operations", expand_tile_operations},
    {"arrange_arguments", arrange_arguments},
    {"check_bounds", check_bounds},
    {"infer_layouts", infer_layouts},
    {"open_branches", open_branches},
    {"single_out_effects", single_out_effects},
    {"place_shared_buffers", place_shared_buffers},
    {"insert_barriers", insert_barriers},  // Last, since tiles that share memory conflict.
};

void run_passes(Draft& draft, const Dump& dump) {
  dump.write("input.txt", [&] { return to_string(draft); });
  for (const Pass& pass : passes) {
    pass.run(draft);
    dump.write(concat(pass.name, ".txt"), [&] { return to_string(draft); });
    if (const auto flaw = find_flaw(draft))
      throw InternalError(concat(pass.name, " broke the kernel '", draft.function.name, "': ", *flaw));
  }
}

}  // namespace

KernelSource lower(const Function& function, const Device& device, Facts& facts,
                   const std::vector<bool>& is_restrict, const Dump& dump) {
  verify(function);
  const auto lower_with = [&](DType least_index_dtype) {
    Draft draft{.function = function,
                .device = device,
                .facts = facts,
                .is_restrict = is_restrict,
                .uses = buffer_uses(function),
                .index_dtype = least_index_dtype};
    draft.is_restrict.resize(function.buffers.size());
    run_passes(draft, dump);
    KernelSource kernel = emit_kernel(draft);
    dump.write(kernel.name + ".cu", [&] { return kernel.source; });
    return kernel;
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
