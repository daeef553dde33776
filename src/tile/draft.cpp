#include "tile/draft.h"

#include <algorithm>

#include "base/expr_parts.h"

namespace warpweld::tile {

Shape Draft::shape(BufferId id) const {
  Shape extents;
  for (const Expr& extent : function[id].shape) extents.push_back(extent.constant_part());
  return extents;
}

std::int64_t Draft::elements(BufferId id) const { return product(function[id].shape).constant_part(); }

bool Draft::may_overlap(BufferId a, BufferId b) const {
  a = function.owner_of(a);
  b = function.owner_of(b);
  if (a == b) return true;
  if (function[a].scope == Scope::Global && function[b].scope == Scope::Global)
    return !is_restrict[index_of(a)] && !is_restrict[index_of(b)];
  if (!shared.contains(a) || !shared.contains(b)) return false;
  const SharedLayout &first = shared.at(a), &second = shared.at(b);
  return first.start < second.start + second.bytes && second.start < first.start + first.bytes;
}

bool Draft::may_change(BufferId id, Statements statements) const {
  const auto lets_others_in = [&](const Statement& each) {
    using namespace statement;
    if (const auto* call = as<Call>(each)) return call->kind != Callee::Pure;  // It may be a fence.
    return function.is_specialised && is<Arrive, Wait, Synchronize>(each);
  };
  if (in_memory(id) && !is_read_only(id) && any_statement(statements, lets_others_in)) return true;
  return std::ranges::any_of(accesses(statements), [&](const Access& access) {
    return access.writes() && may_overlap(id, access.buffer);
  });
}

bool Draft::is_read_only(BufferId id) const {
  for (std::size_t other = 0; other < uses.size(); ++other) {
    if (uses[other] == Use::Written && may_overlap(id, static_cast<BufferId>(other))) return false;
  }
  return function[id].scope == Scope::Global;
}

bool Draft::is_multiple(const Expr& e, std::int64_t divisor) const {
  const std::map<Expr, Expr> factor_of = host_factors(e);
  // A constant that settles the matter saves the guards on the other parts.
  const auto fails = [&](const auto& part) { return part.second.as_constant().value_or(0) % divisor != 0; };
  return std::ranges::none_of(factor_of, fails) && std::ranges::all_of(factor_of, [&](const auto& part) {
           return facts.is_multiple(part.second, divisor);
         });
}

int Draft::aligned_lanes(BufferId id, std::span<const Expr> point, int axis, int most) const {
  const Buffer& buffer = function[id];
  const bool is_argument = buffer.scope == Scope::Global;
  if (is_argument ? !facts.holds(equal(buffer.strides[axis], 1)) : axis + 1 != std::ssize(point)) return 1;
  Expr others = 0;
  for (int other = 0; other < std::ssize(point); ++other) {
    if (other != axis) others += point[other] * (is_argument ? buffer.strides[other] : buffer.shape.back());
  }
  const Expr start_bytes = is_argument ? buffer.phase : buffer.shape.back() * size_of(buffer.dtype);
  const auto is_aligned = [&](std::int64_t lanes) {
    return is_multiple(point[axis], lanes) && is_multiple(others, lanes) &&
           is_multiple(start_bytes, lanes * size_of(buffer.dtype));
  };
  int lanes = std::min(most, vector_bytes / size_of(buffer.dtype));
  while (lanes > 1 && !is_aligned(lanes)) lanes /= 2;
  return lanes;
}

BufferId Draft::add_buffer(std::string name, Scope scope, DType dtype, const Shape& shape,
                           Location location) {
  function.buffers.push_back({.name = std::move(name),
                              .scope = scope,
                              .dtype = dtype,
                              .shape = {shape.begin(), shape.end()},
                              .location = std::move(location),
                              .is_declared = false});
  return static_cast<BufferId>(function.buffers.size() - 1);
}

VariableId Draft::add_variable(std::string name, DType dtype) {
  function.variables.push_back({std::move(name), dtype});
  return static_cast<VariableId>(function.variables.size() - 1);
}

Term Draft::read(VariableId id) const { return tile::read(id, function[id].dtype); }
Term Draft::load(BufferId id, std::vector<Term> indices) const {
  return tile::load(id, function[id], std::move(indices));
}
Region Draft::whole(BufferId id) const { return tile::whole(id, function[id]); }

}  // namespace warpweld::tile
