#include "tile/element_loops.h"

#include <algorithm>
#include <utility>

namespace warpweld::tile {
namespace {

using namespace statement;

// Null if the box has all the extents that the loop has.
Term lies_in(const Box& box, const std::vector<Term>& extents, const std::vector<Term>& offsets) {
  Term inside;
  for (std::size_t i = 0; i < offsets.size(); ++i) {
    if (same(box.extents[i], extents[i])) continue;
    const Term here = tile::apply(ScalarOp::Less, {offsets[i], box.extents[i]});
    inside = inside ? tile::apply(ScalarOp::And, {inside, here}) : here;
  }
  return inside;
}

}  // namespace

Statement counted_loop(VariableId counter, Term count, LoopKind kind, Block body, const Location& location) {
  return {For{.counter = counter,
              .begin = integer(0),
              .end = std::move(count),
              .step = integer(1),
              .kind = kind,
              .body = std::move(body)},
          location};
}

Block in_order(Parallel loop, LoopKind innermost, const Location& location) {
  Block nest = std::move(loop.body);
  LoopKind kind = innermost;
  for (std::size_t i = loop.counters.size(); i-- > 0; kind = LoopKind::Serial)
    nest = {counted_loop(loop.counters[i], loop.extents[i], kind, nest, location)};
  return nest;
}

void ElementLoops::for_each(const std::vector<Term>& extents, const Action& action) {
  Parallel loop{.extents = extents};
  std::vector<Term> offsets;
  for (const Term& extent : extents) {
    loop.counters.push_back(draft_.add_variable("i", promoted(extent->dtype, DType::Int32)));
    offsets.push_back(draft_.read(loop.counters.back()));
  }
  loop.body = {{action(offsets), location_}};
  if (worker_ == Worker::Block) return out_.push_back({std::move(loop), location_});
  const LoopKind kind =
      is<Print>(loop.body.front()) ? LoopKind::Serial : LoopKind::Vectorized;  // Lines have an order.
  std::ranges::move(in_order(std::move(loop), kind, location_), std::back_inserter(out_));
}

void ElementLoops::copy(const Match& boxes, std::optional<Combiner> atomic) {
  const Box &from = boxes.source, &to = boxes.destination;
  const std::vector<Term> extents = boxes.extents();
  for_each(extents, [&](const std::vector<Term>& offsets) {
    Term value = draft_.load(from.buffer, from.at(offsets));
    if (const Term inside = lies_in(from, extents, offsets))
      value = tile::apply(ScalarOp::Where, {inside, value, zero(value->dtype)});
    Statement put{Store{to.buffer, to.at(offsets), value}, location_};
    if (atomic) put.action = Atomic{*atomic, to.buffer, to.at(offsets), value};
    if (const Term inside = lies_in(to, extents, offsets)) put.action = If{inside, {put}};
    return put.action;
  });
}

void ElementLoops::copy(BufferId source, BufferId destination) {
  copy(match(draft_.whole(source), draft_.whole(destination)));
}

void ElementLoops::expand(Statement statement) {
  if (const auto* fill = as<Fill>(statement)) {
    const Box box = box_of(fill->destination);
    for_each(box.extents, [&](const std::vector<Term>& offsets) {
      return Store{box.buffer, box.at(offsets), fill->value};
    });
  } else if (const auto* given = as<Copy>(statement)) {
    Match boxes = match(given->source, given->destination);
    const BufferId source = boxes.source.buffer;
    if (source == boxes.destination.buffer && draft_[source].scope != Scope::Global)  // The two may overlap.
      boxes.source = snapshot(boxes.source);
    copy(boxes, given->atomic);
  } else {
    out_.push_back(std::move(statement));
  }
}

// Copies a box of a tile to registers. An extent that varies gets room for the tile's.
Box ElementLoops::snapshot(const Box& source) {
  const Buffer tile = draft_[source.buffer];
  Shape shape;
  Box held{.extents = source.extents};
  for (int i = 0; i < std::ssize(source.axes); ++i) {
    shape.push_back(fixed_value(source.extents[i]).value_or(tile.shape[source.axes[i]].constant_part()));
    held.corner.push_back(integer(0));
    held.axes.push_back(i);
  }
  held.buffer = draft_.add_buffer(tile.name, worker_ == Worker::Block ? Scope::Fragment : Scope::Local,
                                  tile.dtype, shape, location_);
  copy({source, held});
  return held;
}

}  // namespace warpweld::tile
