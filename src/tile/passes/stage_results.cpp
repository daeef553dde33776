#include "tile/passes/passes.h"
#include "tile/regions.h"

namespace warpweld::tile {
namespace {

using namespace statement;

// The shared memory that only statements before this one use.
std::int64_t bytes_free_after(const Draft& draft, std::size_t position) {
  const Statements body = draft.function.body;
  std::int64_t bytes = 0;
  for (std::size_t index = 0; index < draft.function.buffers.size(); ++index) {
    const auto id = static_cast<BufferId>(index);
    if (draft[id].scope != Scope::Shared || !touches(body.first(position), id) ||
        touches(body.subspan(position), id))
      continue;
    bytes += draft.elements(id) * size_of(draft[id].dtype) * draft.stages_of(id);
  }
  return bytes;
}

}  // namespace

void stage_results(Draft& draft) {
  if (draft.function.is_specialised) return;  // Its tiles share no memory.
  Block& body = draft.function.body;
  for (std::size_t position = 0; position < body.size(); ++position) {
    auto* copy = as<Copy>(body[position]);
    if (copy == nullptr || !draft.layouts.contains(copy->source.buffer) ||
        !is_whole(draft.function, copy->source))
      continue;
    const Region result = copy->source;
    const Buffer target = draft[copy->destination.buffer];
    const bool gains = target.scope == Scope::Global && (size_of(target.dtype) <= 2 || copy->atomic);
    const std::int64_t bytes = draft.elements(result.buffer) * size_of(target.dtype);
    if (!gains || bytes > bytes_free_after(draft, position)) continue;
    const Location location = body[position].location;
    copy->source = draft.whole(
        draft.add_buffer("result", Scope::Shared, target.dtype, draft.shape(result.buffer), location));
    body.insert(body.begin() + static_cast<std::ptrdiff_t>(position), {Copy{result, copy->source}, location});
  }
}

}  // namespace warpweld::tile
