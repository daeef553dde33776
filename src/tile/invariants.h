// What every pass must leave true. tile/verify.h finds a user's mistakes, and this finds ours.
#pragma once

#include <optional>
#include <string>

#include "tile/draft.h"

namespace warpweld::tile {

// The first flaw, if there is one: a variable that is read where it is not bound, an unknown buffer or ring,
// a wrong number of indices, a term whose dtypes disagree, or a jump outside any loop.
std::optional<std::string> find_flaw(const Draft& draft);

}  // namespace warpweld::tile
