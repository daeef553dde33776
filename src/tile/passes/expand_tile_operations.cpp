#include <algorithm>
#include <utility>

#include "tile/element_loops.h"
#include "tile/passes/passes.h"

namespace warpweld::tile {
namespace {

using namespace statement;

// Narrow floats are combined in float32.
DType working_dtype(const Draft& draft, const Region& source, const Region& destination) {
  const Term sum =
      tile::apply(ScalarOp::Add, {zero(draft[source.buffer].dtype), zero(draft[destination.buffer].dtype)});
  return computed_as(sum->dtype);
}

// The position among a box's axes of an axis of its buffer, unless the box is flat along it.
std::optional<int> position_of(const Box& box, int axis) {
  const auto place = std::ranges::find(box.axes, axis < 0 ? axis + std::ssize(box.corner) : axis);
  return place == box.axes.end() ? std::nullopt : std::optional<int>(place - box.axes.begin());
}

// The fold gets fragments of its own, so that its source and destination may be anywhere.
void expand_reduce(Draft& draft, const Reduce& reduce, const Location& location, Block& out) {
  ElementLoops loops(draft, location, out);
  const Box source = box_of(reduce.source), to = match(reduce).destination;
  const DType dtype = working_dtype(draft, reduce.source, reduce.destination);
  const bool skips_nan = reduce.skips_nan && is_float(dtype);
  Shape shape = source.fixed_extents();
  const BufferId terms = draft.add_buffer("terms", Scope::Fragment, dtype, shape, location);
  loops.for_each(source.extents, [&](const std::vector<Term>& offsets) {
    const Term value = cast(draft.load(source.buffer, source.at(offsets)), dtype);
    const bool takes_magnitude = reduce.combiner == Combiner::AbsSum || reduce.combiner == Combiner::AbsMax;
    return Store{terms, offsets, takes_magnitude ? tile::apply(ScalarOp::Abs, {value}) : value};
  });
  BufferId total = terms;
  if (const auto axis = position_of(source, reduce.axis)) {
    shape.erase(shape.begin() + *axis);
    total = draft.add_buffer("total", Scope::Fragment, dtype, shape, location);
    out.push_back({Fold{reduce.combiner, terms, total, *axis, skips_nan}, location});
  }
  loops.for_each(to.extents, [&](const std::vector<Term>& offsets) {
    Term value = draft.load(total, offsets);
    if (!reduce.clear)
      value = tile::apply(operator_of(reduce.combiner, skips_nan),
                          {draft.load(to.buffer, to.at(offsets)), value});
    return Store{to.buffer, to.at(offsets), value};
  });
}

// In each step an element takes in the sum of as many more as it has already.
void expand_sums(Draft& draft, const CumulativeSum& sums, const Location& location, Block& out) {
  using enum ScalarOp;
  ElementLoops loops(draft, location, out);
  const Match boxes = match(sums.source, sums.destination);
  const DType dtype = working_dtype(draft, sums.source, sums.destination);
  const Shape shape = boxes.source.fixed_extents();
  BufferId from = draft.add_buffer("sums", Scope::Shared, dtype, shape, location);
  BufferId to = draft.add_buffer("sums", Scope::Shared, dtype, shape, location);
  loops.copy({boxes.source, box_of(draft.whole(from))});
  const std::optional<int> axis = position_of(boxes.source, sums.axis);
  for (std::int64_t distance = 1; axis && distance < shape[*axis]; distance *= 2, std::swap(from, to)) {
    loops.for_each(boxes.source.extents, [&](const std::vector<Term>& here) {
      std::vector<Term> there = here;
      there[*axis] = tile::apply(Add, {here[*axis], integer(sums.reverse ? distance : -distance)});
      const Term exists = sums.reverse ? tile::apply(Less, {there[*axis], integer(shape[*axis])})
                                       : tile::apply(GreaterEqual, {there[*axis], integer(0)});
      const Term own = draft.load(from, here), sum = tile::apply(Add, {draft.load(from, there), own});
      return Store{to, here, tile::apply(Where, {exists, sum, own})};
    });
  }
  loops.copy({box_of(draft.whole(from)), boxes.destination});
}

}  // namespace

void expand_tile_operations(Draft& draft) {
  rewrite(draft.function.body, [&](Statement statement, Block& out) {
    const Location location = statement.location;
    if (const auto* reduce = as<Reduce>(statement)) return expand_reduce(draft, *reduce, location, out);
    if (const auto* sums = as<CumulativeSum>(statement)) return expand_sums(draft, *sums, location, out);
    ElementLoops(draft, location, out).expand(std::move(statement));
  });
}

}  // namespace warpweld::tile
