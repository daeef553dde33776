// Chooses how teams share a segment's rows or columns.
#pragma once

#include <cstdint>
#include <vector>

#include "schedule/team_plan.h"

namespace warpweld {

// Best first.
std::vector<TeamPlan> plan_teams(const Segment& segment, const Sweeps& sweeps, const Target& target);
std::vector<TeamPlan> plan_rows(const Segment& segment, const Sweeps& sweeps, const Target& target);
std::vector<TeamPlan> plan_columns(const Segment& segment, const Sweeps& sweeps, const Target& target);

// The team that suits one row of so many vectors, if a thread takes about `each`.
Team team_for_row(std::int64_t slots, int each, int most_threads, Team team);

// Lanes for columns: fewer than usual where that keeps stores aligned.
int column_width(const Segment& segment, const Geometry& geometry, Facts& facts);

// What the planners of rows and of columns have in common.
class TeamPlanner {
 public:
  static constexpr int block_threads = 256;

 protected:
  static constexpr std::int64_t endless = std::int64_t{1} << 26;  // A walk beyond which plans do not change.

  TeamPlanner(const Segment& segment, const Sweeps& sweeps, const Target& target, int width);

  // The slots whose loads take about so many bytes of a thread. At least one, unless it has none.
  int vectors_in(int bytes) const;

  // Fills a plan's tiers for `slots` vectors among so many `members`. Its `held` is the most that it may
  // hold.
  static TeamPlan with_tiers(TeamPlan plan, std::int64_t slots, std::int64_t members, int most_kept);

  // Divides the GPU among cooperative teams of at least `needed` blocks, so that all have about as many
  // `tiles`.
  TeamPlan with_teams(TeamPlan plan, std::int64_t tiles, std::int64_t needed) const;

  // Whether a cooperative plan saves two passes less than a twentieth of their time. They need no GPU to
  // themselves, and so go first.
  bool gains_little(const TeamPlan& plan, std::int64_t vectors_of_a_thread, bool stalls = false) const;

  const Segment& segment_;
  const Sweeps& sweeps_;
  const Device& device_;
  Facts& facts_;
  const std::int64_t resident_threads_;
  const int slot_bytes_;  // That the major loads take for one slot.
  std::vector<TeamPlan> plans_;
};

}  // namespace warpweld
