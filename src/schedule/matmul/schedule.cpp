// The scheduler for segments with matrix products: lists tilings, and ranks them and cuBLASLt by their cost.
#include <algorithm>

#include "schedule/matmul/cost.h"
#include "schedule/matmul/follow_up.h"
#include "schedule/matmul/kernel.h"
#include "schedule/matmul/library.h"
#include "schedule/matmul/skinny/plans.h"

namespace warpweld {
namespace matmul {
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
  std::vector kernels{emit_kernel({{parts ? &parts->gemm : &work, tiling}}, target, buffers)};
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

std::vector<Plan> generated_plans(const std::shared_ptr<const Work>& work, const Target& target) {
  std::vector<std::pair<double, Tiling>> ranked;
  for (const Tiling& tiling : list_tilings(*work, target))
    ranked.emplace_back(gemm_microseconds({{work.get(), tiling}}, target), tiling);
  std::ranges::stable_sort(ranked, {}, &std::pair<double, Tiling>::first);

  std::vector<Plan> plans;
  bool has_mma_sync = false;
  for (const auto& [microseconds, tiling] : ranked) {
    // The last needs the least of the device.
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

Verdict tile(const Segment& segment, const Target& target) {
  std::variant<Work, Refusal> found = find_work(segment, target.facts);
  if (auto* refusal = std::get_if<Refusal>(&found)) return std::move(*refusal);
  std::vector<Plan> plans =
      generated_plans(std::make_shared<const Work>(std::get<Work>(std::move(found))), target);
  if (plans.empty()) return Refusal{"no tile of it fits a block"};
  return plans;
}

Verdict generate(const Segment& segment, const Target& target) {
  if (target.matmul == MatmulMode::Library) return Refusal{"the option 'matmul' is 'library'"};
  Verdict tiled = tile(segment, target);
  const Gemm gemm{segment};
  std::vector<Plan> plans = skinny::list_plans({&gemm, 1}, nullptr, target);
  if (plans.empty()) return tiled;
  if (auto* others = std::get_if<std::vector<Plan>>(&tiled)) {
    const Plan safest = others->back();
    plans.insert(plans.end(), others->begin(), others->end());
    std::ranges::stable_sort(plans, {}, &Plan::microseconds);
    plans.erase(std::ranges::find(plans, safest.description, &Plan::description) + 1, plans.end());
  }
  return plans;
}

}  // namespace
}  // namespace matmul

Schedule schedule_matmul(const SharedSegment& segment, const Target& target) {
  Schedule result;
  Verdict verdict = matmul::generate(*segment, target);
  if (auto* refusal = std::get_if<Refusal>(&verdict)) {
    result.refusals.emplace_back("matmul", std::move(refusal->reason));
  } else {
    result.plans = std::get<std::vector<Plan>>(std::move(verdict));
  }
  if (target.matmul == MatmulMode::Generated && !result.plans.empty()) return result;

  if (std::optional<Plan> library = matmul::library_plan(segment, target)) {
    // `autotune` times the first few plans, so this one stands among them.
    const bool is_best = result.plans.empty() || library->microseconds <= result.plans.front().microseconds;
    result.plans.insert(
        result.plans.begin() + (is_best ? 0 : std::min<std::ptrdiff_t>(3, std::ssize(result.plans))),
        *std::move(library));
  }
  return result;
}

}  // namespace warpweld
