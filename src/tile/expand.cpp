#include "tile/expand.h"

#include <algorithm>
#include <utility>

#include "tile/divergence.h"
#include "tile/passes.h"
#include "tile/regions.h"
#include "tile/terms.h"

namespace warpweld::tile {
namespace {

using namespace statement;

// Nested loops for one thread, the innermost of a given kind.
Statement serial_loops(Draft& draft, const std::vector<Term>& extents, LoopKind innermost,
                       const Location& location, const ElementAction& action) {
  Statement element = parallel_loop(draft, extents, location, action);
  const Parallel loop = std::get<Parallel>(std::move(element.action));
  Statement nest = loop.body.front();
  for (std::size_t i = extents.size(); i-- > 0;) {
    const LoopKind kind = i + 1 == extents.size() ? innermost : LoopKind::Serial;
    nest = {For{loop.counters[i], size(0), extents[i], size(1), kind, 0, {nest}}, location};
  }
  return nest;
}

// Null if all of the matched extents lie in the box.
Term lies_in(const Box& box, const Match& both, const std::vector<Term>& offsets) {
  Term inside;
  for (std::size_t i = 0; i < offsets.size(); ++i) {
    if (same(box.extents[i], both.extents[i])) continue;
    const Term here = tile::apply(ScalarOp::Less, {offsets[i], box.extents[i]});
    inside = inside ? tile::apply(ScalarOp::And, {inside, here}) : here;
  }
  return inside;
}

// The extents of a Copy or a Fill, and what it does at each element.
struct Elementwise {
  std::vector<Term> extents;
  ElementAction action;
};

Elementwise elements_of(const Draft& draft, const Statement& statement) {
  const Location location = statement.location;
  if (const auto* fill = as<Fill>(statement)) {
    const Box box = box_of(fill->destination);
    return {box.extents, [box, value = fill->value, location](const std::vector<Term>& offsets) {
              return Statement{Store{box.buffer, box.at(offsets), value}, location};
            }};
  }
  const Copy& copy = std::get<Copy>(statement.action);
  const Match both = match(draft.function, copy.source, copy.destination, location);
  return {both.extents, [&draft, both, atomic = copy.atomic, location](const std::vector<Term>& offsets) {
            Term value = draft.load(both.source.buffer, both.source.at(offsets));
            if (const Term inside = lies_in(both.source, both, offsets))
              value = tile::apply(ScalarOp::Where, {inside, value, constant(std::int64_t{0}, value->dtype)});
            const Box& to = both.destination;
            const Statement put = atomic
                                      ? Statement{Atomic{*atomic, to.buffer, to.at(offsets), value}, location}
                                      : Statement{Store{to.buffer, to.at(offsets), value}, location};
            const Term inside = lies_in(to, both, offsets);
            return inside ? Statement{If{inside, {put}}, location} : put;
          }};
}

// Narrow floats are combined in float32.
DType working_dtype(const Draft& draft, const Region& source, const Region& destination) {
  const auto zero = [&](const Region& region) {
    return constant(std::int64_t{0}, draft[region.buffer].dtype);
  };
  return computed_as(tile::apply(ScalarOp::Add, {zero(source), zero(destination)})->dtype);
}

// The position among a box's axes of an axis of its buffer, unless the box is flat along it.
std::optional<int> position_of(const Box& box, int axis) {
  const auto place = std::ranges::find(box.axes, axis < 0 ? axis + std::ssize(box.corner) : axis);
  return place == box.axes.end() ? std::nullopt : std::optional<int>(place - box.axes.begin());
}

// The fold gets fragments of its own, so that its source and destination may be anywhere.
void expand_reduce(Draft& draft, const Reduce& reduce, const Location& location, Block& out) {
  const Box source = box_of(reduce.source);
  const DType dtype = working_dtype(draft, reduce.source, reduce.destination);
  Shape shape = source.fixed_extents();
  BufferId result = draft.add_buffer("terms", Scope::Fragment, dtype, shape, location);
  out.push_back(parallel_loop(draft, source.extents, location, [&](const std::vector<Term>& offsets) {
    const Term value = cast(draft.load(source.buffer, source.at(offsets)), dtype);
    const bool takes_magnitude = reduce.combiner == Combiner::AbsSum || reduce.combiner == Combiner::AbsMax;
    return Statement{Store{result, offsets, takes_magnitude ? tile::apply(ScalarOp::Abs, {value}) : value},
                     location};
  }));
  if (const auto axis = position_of(source, reduce.axis)) {
    shape.erase(shape.begin() + *axis);
    const BufferId terms =
        std::exchange(result, draft.add_buffer("total", Scope::Fragment, dtype, shape, location));
    out.push_back({Fold{reduce.combiner, terms, result, *axis}, location});
  }
  const Box to = match(draft.function, draft.whole(result), reduce.destination, location).destination;
  out.push_back(parallel_loop(draft, to.extents, location, [&](const std::vector<Term>& offsets) {
    Term value = draft.load(result, offsets);
    if (!reduce.clear) value = combine(reduce.combiner, draft.load(to.buffer, to.at(offsets)), value);
    return Statement{Store{to.buffer, to.at(offsets), value}, location};
  }));
}

// In each step an element takes in the sum of as many more as it has already.
void expand_sums(Draft& draft, const CumulativeSum& sums, const Location& location, Block& out) {
  using enum ScalarOp;
  const Box box = match(draft.function, sums.source, sums.destination, location).source;
  const DType dtype = working_dtype(draft, sums.source, sums.destination);
  const Shape shape = box.fixed_extents();
  BufferId from = draft.add_buffer("sums", Scope::Shared, dtype, shape, location);
  BufferId to = draft.add_buffer("sums", Scope::Shared, dtype, shape, location);
  out.push_back(parallel_copy(draft, {box.region(), draft.whole(from)}, location));
  const std::optional<int> axis = position_of(box, sums.axis);
  for (std::int64_t distance = 1; axis && distance < shape[*axis]; distance *= 2, std::swap(from, to)) {
    out.push_back(parallel_loop(draft, box.extents, location, [&](const std::vector<Term>& here) {
      std::vector<Term> there = here;
      const Term& other = there[*axis] =
          tile::apply(Add, {here[*axis], size(sums.reverse ? distance : -distance)});
      const Term exists = sums.reverse ? tile::apply(Less, {other, box.extents[*axis]})
                                       : tile::apply(GreaterEqual, {other, size(0)});
      const Term own = draft.load(from, here);
      return Statement{
          Store{to, here,
                tile::apply(Where, {exists, tile::apply(Add, {draft.load(from, there), own}), own})},
          location};
    }));
  }
  out.push_back(parallel_copy(draft, {draft.whole(from), sums.destination}, location));
}

// The two regions of a copy within one tile may overlap.
void read_before_writing(Draft& draft, Copy& copy, const Location& location, Block& out) {
  const Box source = match(draft.function, copy.source, copy.destination, location).source;
  const Buffer tile = draft[source.buffer];
  if (source.buffer != copy.destination.buffer || tile.scope == Scope::Global || !source.is_fixed()) return;
  copy.source =
      draft.whole(draft.add_buffer(tile.name, Scope::Fragment, tile.dtype, source.fixed_extents(), location));
  out.push_back(parallel_copy(draft, {source.region(), copy.source}, location));
}

Statement print_elements(Draft& draft, const std::string& message, BufferId buffer,
                         const Location& location) {
  std::vector<Term> extents;
  for (const Expr& extent : draft[buffer].shape) extents.push_back(size(extent));
  return serial_loops(draft, extents, LoopKind::Serial, location, [&](const std::vector<Term>& indices) {
    return Statement{Print{message, draft.load(buffer, indices), indices}, location};
  });
}

// A thread cannot reach the others' registers.
void expand_print(Draft& draft, const Print& print, bool is_own, const Location& location, Block& out) {
  BufferId buffer = std::get<BufferId>(print.subject);
  if (draft[buffer].scope == Scope::Fragment && !is_own) {
    const BufferId fragment = buffer;
    buffer = draft.add_buffer(draft[fragment].name, Scope::Shared, draft[fragment].dtype,
                              draft.shape(fragment), location);
    out.push_back({Copy{draft.whole(fragment), draft.whole(buffer)}, location});
  }
  out.push_back(print_elements(draft, print.message, buffer, location));
}

void expand_serially(Draft& draft, Statement statement, bool is_own, Block& out) {
  if (is_own && is<Copy, Fill>(statement)) {
    const auto [extents, action] = elements_of(draft, statement);
    statement = serial_loops(draft, extents, LoopKind::Vectorized, statement.location, action);
  }
  out.push_back(std::move(statement));
}

}  // namespace

ScalarOp operator_of(Combiner combiner) {
  switch (combiner) {
    case Combiner::Max:
    case Combiner::AbsMax: return ScalarOp::Maximum;
    case Combiner::Min: return ScalarOp::Minimum;
    case Combiner::And: return ScalarOp::And;
    case Combiner::Or: return ScalarOp::Or;
    case Combiner::Xor: return ScalarOp::Xor;
    default: return ScalarOp::Add;
  }
}

Term combine(Combiner combiner, Term a, Term b) {
  return tile::apply(operator_of(combiner), {std::move(a), std::move(b)});
}

Statement parallel_loop(Draft& draft, const std::vector<Term>& extents, const Location& location,
                        const ElementAction& action) {
  Parallel loop{{}, extents};
  std::vector<Term> offsets;
  for (const Term& extent : extents) {
    loop.counters.push_back(draft.add_variable("i", std::max(extent->dtype, DType::Int32)));
    offsets.push_back(draft.read(loop.counters.back()));
  }
  loop.body = {action(offsets)};
  return {std::move(loop), location};
}

Statement parallel_copy(Draft& draft, const Copy& copy, const Location& location) {
  const auto [extents, action] = elements_of(draft, {copy, location});
  return parallel_loop(draft, extents, location, action);
}

void expand_private_copies(Draft& draft) {
  Block& body = draft.function.body;
  const auto is_local = [&](const Region& region) { return draft[region.buffer].scope == Scope::Local; };
  rewrite(body, [&](Statement statement, Block& out) {
    const auto* copy = as<Copy>(statement);
    const auto* fill = as<Fill>(statement);
    const bool is_own = copy != nullptr ? is_local(copy->source) || is_local(copy->destination)
                                        : fill != nullptr && is_local(fill->destination);
    expand_serially(draft, std::move(statement), is_own, out);
  });
  Divergence(draft.function).rewrite(body, [&](Statement statement, bool is_own, Block& out) {
    if (const auto* print = as<Print>(statement);
        print != nullptr && std::holds_alternative<BufferId>(print->subject))
      return expand_print(draft, *print, is_own, statement.location, out);
    expand_serially(draft, std::move(statement), is_own, out);
  });
}

void expand_tile_operations(Draft& draft) {
  rewrite(draft.function.body, [&](Statement statement, Block& out) {
    if (const auto* reduce = as<Reduce>(statement))
      return expand_reduce(draft, *reduce, statement.location, out);
    if (const auto* sums = as<CumulativeSum>(statement))
      return expand_sums(draft, *sums, statement.location, out);
    if (auto* copy = as<Copy>(statement)) read_before_writing(draft, *copy, statement.location, out);
    if (is<Copy, Fill>(statement)) {
      const auto [extents, action] = elements_of(draft, statement);
      statement = parallel_loop(draft, extents, statement.location, action);
    }
    out.push_back(std::move(statement));
  });
}

void single_out_effects(Draft& draft) {
  Divergence(draft.function).rewrite(draft.function.body, [&](Statement statement, bool is_own, Block& out) {
    const auto* store = as<Store>(statement);
    if (is_own || !(is<Atomic, Print>(statement) || (store != nullptr && draft.in_memory(store->buffer))))
      return out.push_back(std::move(statement));
    const Location location = statement.location;
    auto* atomic = as<Atomic>(statement);
    if (atomic == nullptr || !atomic->previous)
      return out.push_back({Once{{std::move(statement)}}, location});

    const DType dtype = draft.function[*atomic->previous].dtype;
    const VariableId seen = draft.add_variable("seen", dtype), told = *std::exchange(atomic->previous, seen);
    const BufferId post = draft.add_buffer("post", Scope::Shared, dtype, {}, location);
    out.push_back({Once{{std::move(statement), {Store{post, {}, draft.read(seen)}, location}}}, location});
    out.push_back({Let{told, draft.load(post)}, location});
  });
}

}  // namespace warpweld::tile
