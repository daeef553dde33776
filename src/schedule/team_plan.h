// How a team of threads shares the rows or columns of a segment, and where it keeps them between sweeps.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "schedule/emit/walk.h"
#include "schedule/sweeps.h"

namespace warpweld {

// How the blocks of a team reach each other.
enum class Exchange : std::uint8_t {
  None,       // There is one.
  Cluster,    // Through each other's shared memory.
  Grid,       // Through global memory, in a cooperative launch.
  LastBlock,  // Through global memory, with no waiting: the last to finish does the rest. For one sweep only.
};

// A block's threads form `down` lines of `across`. For rows, a line works on one row; for columns, the lines
// share a strip of `across` vectors.
struct Team {
  int width = 1;
  int across = 1, down = 1;
  int blocks = 1;
  int interleave = 1;  // For columns: so many neighbouring threads are in neighbouring lines.
  int boundary = 1;    // For rows: see Walk.

  int threads() const;
};

struct TeamPlan {
  Team team;
  Exchange exchange = Exchange::None;
  int teams = 0;  // How many run at once, where the launch is cooperative.

  // A thread's vectors, in three tiers.
  int held = 0;    // In registers.
  int kept = 0;    // In shared memory; a multiple of `kept_turn`.
  int stream = 0;  // Unless 0, the rest is loaded in every sweep, this many at a time.
  int burst =
      1;  // Consecutive slots that go to one thread. If several, each tier is taken so many at a time.

  double streamed_share = 0;

  int kept_turn() const { return burst > 1 ? burst : 4; }

  bool is_staggered = false;  // Whether every other cooperative team starts late.

  int staged = 0;  // Unless 0, a block brings so many tiles of short rows through shared memory at once.
  int resident_blocks = 0;  // See Kernel.
};

std::string describe(const Team& team, Direction direction);
std::string describe(const TeamPlan& plan, Direction direction);

// The slots of the walked axes, and for columns those of the others.
Walk walk_along(const Segment& segment, const Geometry& geometry, const Team& team, Facts& facts);
Walk walk_across(const Segment& segment, const Geometry& geometry, const Team& team, Facts& facts);

// The most blocks that fit on a multiprocessor, if a thread may have so many registers.
int resident_blocks(const Device& device, int threads, int registers, std::int64_t shared_bytes = 0);

// Fills a plan's tiers for `slots` vectors among so many `members`. Its `held` is the most that it may hold.
TeamPlan with_tiers(TeamPlan plan, std::int64_t slots, bool may_be_more, std::int64_t members, int most_kept);

// Divides the GPU among cooperative teams of at least `needed` blocks, so that all have about as many
// `tiles`.
TeamPlan with_teams(TeamPlan plan, std::int64_t tiles, std::int64_t needed, const Device& device);

// Best first.
std::vector<TeamPlan> plan_teams(const Segment& segment, const Sweeps& sweeps, const Target& target);
std::vector<TeamPlan> plan_rows(const Segment& segment, const Sweeps& sweeps, const Target& target);
std::vector<TeamPlan> plan_columns(const Segment& segment, const Sweeps& sweeps, const Target& target);

// The team that suits one row of so many vectors, if a thread takes about `each`.
Team team_for_row(std::int64_t slots, int each, int most_threads, Team team);

// Lanes for columns: fewer than usual where that keeps stores aligned.
int column_width(const Segment& segment, const Geometry& geometry, Facts& facts);

// The blocks among which to split each of `teams` walks of `turns` turns, so that the GPU is evenly busy.
int split_for_balance(std::int64_t teams, std::int64_t turns, std::int64_t resident);

KernelSource lower_team_plan(std::string_view scheduler, const Segment& segment, const Sweeps& sweeps,
                             const TeamPlan& plan, const Target& target, std::vector<Buffer>& buffers);

}  // namespace warpweld
