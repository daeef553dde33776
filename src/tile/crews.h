// Warp specialisation by hand: a branch on the thread index that picks whole warpgroups gives them a role.
#pragma once

#include "tile/ir.h"

namespace warpweld::tile {

// If the function `is_specialised`, each arm of such a branch becomes a Specialised statement:
//
//   if thread.x < 128:                   crew threads 0:128:
//     produce                    ->        produce
//   else:                                crew threads 128:384:
//     consume                              consume
Function with_crews(Function function);

}  // namespace warpweld::tile
