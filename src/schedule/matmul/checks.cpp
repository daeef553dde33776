#include "schedule/matmul/checks.h"

#include <algorithm>

#include "schedule/access.h"
#include "schedule/matmul/follow_up.h"
#include "schedule/schedulers.h"

namespace warpweld::matmul {

std::optional<Segment> take_checks(Segment& segment, const std::vector<TermId>& checks) {
  const std::vector<TermId> needed = needed_for(segment, checks, {});
  const auto is_computed_later = [&](TermId id) {
    return segment[id].as<term::Matmul>() != nullptr || segment[id].as<term::Combine>() != nullptr;
  };
  const auto is_looked_up = [&](TermId id) { return !segment[id].inputs.empty(); };
  Axes axes;
  for (const TermId id : checks) axes |= segment[id].axes;
  if (checks.empty() || axes == segment.all() || std::ranges::any_of(needed, is_computed_later) ||
      std::ranges::any_of(segment.find<term::Load>(), is_looked_up))
    return {};

  Shape extents = segment.extents;
  for (const int axis : (segment.all() - axes).list()) extents[axis] = 1;
  Segment loop{segment.extents, segment.terms, {}};
  for (const TermId id : checks) {
    loop.stores.push_back(
        {{}, segment[id].dtype, flatten(segment, axes, coordinates(loop.extents)), id, axes});
    std::get<term::Checked>(segment.terms[index_of(id)].op).condition = 0;
  }
  return remap(loop, extents, coordinates(extents));
}

// A loop computes only what it stores.
std::vector<KernelSource> lower_checks(Segment checks, const Target& target, std::vector<Buffer>& buffers) {
  for (Store& store : checks.stores)
    store.buffer = add_workspace(buffers, store.dtype, checks.points(checks.all()));
  return lower_follow_up(normalize(checks, target.facts), target, buffers);
}

}  // namespace warpweld::matmul
