#include "schedule/matmul/skinny/plans.h"

#include <algorithm>

#include "schedule/matmul/follow_up.h"
#include "schedule/matmul/skinny/cost.h"
#include "schedule/matmul/skinny/kernel.h"
#include "schedule/schedulers.h"

namespace warpweld::matmul::skinny {
namespace {

constexpr std::size_t most_plans = 3;

std::vector<KernelSource> lower(const std::vector<Work>& works, const Tiling& tiling, const Target& target,
                                std::vector<Buffer>& buffers) {
  if (tiling.splits == 1) return emit_kernels(works, tiling, target, buffers);
  Work split = works.front();
  Cut cut = cut_at_splits(split, tiling.splits, buffers, target.facts);
  static_cast<matmul::Work&>(split) = std::move(cut.gemm);
  std::vector<KernelSource> kernels = emit_kernels({&split, 1}, tiling, target, buffers);
  std::ranges::move(lower_follow_up(cut.follow_up, target, buffers), std::back_inserter(kernels));
  return kernels;
}

// One prologue serves all, so they must number its rows alike.
bool take_same_rows(const Work& a, const Work& b) {
  return !a.prologue || (a.prologue->extents == b.prologue.value().extents &&
                         a.prologue->stores.front().offset == b.prologue.value().stores.front().offset);
}

}  // namespace

std::vector<Plan> list_plans(std::span<const Gemm> gemms, const Segment* producer, const Target& target) {
  if (target.matmul == MatmulMode::Library) return {};
  const auto works = std::make_shared<std::vector<Work>>();
  for (const Gemm& gemm : gemms) {
    std::optional<Work> work = find_work(gemm, producer, target.facts);
    if (!work || (!works->empty() && !take_same_rows(*work, works->front()))) return {};
    works->push_back(*std::move(work));
  }
  std::vector<Plan> plans;
  for (const Tiling& tiling : list_tilings(*works, target)) {
    plans.push_back(
        {"matmul",
         concat(describe(tiling), gemms.size() > 1 ? concat(", for ", gemms.size(), " products") : ""),
         [=](std::vector<Buffer>& buffers) { return lower(*works, tiling, target, buffers); }, false,
         microseconds(*works, tiling, target)});
  }
  std::ranges::stable_sort(plans, {}, &Plan::microseconds);
  plans.resize(std::min(plans.size(), most_plans));
  return plans;
}

}  // namespace warpweld::matmul::skinny
