#include "schedule/access.h"

#include <algorithm>

#include "base/device.h"
#include "base/expr_parts.h"

namespace warpweld {

std::vector<Access> accesses_of(const Segment& segment, const Facts& facts) {
  std::vector<Access> accesses;
  const auto add = [&](BufferId buffer, DType dtype, const Expr& offset, Axes axes,
                       std::optional<TermId> load, const Expr& condition) {
    accesses.push_back({buffer, dtype, offset, axes, load, facts.hint(segment.points(axes)) * size_of(dtype),
                        condition != 1});
  };
  for (const Store& store : segment.stores)
    add(store.buffer, store.dtype, store.offset, store.domain, {}, store.condition);
  for (const TermId id : segment.find<term::Load>()) {
    const Term& term = segment[id];
    const term::Load& load = *term.as<term::Load>();
    Axes axes = axes_in(load.offset);
    for (const TermId index : term.inputs) axes |= segment[index].axes;
    add(load.buffer, term.dtype, load.offset, axes, id, load.condition);
  }
  std::ranges::stable_sort(accesses, std::greater(), &Access::bytes);
  return accesses;
}

Access largest_store(const Segment& segment, const Facts& facts) {
  const std::vector<Access> accesses = accesses_of(segment, facts);
  return *std::ranges::find_if(accesses, &Access::is_store);
}

bool is_major(const Segment& segment, TermId load) { return segment[load].axes == segment.all(); }

int major_load_bytes(const Segment& segment) {
  int bytes = 0;
  for (const TermId load : segment.find<term::Load>())
    bytes += is_major(segment, load) ? size_of(segment[load].dtype) : 0;
  return bytes;
}

int vector_width(const Segment& segment, const Facts& facts) {
  const std::vector<Access> accesses = accesses_of(segment, facts);
  int widest = size_of(accesses.front().dtype);
  for (const Access& access : accesses) {
    if (access.axes == segment.all()) widest = std::max(widest, size_of(access.dtype));
  }
  return vector_bytes / widest;
}

std::int64_t step_along(const Expr& offset, int axis, const Facts& facts) {
  if (const auto stride = stride_of(offset, Role::Axis, axis); stride && on_host(*stride))
    return facts.hint(*stride);
  const auto at = [&](std::int64_t position) {
    return facts.hint(substitute(offset, [&](const Variable& v) -> std::optional<Expr> {
      if (v.role == Role::Symbol) return {};
      return v.role == Role::Axis && v.id == axis ? position : 0;
    }));
  };
  return at(1) - at(0);
}

std::optional<int> contiguous_axis(const Access& access, const Facts& facts) {
  std::optional<int> innermost;
  for (const int axis : access.axes.list()) {
    if (std::abs(step_along(access.offset, axis, facts)) == 1) innermost = axis;
  }
  return innermost;
}

Axes contiguous_run(const Segment& segment, const Expr& offset, Axes axes) {
  if (axes.empty()) return {};
  Axes run;
  while (!(axes - run).empty() && stride_of(offset, Role::Axis, (axes - run).last()) == segment.points(run)) {
    run |= Axes::only((axes - run).last());
  }
  return run.empty() ? Axes::only(axes.last()) : run;
}

std::vector<Access> stageable_accesses(const Segment& segment, const Facts& facts) {
  const std::vector<Access> accesses = accesses_of(segment, facts);
  const Expr position = offset_of(coordinates(segment.extents), contiguous_strides(segment.extents));
  std::vector<Access> stageable;
  std::ranges::copy_if(accesses, std::back_inserter(stageable), [&](const Access& access) {
    const bool is_alone =
        !segment.writes(access.buffer) || std::ranges::count(accesses, access.buffer, &Access::buffer) == 1;
    return !access.is_conditional && is_alone && on_host(access.offset - position);
  });
  return stageable;
}

bool is_aligned(const Expr& e, int unit, Facts& facts) {
  // A remainder by a multiple of the unit is as aligned as its dividend, which other terms may then cancel.
  for (const Monomial& monomial : e.monomials()) {
    const Atom& atom = *monomial.factors.front();
    const std::int64_t scale = monomial.coefficient % unit;  // Whole, it would overflow in nested remainders.
    if (monomial.factors.size() == 1 && atom.kind == AtomKind::Mod && atom.right * scale % unit == 0)
      return is_aligned(e - to_expr(monomial) + atom.left * scale, unit, facts);
  }
  // One guard for all, so that calls which fail for different reasons share a variant.
  Expr all_multiples = 1;
  for (const auto& [device, factor] : host_factors(e)) all_multiples *= equal(factor % unit, 0);
  return facts.is_sure(all_multiples);
}

bool adds_vectors(const Segment& segment, const Store& store, Facts& facts) {
  const int last = segment.all().last();
  if (store.scatters != Scattering::Sum || store.dtype != DType::Float32 || store.condition != 1 ||
      last < 0 || stride_of(store.offset, Role::Axis, last) != 1)
    return false;
  bool shares_indices = true;
  for_each_variable(store.offset, [&](const Variable& v) {
    if (v.role == Role::Datum) shares_indices &= !segment[static_cast<TermId>(v.id)].axes.contains(last);
  });
  return shares_indices && facts.is_multiple(segment.extents[last], atomic_lanes) &&
         is_aligned(at_start_of(Axes::only(last), store.offset), atomic_lanes, facts);
}

Expr bytes_stored(const Segment& segment) {
  Expr bytes;
  for (const Store& store : segment.stores) bytes += segment.points(store.domain) * size_of(store.dtype);
  return bytes;
}

Expr bytes_moved(const Segment& segment, const std::vector<Buffer>& buffers) {
  std::map<std::pair<BufferId, bool>, Expr> elements;  // Stored or loaded.
  for (const TermId id : segment.find<term::Load>())
    elements[{segment[id].as<term::Load>()->buffer, false}] += segment.points(segment[id].axes);
  for (const Store& store : segment.stores) elements[{store.buffer, true}] += segment.points(store.domain);
  for (const TermId id : segment.find<term::Matmul>()) {
    const term::Matmul& product = *segment[id].as<term::Matmul>();
    for (const term::Factor& factor : {product.left, product.right})
      elements[{factor.buffer, false}] += segment.points(axes_in(factor.offset)) * product.depth;
    if (product.groups && !product.groups->cuts_depth)  // At most.
      elements[{product.right.buffer, false}] *= min(product.groups->count, product.groups->rows);
    if (product.bias)
      elements[{product.bias->buffer, false}] += segment.points(axes_in(product.bias->offset));
  }
  Expr bytes;
  for (const auto& [access, count] : elements) {
    const Buffer& buffer = buffers[index_of(access.first)];
    bytes += min(count, buffer.span) * size_of(buffer.dtype);
  }
  return bytes;
}

}  // namespace warpweld
