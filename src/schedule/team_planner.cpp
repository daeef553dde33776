#include "schedule/team_planner.h"

#include <algorithm>

#include "base/integers.h"
#include "schedule/access.h"
#include "schedule/occupancy.h"

namespace warpweld {

TeamPlanner::TeamPlanner(const Segment& segment, const Sweeps& sweeps, const Target& target, int width)
    : segment_(segment),
      sweeps_(sweeps),
      device_(target.device),
      facts_(target.facts),
      resident_threads_(resident_threads(device_)),
      slot_bytes_(std::max(major_load_bytes(segment) * width, 4)) {}

int TeamPlanner::vectors_in(int bytes) const {
  return bytes == 0 ? 0 : clamped(bytes / slot_bytes_, 1, bytes / 8);
}

TeamPlan TeamPlanner::with_tiers(TeamPlan plan, std::int64_t slots, std::int64_t members, int most_kept) {
  const bool may_be_more = slots == endless;
  const std::int64_t vectors = divide_up(slots, members);
  const int most_held = plan.burst > 1 ? std::min(plan.burst, plan.held * plan.burst) : plan.held;
  most_kept -= most_kept % plan.kept_turn();
  plan.kept =
      clamped(round_up(std::max<std::int64_t>(vectors - most_held, 0), plan.kept_turn()), 0, most_kept);
  plan.held = most_held == 0 ? 0 : clamped(vectors - plan.kept, plan.burst > 1 ? plan.burst : 0, most_held);
  const int turn = std::max(most_held, plan.kept_turn());
  const std::int64_t rest = vectors - plan.kept - plan.held;
  if (rest > 0 || may_be_more)
    plan.stream =
        static_cast<int>(may_be_more || plan.burst > 1 ? turn : divide_up(rest, divide_up(rest, turn)));
  plan.streamed_share = static_cast<double>(std::max<std::int64_t>(rest, 0)) / static_cast<double>(vectors);
  plan.resident_blocks = 1;
  return plan;
}

TeamPlan TeamPlanner::with_teams(TeamPlan plan, std::int64_t tiles, std::int64_t needed) const {
  const int places = device_.multiprocessors;
  const std::int64_t rounds = divide_up(tiles, clamped(places / needed, 1, places / 2));
  plan.teams = static_cast<int>(divide_up(tiles, rounds));
  plan.team.blocks = places / plan.teams;
  plan.is_staggered = plan.teams > 1 && rounds >= 4;  // With fewer, the late start costs more than it saves.
  return plan;
}

bool TeamPlanner::gains_little(const TeamPlan& plan, std::int64_t vectors_of_a_thread, bool stalls) const {
  // Two passes cost more where the second transposes, or the first has several sweeps.
  if (plan.burst > 1 || std::ranges::count(sweeps_.list, false, &Sweep::is_local) > 2) return false;
  const bool reads_most_twice = vectors_of_a_thread > 128;
  const bool is_mostly_exchange = vectors_of_a_thread * slot_bytes_ <= 48;
  return stalls || reads_most_twice || is_mostly_exchange;
}

std::vector<TeamPlan> plan_teams(const Segment& segment, const Sweeps& sweeps, const Target& target) {
  return (sweeps.geometry.direction == Direction::Rows ? plan_rows : plan_columns)(segment, sweeps, target);
}

}  // namespace warpweld
