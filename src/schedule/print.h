// A segment as text, for people to read.
#pragma once

#include <string>

#include "schedule/segment.h"

namespace warpweld {

// Its space, a line for each term, and a line for each store. Buffers are `b0`, `b1` and so on.
std::string to_string(const Segment& segment);

}  // namespace warpweld
