#include "schedule/two_passes.h"

#include <algorithm>
#include <set>
#include <span>

#include "schedule/access.h"
#include "schedule/emit/team_kernel.h"
#include "schedule/schedulers.h"
#include "schedule/team_planner.h"

namespace warpweld {
namespace {

bool is_computed(const Term& term) {
  return term.as<term::Elementwise>() != nullptr || term.as<term::Cast>() != nullptr ||
         term.as<term::Result>() != nullptr;
}

int major_bytes(const Segment& segment, TermId id) {
  return segment[id].as<term::Load>() != nullptr && is_major(segment, id) ? size_of(segment[id].dtype) : 0;
}

// The second kernel starts where the first has ended, with what is still in L2. Not if that would break
// the lines that a transposition moves.
std::vector<Expr> from_the_end(const Segment& segment, Facts& facts) {
  std::vector<Expr> point = coordinates(segment.extents);
  const auto runs_along_first = [&](const Access& access) {
    const std::optional<int> axis = contiguous_axis(access, facts);
    if (access.axes != segment.all() || !axis || *axis == segment.all().last()) return false;
    return contiguous_run(segment, access.offset, Axes::first(*axis + 1)).contains(0);
  };
  if (point.size() > 1 && std::ranges::none_of(accesses_of(segment, facts), runs_along_first) &&
      facts.is_multiple(segment.points(segment.all() - Axes::only(0)), vector_bytes))
    point[0] = segment.extents[0] - 1 - point[0];
  return point;
}

}  // namespace

std::optional<TwoPasses> TwoPasses::cut(const Segment& segment, const Sweeps& sweeps) {
  const Sweep& last = sweeps.list.back();
  if (!sweeps.revisits_data() || !last.reductions.empty()) return {};
  TwoPasses passes(sweeps.geometry);
  passes.first_revisits_data_ = std::ranges::count(sweeps.list, false, &Sweep::is_local) > 2;
  passes.late_ = last.stores;
  std::ranges::copy(last.turned, std::back_inserter(passes.late_));
  passes.early_ = sweeps.summaries;
  for (const Sweep& sweep : std::span(sweeps.list).first(sweeps.list.size() - 1)) {
    for (const Store& store : sweep.stores) {
      passes.early_.push_back(store);
      const Term& value = segment[store.value];
      if (is_computed(value) && value.axes == segment.all() && !store.scatters && store.condition == 1)
        passes.read_back_.emplace(store.value, store);
    }
  }

  const std::vector<TermId> roots = last.roots(segment);
  for (const TermId id : needed_for(segment, roots, {}))
    passes.bytes_of_last_sweep_ += major_bytes(segment, id);

  std::set<TermId> frontier;
  const auto is_ready = [&](TermId id) {
    const bool is_summary = is_computed(segment[id]) && !segment[id].axes.meets(sweeps.geometry.walked);
    if (is_summary || passes.read_back_.contains(id)) frontier.insert(id);
    return frontier.contains(id);
  };
  for (const TermId id : needed_for(segment, roots, is_ready)) {
    const auto* load = segment[id].as<term::Load>();
    if (load != nullptr && std::ranges::count(passes.early_, load->buffer, &Store::buffer) > 0) return {};
    passes.bytes_of_second_pass_ += major_bytes(segment, id);
  }
  for (const TermId id : frontier) {
    if (passes.read_back_.contains(id))
      passes.bytes_of_second_pass_ += size_of(passes.read_back_.at(id).dtype);
    else
      passes.handed_over_.push_back(id);
  }
  return passes;
}

std::vector<KernelSource> TwoPasses::lower(std::string_view scheduler, const Segment& segment,
                                           const Target& target, std::vector<Buffer>& buffers) const {
  const std::vector<Expr> point = coordinates(segment.extents);
  Segment first{segment.extents, segment.terms, early_};
  std::map<TermId, Store> stored = read_back_;
  for (const TermId id : handed_over_) {
    const Axes domain = segment[id].axes | (segment.all() - geometry_.walked - geometry_.grouped);
    const auto workspace = static_cast<BufferId>(buffers.size());
    buffers.push_back({Buffer::Kind::Allocated, segment[id].dtype, segment.points(domain)});
    first.stores.push_back({workspace, segment[id].dtype, flatten(segment, domain, point), id, domain});
    stored.emplace(id, first.stores.back());
  }
  first = remap(first, first.extents, point);
  const Sweeps sweeps = order_sweeps(
      first, geometry_of(first, geometry_.direction, geometry_.walked, geometry_.grouped, target.facts),
      first.find<term::Combine>(), first.stores);
  const TeamPlan plan = plan_teams(first, sweeps, target).front();
  std::vector kernels{lower_team_plan(scheduler, first, sweeps, plan, target, buffers)};

  SegmentBuilder builder(segment.extents);
  builder.append(
      {segment.extents, segment.terms, late_}, point, [&](TermId id, const TermOp&) -> std::optional<TermId> {
        const auto store = stored.find(id);
        if (store == stored.end()) return {};
        return builder.add(term::Load{store->second.buffer, store->second.offset}, store->second.dtype);
      });
  Segment second = normalize(remap(builder.segment(), segment.extents, point), target.facts);
  second = remap(second, second.extents, from_the_end(second, target.facts));
  std::ranges::move(lower_follow_up(second, target, buffers), std::back_inserter(kernels));
  return kernels;
}

}  // namespace warpweld
