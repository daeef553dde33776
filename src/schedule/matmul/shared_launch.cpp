// Products with a factor in common, as Q, K and V are, in one launch: the tiles of each fill the last wave of
// the one before, and the factor is still in L2.
#include <algorithm>

#include "base/text.h"
#include "schedule/matmul/cost.h"
#include "schedule/matmul/kernel.h"
#include "schedule/schedulers.h"

namespace warpweld {
namespace matmul {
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
    for (Problem& each : problems)
      each.tiling.stages = largest.stages, each.tiling.staging_bytes = largest.staging_bytes;
  }
  return launches;
}

Plan launches_apart(const std::vector<Schedule>& members) {
  return {"matmul", "a launch for each product", [members](std::vector<Buffer>& buffers) {
            std::vector<KernelSource> kernels;
            for (const Schedule& member : members)
              std::ranges::move(member.plans.back().lower(buffers), std::back_inserter(kernels));
            return kernels;
          }};
}

}  // namespace
}  // namespace matmul

std::optional<Schedule> schedule_matmuls(const std::vector<Segment>& segments,
                                         const std::vector<Schedule>& apart, const Target& target) {
  if (target.matmul == MatmulMode::Library) return {};
  const auto works = std::make_shared<std::vector<matmul::Work>>();
  for (const Segment& segment : segments) {
    std::variant<matmul::Work, Refusal> found = matmul::find_work(segment, target.facts);
    auto* work = std::get_if<matmul::Work>(&found);
    if (work == nullptr || work->reduction != matmul::Reduction::None) return {};
    works->push_back(std::move(*work));
  }

  std::vector<Plan> plans;
  for (const std::vector<matmul::Problem>& problems : matmul::list_launches(*works, target)) {
    const auto lower = [works, problems, target](std::vector<Buffer>& buffers) {
      return std::vector{matmul::emit_kernel(problems, target, buffers)};
    };
    plans.push_back({"matmul",
                     concat(describe(problems.front().tiling), ", for ", problems.size(), " products"), lower,
                     false, matmul::gemm_microseconds(problems, target)});
  }
  std::ranges::stable_sort(plans, {}, &Plan::microseconds);
  double microseconds_apart = 0;
  for (const Schedule& member : apart) microseconds_apart += member.plans.front().microseconds;
  if (plans.empty() || plans.front().microseconds >= microseconds_apart) return {};
  plans.resize(std::min(plans.size(), matmul::most_shared_tilings));
  plans.push_back(matmul::launches_apart(apart));
  return Schedule{std::move(plans), {}};
}

}  // namespace warpweld
