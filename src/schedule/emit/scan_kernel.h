// The skeleton of scans: a team walks along its rows or columns tile by tile, and carries the total from each
// tile to the next.
#pragma once

#include <string_view>
#include <vector>

#include "schedule/team_plan.h"

namespace warpweld {

// How several blocks share one walk. Either way the order of additions is fixed.
enum class Sharing : std::uint8_t {
  // A first kernel finds each chunk's total, and the second starts each chunk from the totals before it.
  Chunks,
  // For rows, in a cooperative launch. The blocks take tiles in turn. Each announces its next tile's total
  // one turn
  // early, so that others seldom wait for it, and then finds that tile in L2.
  Turns,
};

struct ScanPlan {
  Geometry geometry;
  Team team;
  int steps;  // Vectors of one thread in a tile.
  Sharing sharing = Sharing::Chunks;
  int resident_blocks = 0;  // See Kernel.
};

std::vector<KernelSource> lower_scan_plan(std::string_view scheduler, const Segment& segment,
                                          const ScanPlan& plan, const Target& target,
                                          std::vector<Buffer>& buffers);

}  // namespace warpweld
