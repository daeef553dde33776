#include "schedule/team_plan.h"

#include "base/integers.h"

namespace warpweld {

int Team::threads() const { return static_cast<int>(round_up(std::int64_t{across} * down, warp_size)); }

std::string describe(const Team& team, Direction direction) {
  const std::string shape = direction == Direction::Rows
                                ? concat(team.down, " rows of ", team.across, " threads")
                                : concat(team.down, " threads down ", team.across, " vectors");
  return concat(shape, ", ", team.width, " lanes",
                team.blocks > 1 ? concat(", ", team.blocks, " blocks") : "");
}

std::string describe(const TeamPlan& plan, Direction direction) {
  std::string text = describe(plan.team, direction);
  if (plan.exchange == Exchange::Cluster) text += " in a cluster";
  if (plan.exchange == Exchange::Grid) text += concat(" in each of ", plan.teams, " cooperative teams");
  if (plan.is_staggered) text += ", staggered";

  if (plan.staged > 0) text += concat(", ", plan.staged, " staged");
  if (plan.held > 0) text += concat(", ", plan.held, " held");
  if (plan.kept > 0) text += concat(", ", plan.kept, " kept");
  if (plan.stream > 0) text += concat(", streaming by ", plan.stream);

  if (plan.resident_blocks > 0) text += concat(", ", plan.resident_blocks, " resident");
  return text;
}

Walk walk_along(const Segment& segment, const Geometry& geometry, const Team& team, Facts& facts) {
  return {segment,         geometry.walked, geometry.direction == Direction::Rows ? team.width : 1,
          geometry.anchor, team.boundary,   facts};
}

Walk walk_across(const Segment& segment, const Geometry& geometry, const Team& team, Facts& facts) {
  return {segment,
          segment.all() - geometry.walked,
          geometry.direction == Direction::Columns ? team.width : 1,
          geometry.anchor,
          1,
          facts};
}

int resident_blocks(const Device& device, int threads, int registers, std::int64_t shared_bytes) {
  const std::int64_t reserved = device.shared_bytes_per_multiprocessor - device.shared_bytes_per_block;
  const std::int64_t by_registers = device.registers_per_multiprocessor / (threads * round_up(registers, 8));
  const std::int64_t by_shared =
      device.shared_bytes_per_multiprocessor / std::max<std::int64_t>(shared_bytes + reserved, 1);
  return clamped(std::min(by_registers, by_shared), 1,
                 std::min(device.threads_per_multiprocessor / threads, device.blocks_per_multiprocessor));
}

TeamPlan with_tiers(TeamPlan plan, std::int64_t slots, bool may_be_more, std::int64_t members,
                    int most_kept) {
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

TeamPlan with_teams(TeamPlan plan, std::int64_t tiles, std::int64_t needed, const Device& device) {
  const int places = device.multiprocessors;
  const std::int64_t rounds = divide_up(tiles, clamped(places / needed, 1, places / 2));
  plan.teams = static_cast<int>(divide_up(tiles, rounds));
  plan.team.blocks = places / plan.teams;
  plan.is_staggered = plan.teams > 1 && rounds >= 4;  // With fewer, the late start costs more than it saves.
  return plan;
}

std::vector<TeamPlan> plan_teams(const Segment& segment, const Sweeps& sweeps, const Target& target) {
  return (sweeps.geometry.direction == Direction::Rows ? plan_rows : plan_columns)(segment, sweeps, target);
}

int split_for_balance(std::int64_t teams, std::int64_t turns, std::int64_t resident) {
  constexpr std::int64_t waves = 3;  // With so many, a last one that is partly empty costs little.
  if (teams >= waves * resident) return 1;
  // One wave that is nearly full is best. Otherwise many, if each block still has a good deal to do.
  const std::int64_t one_wave = resident / teams, many_waves = divide_up(waves * resident, teams);
  if (one_wave * teams * 5 < resident * 4 && turns >= 8 * many_waves) return static_cast<int>(many_waves);
  const int blocks = clamped(turns / 2, 1, one_wave);
  return turns < 4 ? 1 : blocks;  // An exchange takes as long as a few turns.
}

}  // namespace warpweld
