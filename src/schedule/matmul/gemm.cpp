#include "schedule/matmul/gemm.h"

#include <algorithm>

#include "base/text.h"
#include "schedule/access.h"
#include "schedule/matmul/cost.h"
#include "schedule/matmul/prologue.h"
#include "schedule/matmul/shared_launch.h"
#include "schedule/matmul/skinny/plans.h"
#include "schedule/matmul/tiled_plans.h"
#include "schedule/schedulers.h"

namespace warpweld::matmul {
namespace {

constexpr std::size_t most_prologue_plans = 4;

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

Segment slice_of(const Segment& segment, int along, std::int64_t first, std::int64_t count,
                 const Facts& facts) {
  Shape extents = segment.extents;
  extents[along] = count;
  std::vector<Expr> point = coordinates(extents);
  point[along] += first;
  return normalize(remap(segment, extents, point), facts);
}

// The model is fitted to these. Unpacking int8 weights, with a transposed result, takes twice its estimate.
bool is_modelled(const Work& work) {
  const Segment& loop = work.producer.value().segment;
  const auto is_other_dtype = [&](TermId id) {
    return is_major(loop, id) && !is_narrow_float(loop[id].dtype);
  };
  return work.width > 1 && std::ranges::none_of(loop.find<term::Load>(), is_other_dtype);
}

// A pass over a large factor leaves the tensor cores idle. As a prologue it feeds them one column of tiles
// meanwhile, and an ordinary GEMM computes the other columns from what it has stored.
std::vector<Plan> tiled_prologue_plans(const Segment& producer, bool is_shared, const Gemm& gemm,
                                       const Target& target) {
  Facts& facts = target.facts;
  if (target.matmul == MatmulMode::Library || !target.device.has_wgmma || !gemm.decoders.empty() ||
      !facts.is_large(bytes_stored(producer), target.device.l2_bytes))
    return {};
  const Segment& segment = gemm.segment;
  const std::optional<Work> whole = with_producer(segment, producer, is_shared, facts);
  if (!whole || (target.matmul == MatmulMode::Auto && !is_modelled(*whole))) return {};
  std::vector<Plan> plans = tiled_plans(*whole, target);

  const Side& columns = whole->geometry.columns;
  const bool can_be_cut = columns.axes.size() == 1 && segment.whole_stores() == segment.stores.size();
  const std::int64_t count = can_be_cut ? columns.extent().as_constant().value_or(0) : 0;
  for (const int first : {256, 128}) {
    if (count <= first) continue;
    const int along = columns.axes.front();
    std::optional<Work> head =
        with_producer(slice_of(segment, along, 0, first, facts), producer, true, facts);
    const Schedule rest = schedule(slice_of(segment, along, first, count - first, facts), target);
    if (!head || rest.plans.empty()) continue;
    for (const Plan& plan : tiled_plans(*std::move(head), target)) {
      plans.push_back(one_after_another(
          {plan, rest.plans.front()}, plan.scheduler,
          concat(plan.description, ", for ", first, " columns, then ", rest.plans.front().description)));
    }
  }
  std::ranges::stable_sort(plans, {}, &Plan::microseconds);
  plans.resize(std::min(plans.size(), most_prologue_plans));
  return plans;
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

std::optional<Schedule> schedule_with_prologue(const Segment& producer, bool is_shared,
                                               std::span<const Gemm> gemms,
                                               const std::vector<Schedule>& apart, const Target& target) {
  std::vector<Plan> plans = is_shared ? std::vector<Plan>() : skinny::list_plans(gemms, &producer, target);
  const bool has_few_rows = !plans.empty();
  if (!has_few_rows && gemms.size() == 1)
    plans = tiled_prologue_plans(producer, is_shared, gemms.front(), target);
  if (plans.empty()) return {};
  const auto stored_first = [&](bool is_safest) {
    std::vector parts{plan_of_loop(producer, target)};
    for (const Schedule& member : apart)
      parts.push_back(is_safest ? member.plans.back() : member.plans.front());
    const Plan last = parts.back();
    return one_after_another(std::move(parts), last.scheduler, "rows stored first, " + last.description);
  };
  const Plan rival = stored_first(false);
  const auto loses = [&](const Plan& plan) { return plan.microseconds >= rival.microseconds; };
  if (target.matmul == MatmulMode::Auto && loses(plans.front())) return {};
  if (target.matmul == MatmulMode::Auto && !has_few_rows) std::erase_if(plans, loses);
  plans.insert(plans.end(), {rival, stored_first(true)});
  return Schedule{std::move(plans), {}};
}

}  // namespace warpweld::matmul
