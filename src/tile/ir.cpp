#include "tile/ir.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace warpweld::tile {

void fail(const Location& location, const std::string& message) {
  throw UserError(concat(location.file, ":", location.line, ": ", message,
                         location.text.empty() ? "" : "\n    ", location.text));
}

std::string describe(const Buffer& buffer) {
  return buffer.is_declared ? concat("'", buffer.name, "'")
                            : concat("the scratch for line ", buffer.location.line);
}

const Arrangement* Function::arrangement_of(BufferId id) const {
  const auto found = std::ranges::find(arrangements, id, &Arrangement::buffer);
  return found == arrangements.end() ? nullptr : &*found;
}

}  // namespace warpweld::tile
