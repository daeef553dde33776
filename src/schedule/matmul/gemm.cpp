#include "schedule/matmul/gemm.h"

#include <algorithm>

#include "base/text.h"
#include "schedule/matmul/cost.h"
#include "schedule/matmul/shared_launch.h"
#include "schedule/matmul/skinny/plans.h"
#include "schedule/schedulers.h"

namespace warpweld::matmul {
namespace {

Plan one_after_another(std::vector<Plan> parts, std::string_view scheduler, std::string description) {
  double microseconds = 0;
  for (const Plan& part : parts) microseconds += part.microseconds;
  const auto lower = [parts = std::move(parts)](std::vector<Buffer>& buffers) {
    std::vector<KernelSource> kernels;
    for (const Plan& part : parts) std::ranges::move(part.lower(buffers), std::back_inserter(kernels));
    return kernels;
  };
  return {scheduler, std::move(description), lower, false, microseconds};
}

Plan plan_of_loop(const Segment& loop, const Target& target) {
  return {{},
          {},
          [=](std::vector<Buffer>& buffers) { return lower_follow_up(loop, target, buffers); },
          false,
          pass_microseconds(access_bytes(loop, target.facts), target.device)};
}

double microseconds_of(const std::vector<Schedule>& schedules) {
  double total = 0;
  for (const Schedule& schedule : schedules) total += schedule.plans.front().microseconds;
  return total;
}

}  // namespace

Schedule schedule_gemm(const Gemm& gemm, const Target& target) {
  Schedule result = schedule(gemm.segment, target);
  if (gemm.decoders.empty()) return result;
  std::vector<Plan> plans = skinny::list_plans({&gemm, 1}, nullptr, target);
  for (const Plan& plan : result.plans) {
    std::vector<Plan> parts;
    for (const Segment& decoder : gemm.decoders) parts.push_back(plan_of_loop(decoder, target));
    parts.push_back(plan);
    plans.push_back(
        one_after_another(std::move(parts), plan.scheduler, "weights stored first, " + plan.description));
  }
  result.plans = std::move(plans);
  return result;
}

std::optional<double> decoding_microseconds(const Gemm& gemm, const Target& target) {
  const std::vector<Plan> plans = skinny::list_plans({&gemm, 1}, nullptr, target);
  return plans.empty() ? std::nullopt : std::optional(plans.front().microseconds);
}

std::optional<Schedule> schedule_together(std::span<const Gemm> gemms, const std::vector<Schedule>& apart,
                                          const Target& target) {
  std::vector<Plan> plans = skinny::list_plans(gemms, nullptr, target);
  std::ranges::move(shared_tile_plans(gemms, target), std::back_inserter(plans));
  std::ranges::stable_sort(plans, {}, &Plan::microseconds);
  if (plans.empty() || plans.front().microseconds >= microseconds_of(apart)) return {};
  std::vector<Plan> safest;
  for (const Schedule& member : apart) safest.push_back(member.plans.back());
  plans.push_back(one_after_another(std::move(safest), "matmul", "a launch for each product"));
  return Schedule{std::move(plans), {}};
}

std::optional<Schedule> schedule_with_prologue(const Segment& producer, std::span<const Gemm> gemms,
                                               const std::vector<Schedule>& apart, const Target& target) {
  std::vector<Plan> plans = skinny::list_plans(gemms, &producer, target);
  if (plans.empty()) return {};
  const auto stored_first = [&](bool is_safest) {
    std::vector parts{plan_of_loop(producer, target)};
    for (const Schedule& member : apart)
      parts.push_back(is_safest ? member.plans.back() : member.plans.front());
    const Plan last = parts.back();
    return one_after_another(std::move(parts), last.scheduler, "rows stored first, " + last.description);
  };
  const Plan rival = stored_first(false);
  if (target.matmul == MatmulMode::Auto && plans.front().microseconds >= rival.microseconds) return {};
  plans.insert(plans.end(), {rival, stored_first(true)});
  return Schedule{std::move(plans), {}};
}

}  // namespace warpweld::matmul
