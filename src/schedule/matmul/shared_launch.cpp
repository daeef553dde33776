#include "schedule/matmul/shared_launch.h"

#include <algorithm>

#include "base/text.h"
#include "schedule/matmul/cost.h"
#include "schedule/matmul/kernel.h"

namespace warpweld::matmul {
namespace {

constexpr std::size_t most_shared_tilings = 4;

bool have_same_tiles(const Tiling& a, const Tiling& b) {
  return std::tie(a.skeleton, a.rows, a.columns, a.cluster, a.splits) ==
         std::tie(b.skeleton, b.rows, b.columns, b.cluster, b.splits);
}

// For each way to cut all the works into the same tiles, and lay out shared memory for all.
std::vector<std::vector<Problem>> list_launches(const std::vector<Work>& works, const Target& target) {
  std::vector<std::vector<Problem>> launches;
  for (const Work& work : works) {
    for (const Tiling& tiling : list_tilings(work, target)) {
      const auto found = std::ranges::find_if(
          launches, [&](const auto& each) { return have_same_tiles(each.front().tiling, tiling); });
      if (tiling.splits == 1)
        (found != launches.end() ? *found : launches.emplace_back()).push_back({&work, tiling});
    }
  }
  std::erase_if(launches, [&](const auto& problems) { return problems.size() < works.size(); });
  for (std::vector<Problem>& problems : launches) {
    const Tiling largest =
        std::ranges::max(problems, {}, [](const Problem& each) { return each.tiling.staging_bytes; }).tiling;
    for (Problem& each : problems) {
      each.tiling.stages = largest.stages, each.tiling.staging_bytes = largest.staging_bytes;
      each.tiling.deals = false;  // A dealer counts the units of one problem.
    }
  }
  return launches;
}

}  // namespace

std::vector<Plan> shared_tile_plans(std::span<const Gemm> gemms, const Target& target) {
  if (target.matmul == MatmulMode::Library) return {};
  const auto works = std::make_shared<std::vector<Work>>();
  for (const Gemm& gemm : gemms) {
    std::variant<Work, Refusal> found = find_work(gemm.segment, target.facts);
    auto* work = std::get_if<Work>(&found);
    if (work == nullptr || work->reduction != Reduction::None || work->gather() != nullptr ||
        !work->checks.empty() || !gemm.decoders.empty())
      return {};
    works->push_back(std::move(*work));
  }

  std::vector<Plan> plans;
  for (const std::vector<Problem>& problems : list_launches(*works, target)) {
    const auto lower = [works, problems, target](std::vector<Buffer>& buffers) {
      return std::vector{emit_kernel(problems, target, buffers)};
    };
    plans.push_back({"matmul",
                     concat(describe(problems.front().tiling), ", for ", problems.size(), " products"), lower,
                     false, gemm_microseconds(problems, target)});
  }
  std::ranges::stable_sort(plans, {}, &Plan::microseconds);
  plans.resize(std::min(plans.size(), most_shared_tilings));
  return plans;
}

}  // namespace warpweld::matmul
