// Which arithmetic on 16-bit floats can take two of them in each instruction.
#pragma once

#include <optional>

#include "kernel/builder.h"
#include "schedule/segment.h"

namespace warpweld {

// The 16-bit float that the term casts to float32, or else the term itself.
TermId before_widening(const Segment& segment, TermId id);

std::optional<DeviceName> pair_function(ScalarOp op);

// Whether the term rounds a sum, a difference or a product of two values that its dtype holds exactly.
bool is_computed_by_pairs(const Segment& segment, TermId id);

// Whether so many terms do that even a kernel that streams through memory would wait for their instructions.
// With lookups, which leave fewer loads in flight, one is enough.
bool rounds_often(const Segment& segment);

}  // namespace warpweld
