// No reductions: the space is cut into vectors, and each thread takes a few.
#include <algorithm>
#include <utility>

#include "base/integers.h"
#include "schedule/access.h"
#include "schedule/emit/evaluator.h"
#include "schedule/emit/walk.h"
#include "schedule/occupancy.h"
#include "schedule/schedulers.h"

namespace warpweld {
namespace {

constexpr std::string_view name = "pointwise";

struct PointwisePlan {
  int threads, width, steps;
};

// Whether a thread computes for so long that it needs more loads in flight to keep memory busy.
bool is_costly(const Segment& segment) {
  int cost = 0;
  for (const TermId id : segment.find<term::Elementwise>())
    cost += traits(segment[id].as<term::Elementwise>()->op).cost;
  return cost >= 8;
}

bool looks_up_elements(const Segment& segment) {
  return std::ranges::any_of(segment.find<term::Checked>(),
                             [&](TermId id) { return segment[id].axes.contains(segment.all().last()); });
}

// Each of its vectors then waits for memory twice.
bool looks_up_rows(const Segment& segment) {
  return !segment.find<term::Checked>().empty() && !looks_up_elements(segment);
}

// Windows with a stride, as in pooling, are cheap where their lanes share aligned vectors. Where they cannot,
// each load of a warp spreads over as many more cache lines as a thread has lanes.
int width_for_windows(const Segment& segment, int width, Facts& facts) {
  constexpr std::size_t fewest_taps = 3;
  const int last = segment.all().last();
  std::vector<Expr> row_starts;
  for (const Access& access : accesses_of(segment, facts)) {
    const std::int64_t step = std::abs(step_along(access.offset, last, facts));
    if (access.is_store() || access.axes != segment.all() || step < 2 || step > 4) continue;
    const Expr start = at_start_of(Axes::only(last), access.offset);
    row_starts.push_back(start - start.constant_part());
  }
  const auto shares_vectors = [&] {
    return facts.is_multiple(segment.extents[last], width) &&
           std::ranges::all_of(row_starts,
                               [&](const Expr& start) { return is_aligned(start, width, facts); });
  };
  while (row_starts.size() >= fewest_taps && width > 2 && !shares_vectors()) width /= 2;
  return width;
}

// Whether all loads are the taps of one window along a row, and rows start off the store's boundaries. As a
// vector each tap would be two loads and a shift. Single words that neighbouring threads share are cheaper.
bool has_shifted_window(const Segment& segment, const Expr& anchor, int width, Facts& facts) {
  constexpr std::size_t fewest_taps = 4;
  const std::vector<TermId> loads = segment.find<term::Load>();
  if (loads.size() < fewest_taps || size_of(segment[loads.front()].dtype) < 4) return false;
  const term::Load& first = *segment[loads.front()].as<term::Load>();
  const auto is_tap = [&](TermId id) {
    const term::Load& load = *segment[id].as<term::Load>();
    const std::optional<std::int64_t> distance = (load.offset - first.offset).as_constant();
    return load.buffer == first.buffer && distance && std::abs(*distance) <= 8 * warp_size;
  };
  if (depends_on_data(first.offset) || stride_of(first.offset, Role::Axis, segment.all().last()) != 1 ||
      !std::ranges::all_of(loads, is_tap))
    return false;
  const Expr shift = first.offset - anchor;
  return !is_aligned(shift - shift.constant_part(), width, facts);
}

// No load passes the check of an index, so a thread's lanes would make their lookups one after another.
bool wants_thread_for_each_lookup(const Segment& segment, const Target& target) {
  return looks_up_elements(segment) &&
         !target.facts.is_large(segment.points(segment.all()), resident_threads(target.device));
}

int width_for(const Segment& segment, const Target& target) {
  if (wants_thread_for_each_lookup(segment, target)) return 1;
  if (!segment.scatters())
    return width_for_windows(segment, vector_width(segment, target.facts), target.facts);
  const bool has_vectors = target.device.has_vector_atomics && segment.stores.size() == 1 &&
                           adds_vectors(segment, segment.stores.front(), target.facts);
  return has_vectors ? atomic_lanes : 1;
}

KernelSource lower(const Segment& segment, const Target& target, const PointwisePlan& plan,
                   std::vector<Buffer>& buffers) {
  Emitter emitter(segment, target, buffers, plan.threads, plan.width);
  KernelBuilder& b = emitter.b;
  const Walk walk(segment, segment.all(), plan.width, largest_store(segment, target.facts).offset, plan.width,
                  target.facts);
  const Expr blocks = ceil_div(walk.slots(), plan.threads * plan.steps);
  const Expr step = b.counter("step", plan.steps);
  const Expr slot = b.define("first", b.block_index(blocks) * plan.threads * plan.steps + b.thread_index()) +
                    step * plan.threads;
  const Place origin{Shape(segment.extents.size())};
  const Place place = walk.place(emitter, origin, slot);
  const Evaluator::Work work{segment.stores};
  Evaluator evaluator(emitter);

  // A vector that crosses the end of the innermost axis makes its broadcast operands be loaded lane by lane.
  // That gets a branch of its own, unless most warps would take both.
  const auto crossings_are_rare = [&] {
    return target.facts.is_large(segment.extents.back(), 2 * warp_size * plan.width);
  };
  if (walk.run().size() > 1 && crossings_are_rare()) {
    Place straight = walk.straight_place(emitter, origin, slot);
    const Expr is_straight = std::exchange(straight.exists, 1);
    evaluator.fetch(evaluator.fetchable(work.all_roots(), place), place, step);
    b.unroll(step, [&] {
      b.when(is_straight, [&] { evaluator.run(straight, work); }, [&] { evaluator.run(place, work); });
    });
  } else {
    if (plan.steps > 1) evaluator.check_indices(work.all_roots(), place, step);
    evaluator.fetch(evaluator.fetchable(work.all_roots(), place), place, step);
    b.unroll(step, [&] { evaluator.run(place, work); });
  }
  return std::move(emitter).finish(name, {.blocks = {blocks, 1, 1}});
}

}  // namespace

Verdict schedule_pointwise(const SharedSegment& segment, const Target& target) {
  if (segment->reduces_or_scans()) return Refusal{"it has a reduction or a scan"};
  if (segment->whole_stores() < segment->stores.size()) return Refusal{"its results differ in shape"};
  const Expr anchor = largest_store(*segment, target.facts).offset;
  const int last = segment->all().last();
  const bool has_neighbours =
      last >= 0 && std::abs(step_along(anchor, last, target.facts)) == 1 &&
      target.facts.is_large(segment->points(contiguous_run(*segment, anchor, segment->all())), 4);
  const int width = has_neighbours ? width_for(*segment, target) : 1;

  // Small tensors are spread over many threads. In large ones, each thread needs some bytes in flight.
  const bool is_large =
      target.facts.is_large(segment->points(segment->all()), 4 * resident_threads(target.device) * width);
  const int loaded = std::max(major_load_bytes(*segment), 2) * width;
  const bool waits_long = is_costly(*segment) || (width > 1 && looks_up_rows(*segment));
  const int steps =
      is_large ? clamped(power_of_two_below((waits_long ? 2 : 1) * vector_bytes / loaded), 1, 8) : 1;

  std::vector<PointwisePlan> choices = {
      {is_large ? 256 : 128, width, steps}, {256, width, 2 * steps}, {256, width, 1}};
  if (is_large && width > 1 && has_shifted_window(*segment, anchor, width, target.facts))
    choices.insert(choices.begin(), {256, 1, 4});

  std::vector<Plan> plans;
  for (const PointwisePlan plan : choices) {
    plans.push_back(
        {name, concat(plan.threads, " threads, ", plan.steps, " x ", plan.width, " elements each"),
         [=](std::vector<Buffer>& buffers) { return std::vector{lower(*segment, target, plan, buffers)}; }});
  }
  return plans;
}

}  // namespace warpweld
