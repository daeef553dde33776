#include "tile/passes/passes.h"
#include "tile/transfers.h"

namespace warpweld::tile {

using namespace statement;

void settle_started_copies(Draft& draft) {
  if (draft.function.barriers.empty()) return;
  if (!draft.device.has_bulk_copy) {
    fail(draft.function.location,
         "T.alloc_barrier needs sm_90 or newer, and this is " + draft.device.architecture + ".");
  }
  Indices indices(draft);
  rewrite(draft.function.body, [&](Statement statement, Block& out) {
    const auto* start = as<StartCopy>(statement);
    if (start == nullptr || plan_transfer(draft, indices, start->copy).by_tma())
      return out.push_back(std::move(statement));
    out.push_back({start->copy, statement.location});
    out.push_back({Synchronize{}, statement.location});  // Then any one thread may arrive for all.
  });
}

}  // namespace warpweld::tile
