// Operations on tiles, spelled out as loops over their elements.
#pragma once

#include "tile/draft.h"

namespace warpweld::tile {

using ElementAction = std::function<Statement(const std::vector<Term>& offsets)>;

Statement parallel_loop(Draft& draft, const std::vector<Term>& extents, const Location& location,
                        const ElementAction& action);
Statement parallel_copy(Draft& draft, const statement::Copy& copy, const Location& location);

Term combine(Combiner combiner, Term a, Term b);
ScalarOp operator_of(Combiner combiner);

}  // namespace warpweld::tile
