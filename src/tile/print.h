// The tile IR as text, for people to read.
#pragma once

#include <string>

#include "tile/draft.h"

namespace warpweld::tile {

// Its buffers, with what has been decided about each, and then its body.
std::string to_string(const Draft& draft);

// A line for each statement, with blocks indented as in Python. Names that recur get numbers: `i`, `i.2`.
std::string to_string(const Function& function, const Block& block);

}  // namespace warpweld::tile
