#include "schedule/matmul/tiled_plans.h"

#include <algorithm>

#include "schedule/matmul/checks.h"
#include "schedule/matmul/cost.h"
#include "schedule/matmul/follow_up.h"
#include "schedule/matmul/kernel.h"
#include "schedule/schedulers.h"

namespace warpweld::matmul {
namespace {

constexpr std::size_t most_tilings = 6;

std::optional<Cut> cut(const Work& work, const Tiling& tiling, std::vector<Buffer>& buffers,
                       const Facts& facts) {
  if (tiling.splits > 1) return cut_at_splits(work, tiling.splits, buffers, facts);
  if (work.reduction != Reduction::None) return cut_at_reduction(work, tiling, buffers, facts);
  return {};
}

std::vector<KernelSource> lower(const Work& work, const Tiling& tiling, const Target& target,
                                std::vector<Buffer>& buffers) {
  const std::optional<Cut> parts = cut(work, tiling, buffers, target.facts);
  std::vector<KernelSource> kernels;
  for (const Segment& checks : work.checks)
    std::ranges::move(lower_checks(checks, target, buffers), std::back_inserter(kernels));
  kernels.push_back(emit_kernel({{parts ? &parts->gemm : &work, tiling}}, target, buffers));
  if (parts)
    std::ranges::move(lower_follow_up(parts->follow_up, target, buffers), std::back_inserter(kernels));
  return kernels;
}

// Some scheduler takes any follow-up but one that reduces.
bool can_be_finished(const Work& work, const Tiling& tiling, const Target& target) {
  if (work.reduction == Reduction::None) return true;
  std::vector<Buffer> workspaces;
  return !schedule(cut(work, tiling, workspaces, target.facts)->follow_up, target).plans.empty();
}

}  // namespace

std::vector<Plan> tiled_plans(Work own, const Target& target) {
  const auto work = std::make_shared<const Work>(std::move(own));
  std::vector<std::pair<double, Tiling>> ranked;
  for (const Tiling& tiling : list_tilings(*work, target))
    ranked.emplace_back(gemm_microseconds({{work.get(), tiling}}, target), tiling);
  std::ranges::stable_sort(ranked, {}, &std::pair<double, Tiling>::first);

  std::vector<Plan> plans;
  bool has_mma_sync = false;
  for (const auto& [microseconds, tiling] : ranked) {
    const bool is_wanted = plans.size() < most_tilings || (!has_mma_sync && !tiling.uses_wgmma());
    if (!is_wanted || !can_be_finished(*work, tiling, target)) continue;
    has_mma_sync |= !tiling.uses_wgmma();
    plans.push_back(
        {"matmul", describe(tiling),
         [=, tiling = tiling](std::vector<Buffer>& buffers) { return lower(*work, tiling, target, buffers); },
         false, microseconds});
  }
  return plans;
}

}  // namespace warpweld::matmul
