// Comments in a kernel's source tell which of the user's lines each part comes from.
#pragma once

#include <string>

#include "tile/ir.h"

namespace warpweld::tile {

std::string origin_text(const Location& location);  // As in "matmul.py:21".

// The same source, but that line information names those lines in place of its own.
std::string with_users_lines(const std::string& source);

}  // namespace warpweld::tile
