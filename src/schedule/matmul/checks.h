// ptxas serialises all wgmma of a kernel that can report a bad index. So an index that is only compared, as a
// target is with each class, is checked by a small kernel before the GEMM.
#pragma once

#include <optional>
#include <vector>

#include "schedule/plan.h"
#include "schedule/segment.h"

namespace warpweld::matmul {

// Turns these Checked terms off, and returns a loop that checks them. None, and no change, if one of them
// follows from a product, leads to a load, or is another at each point.
std::optional<Segment> take_checks(Segment& segment, const std::vector<TermId>& checks);

std::vector<KernelSource> lower_checks(Segment checks, const Target& target, std::vector<Buffer>& buffers);

}  // namespace warpweld::matmul
