// The schedulers. Each is a pure function from a normalised segment to plans, or to the reason why it has
// none.
#pragma once

#include <memory>

#include "schedule/plan.h"
#include "schedule/segment.h"

namespace warpweld {

// The plans of the first scheduler that has any. A segment that computes a single node always gets some.
Schedule schedule(const Segment& segment, const Target& target);

// The kernels of the best plan for a segment that finishes another's work, and that some scheduler must take.
std::vector<KernelSource> lower_follow_up(const Segment& segment, const Target& target,
                                          std::vector<Buffer>& buffers);

// "no scheduler takes a segment", with each one's reason.
std::string describe_refusals(const Schedule& schedule);

// Plans are lowered later, if at all, and keep their segment alive.
using SharedSegment = std::shared_ptr<const Segment>;

// For every segment with a matrix product. If it refuses to generate a kernel, cuBLASLt may still have a
// plan.
Schedule schedule_matmul(const SharedSegment& segment, const Target& target);

Verdict schedule_sort(const SharedSegment& segment, const Target& target);
Verdict schedule_scan(const SharedSegment& segment, const Target& target);
Verdict schedule_outer_persistent(const SharedSegment& segment, const Target& target);
Verdict schedule_inner_persistent(const SharedSegment& segment, const Target& target);
Verdict schedule_inner_outer_persistent(const SharedSegment& segment, const Target& target);
Verdict schedule_reduction(const SharedSegment& segment, const Target& target);
Verdict schedule_transpose(const SharedSegment& segment, const Target& target);
Verdict schedule_pointwise(const SharedSegment& segment, const Target& target);

}  // namespace warpweld
