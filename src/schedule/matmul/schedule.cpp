// The scheduler for segments with matrix products: lists tilings, and ranks them and cuBLASLt by their cost.
#include <algorithm>

#include "schedule/matmul/library.h"
#include "schedule/matmul/skinny/plans.h"
#include "schedule/matmul/tiled_plans.h"
#include "schedule/schedulers.h"

namespace warpweld {
namespace matmul {
namespace {

Verdict tile(const Segment& segment, const Target& target) {
  std::variant<Work, Refusal> found = find_work(segment, target.facts);
  if (auto* refusal = std::get_if<Refusal>(&found)) return std::move(*refusal);
  std::vector<Plan> plans = tiled_plans(std::get<Work>(std::move(found)), target);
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
