// The scheduler for scans, and its plans.
#include <algorithm>

#include "base/integers.h"
#include "schedule/access.h"
#include "schedule/emit/scan_kernel.h"
#include "schedule/occupancy.h"
#include "schedule/schedulers.h"
#include "schedule/team_planner.h"

namespace warpweld {
namespace {

constexpr std::string_view name = "scan";
constexpr int most_item_bytes = 32;  // Of scans that share a kernel.
constexpr int most_custom_bytes = 128;
constexpr int most_cheap_lines = 8;  // Of threads down a column, whose totals a combiner merges.

// A combiner of the user's need not commute, and may have many values.
bool has_combiner(const Segment& segment) {
  return std::ranges::any_of(segment.find<term::Combine>(),
                             [&](TermId id) { return segment.combine(id).reducer == Reducer::Custom; });
}

// Down columns a thread has four more states for each lane, so few lanes leave registers for more steps.
int narrowed(int width, const Segment& segment, Direction direction) {
  if (!has_combiner(segment)) return width;
  const int vector_states = direction == Direction::Rows ? 96 : 48;  // In bytes.
  const int fitting = vector_states / state_bytes(segment, segment.find<term::Combine>());
  return static_cast<int>(power_of_two_below(clamped(fitting, 1, width)));
}

std::optional<Refusal> object_to(const Segment& segment, const std::vector<TermId>& scans) {
  const auto is_scan = [&](TermId id) { return segment.combine(id).is_scan; };
  if (std::ranges::none_of(scans, is_scan)) return Refusal{"it has no scan"};
  if (!std::ranges::all_of(scans, is_scan)) return Refusal{"it has both a scan and a reduction"};
  if (state_bytes(segment, scans) > (scans.size() == 1 ? most_custom_bytes : most_item_bytes))
    return Refusal{"it has too many scans at once"};
  const Expr position = flatten(segment, segment.combine(scans.front()).along, coordinates(segment.extents));
  for (const TermId id : scans) {
    if (segment.combine(id).domain != segment.all() || segment.combine(id).position != position)
      return Refusal{"its scans run in different orders"};
    if (std::ranges::any_of(needed_for(segment, segment[id].operands, {}),
                            [&](TermId input) { return segment[input].as<term::Combine>() != nullptr; })) {
      return Refusal{"one scan feeds another"};
    }
  }
  if (segment.whole_stores() < segment.stores.size()) return Refusal{"its results differ in shape"};
  return {};
}

class ScanPlanner {
 public:
  ScanPlanner(const Segment& segment, const Geometry& geometry, const Target& target, int most_lanes)
      : geometry_(geometry),
        device_(target.device),
        is_rows_(geometry.direction == Direction::Rows),
        full_width_(vector_width(segment, target.facts)),
        commutes_(!has_combiner(segment)),
        aligned_width_(is_rows_ ? full_width_ : column_width(segment, geometry, target.facts)),
        base_{std::min(narrowed(aligned_width_, segment, geometry.direction), most_lanes)},
        step_bytes_(state_bytes(segment, segment.find<term::Combine>()) * base_.width),
        loaded_bytes_(std::max(major_load_bytes(segment), 1) * base_.width),
        filling_threads_(std::int64_t{device_.multiprocessors} * 1024) {
    Facts& facts = target.facts;
    base_.boundary = is_rows_ ? base_.width : 1;
    along_ = facts.bound(walk_along(segment, geometry, base_, facts).slots(), 1, std::int64_t{1} << 24);
    across_ = facts.bound(walk_across(segment, geometry, base_, facts).slots(), 1, filling_threads_);
  }

  std::vector<ScanPlan> plans() && {
    if (is_rows_) {
      if (device_.has_cooperative_launch && commutes_) add_turns();
      for (const Budget budget : {Budget{64, 256}, {32, 512}, {64, 128}, {16, 256}}) add_rows(budget);
    } else {
      if (!commutes_) add_columns({192, 256});  // Each thread merges the total of every line.
      for (const Budget budget : {Budget{128, 512}, {128, 256}, {64, 1024}, {16, 256}}) add_columns(budget);
    }
    return std::move(plans_);
  }

  ScanPlan plan_for_narrow_columns() && {
    add_columns({128, 256});
    return plans_.front();
  }

 private:
  // The most that a thread and a block may have.
  struct Budget {
    int item_bytes, threads;
  };

  int steps_in(int item_bytes, std::int64_t most) const {
    return clamped(item_bytes / step_bytes_, 1, std::min(along_, most));
  }

  // A few long rows. The tiles of two turns must fit in L2. Two blocks to a row are no faster than one.
  void add_turns() {
    ScanPlan plan{geometry_, base_, steps_in(256, clamped(96 / loaded_bytes_, 1, 4)), Sharing::Turns};
    Team& team = plan.team;
    team.across = TeamPlanner::block_threads;
    plan.resident_blocks = resident_blocks(device_, team.threads(), team.width > 2 ? 64 : 48);
    team.blocks = static_cast<int>(std::int64_t{plan.resident_blocks} * device_.multiprocessors / across_);
    const std::int64_t tiles = divide_up(along_, std::int64_t{plan.steps} * team.across);
    if (team.blocks > 2 && tiles >= std::int64_t{3} * team.blocks) plans_.push_back(plan);
  }

  void add_rows(const Budget& budget) {
    const int steps = steps_in(budget.item_bytes, 4);
    const int most_threads = warp_size * warp_size / static_cast<int>(power_of_two_above(steps));
    const Team team = team_for_row(along_, steps, std::min(budget.threads, most_threads), base_);
    add_in_chunks(team, clamped(divide_up(along_, team.across), 1, steps));
  }

  void add_columns(const Budget& budget) {
    int threads = budget.threads, steps = steps_in(budget.item_bytes, 16);
    while (threads > warp_size && std::int64_t{2} * threads * step_bytes_ > device_.shared_bytes_per_block)
      threads /= 2;
    // Where rows split sectors, two warps store each half. They had better be in one block, and keep in step
    // at its barrier: wide strips, with at least two lines and short tiles.
    const bool splits_sectors = aligned_width_ < std::min(full_width_, 8);
    const int cache_line = 8 * full_width_ / base_.width;
    const std::int64_t filling_strip =
        power_of_two_below(across_ * 4 / (std::int64_t{3} * device_.multiprocessors));
    const int widest = std::max(splits_sectors ? threads / 2 : (commutes_ ? 2 : 1) * cache_line, cache_line);
    const int narrowest = clamped(across_, 1, clamped(filling_strip, cache_line, widest));
    if (splits_sectors)
      steps = std::min(
          steps, 16 / clamped(divide_up(across_, std::int64_t{narrowest} * device_.multiprocessors), 1, 4));

    // Lines are added, at the price of an exchange, only until the GPU is full.
    const std::int64_t wanted =
        std::max<std::int64_t>(divide_up(filling_threads_, across_), splits_sectors ? 2 : 1);
    Team team = base_;
    team.down = clamped(power_of_two_above(std::min(divide_up(along_, steps), wanted)), 1,
                        std::min(power_of_two_below(threads / narrowest), std::int64_t{64}));
    team.across = clamped(std::max(narrowest, threads / 2 / team.down), 1, across_);
    add_in_chunks(team, steps);
  }

  // Cuts the walk if most of the GPU would be idle otherwise.
  void add_in_chunks(Team team, int steps) {
    const std::int64_t teams = divide_up(across_, is_rows_ ? team.down : team.across);
    const std::int64_t tiles = divide_up(along_, std::int64_t{steps} * (is_rows_ ? team.across : team.down));
    const int idle_below = device_.multiprocessors * (is_rows_ && tiles >= 32 ? 2 : 1);
    if (teams * 3 < idle_below && tiles >= 8 && (!is_rows_ || team.down == 1))
      team.blocks = clamped(tiles / 2, 1, std::int64_t{4} * device_.multiprocessors / teams);
    // A member of the team then fetches the total of one earlier chunk, which keeps them in order.
    if (!commutes_) team.blocks = std::min(team.blocks, (is_rows_ ? team.across : team.down) + 1);
    plans_.push_back({geometry_, team, steps});
  }

  const Geometry& geometry_;
  const Device& device_;
  bool is_rows_;
  int full_width_;
  bool commutes_;
  int aligned_width_;
  Team base_;
  int step_bytes_, loaded_bytes_;  // Of one vector: its items, and its loads.
  std::int64_t filling_threads_;   // So many keep memory busy.
  std::int64_t along_, across_;    // Slots.
  std::vector<ScanPlan> plans_;
};

// Down columns, a thread merges the total of every line for each of its lanes, which a combiner makes costly.
// With a quarter of the lanes it has more steps, and fewer lines fill the GPU.
std::vector<ScanPlan> list_plans(const Segment& segment, const Geometry& geometry, const Target& target) {
  const int lanes = vector_width(segment, target.facts);
  std::vector<ScanPlan> plans = ScanPlanner(segment, geometry, target, lanes).plans();
  if (geometry.direction == Direction::Rows || !has_combiner(segment)) return plans;
  const ScanPlan narrow =
      ScanPlanner(segment, geometry, target, std::max(lanes / 4, 1)).plan_for_narrow_columns();
  const Team& wide = plans.front().team;
  if (wide.down > most_cheap_lines && narrow.team.down < wide.down) plans.insert(plans.begin(), narrow);
  return plans;
}

}  // namespace

Verdict schedule_scan(const SharedSegment& segment, const Target& target) {
  const std::vector<TermId> scans = segment->find<term::Combine>();
  if (const std::optional<Refusal> refusal = object_to(*segment, scans)) return *refusal;
  const Axes along = segment->combine(scans.front()).along;
  const Direction direction = along.contains(segment->all().last()) ? Direction::Rows : Direction::Columns;
  const Geometry geometry = geometry_of(*segment, direction, along, {}, target.facts);

  std::vector<Plan> plans;
  for (const ScanPlan& plan : list_plans(*segment, geometry, target)) {
    const std::string_view sharing = plan.sharing == Sharing::Turns ? " in cooperative turns" : "";
    plans.push_back({name, concat(describe(plan.team, direction), sharing, ", tiles of ", plan.steps),
                     [=](std::vector<Buffer>& buffers) {
                       return lower_scan_plan(name, *segment, plan, target, buffers);
                     }});
  }
  return plans;
}

}  // namespace warpweld
