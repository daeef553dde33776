#include "schedule/emit/emitter.h"

#include <algorithm>

#include "kernel/unrolling.h"
#include "schedule/access.h"

namespace warpweld {
namespace {

// Leaves room for the lanes and tiles that reach past the end.
constexpr std::int64_t narrow_index_limit = (std::int64_t{1} << 31) - (1 << 18);

// Whether `e`, and all that it divides or compares, stays narrow. A view of a value that is never stored can
// count far beyond the tensors that it reads.
Expr stays_narrow(const Expr& e) {
  Expr fits =
      less(highest(e).value_or(0), narrow_index_limit) * less(-lowest(e).value_or(0), narrow_index_limit);
  for (const Monomial& monomial : e.monomials()) {
    for (const AtomPtr& atom : monomial.factors) {
      if (!atom->on_host) fits *= stays_narrow(atom->left) * stays_narrow(atom->right);
    }
  }
  return fits;
}

// The scheduler, the reducers and the costliest operator: enough to tell kernels apart in a profile.
std::string kernel_name(std::string_view scheduler, const Segment& segment) {
  std::vector<std::string_view> words = {scheduler};
  const ScalarOpTraits* costliest = nullptr;
  for (const Term& term : segment.terms) {
    if (const auto* combine = term.as<term::Combine>()) {
      if (std::ranges::count(words, traits(combine->reducer).name) == 0)
        words.push_back(traits(combine->reducer).name);
    } else if (const auto* elementwise = term.as<term::Elementwise>()) {
      if (costliest == nullptr || traits(elementwise->op).cost > costliest->cost)
        costliest = &traits(elementwise->op);
    }
  }
  if (costliest != nullptr) words.push_back(costliest->name);
  if (words.size() == 1 && !segment.multiplies()) words.emplace_back("copy");
  return join(words, "_");
}

}  // namespace

DType choose_index_dtype(const Segment& segment, const Target& target, const std::vector<Buffer>& buffers) {
  Expr fits = less(segment.points(segment.all()), narrow_index_limit);
  for (const Access& access : accesses_of(segment, target.facts)) {
    fits *= less(buffers[index_of(access.buffer)].span, narrow_index_limit);
  }
  for_each_expression(segment, [&](const Expr& e) { fits *= on_host(e) ? 1 : stays_narrow(e); });
  return !target.force_wide_offsets && target.facts.holds(fits) ? DType::Int32 : DType::Int64;
}

Emitter::Emitter(const Segment& segment, const Target& target, std::vector<Buffer>& buffers, int threads,
                 int width)
    : own_builder_(std::make_unique<KernelBuilder>(choose_index_dtype(segment, target, buffers), threads)),
      segment(segment),
      target(target),
      facts(target.facts),
      b(*own_builder_),
      width(width),
      lane(b.counter("lane", width)),
      buffers_(buffers) {}

Emitter::Emitter(const Segment& segment, Emitter& host, int width)
    : segment(segment),
      target(host.target),
      facts(host.facts),
      b(host.b),
      width(width),
      lane(b.counter("lane", width)),
      buffers_(host.buffers_) {}

Value Emitter::pointer(BufferId id) {
  if (const auto known = pointers_.find(id); known != pointers_.end()) return known->second;
  // A call whose written arguments overlap others never reaches a kernel, and within one buffer an element is
  // only written by the thread that read it.
  const Buffer& buffer = buffers_[index_of(id)];
  const bool written = segment.writes(id);
  const Type type = concat(written ? "" : "const ", type_of(buffer.dtype), "* __restrict__");
  const Value parameter =
      b.parameter(written ? "out" : "in", type, argument::Pointer{id, written, buffer.phase});
  return pointers_.emplace(id, parameter).first->second;
}

BufferId Emitter::workspace(Buffer::Kind kind, DType dtype, const Expr& elements) {
  buffers_.push_back({kind, dtype, elements});
  return static_cast<BufferId>(buffers_.size() - 1);
}

Value Emitter::workspace_pointer(std::string_view hint, BufferId buffer, bool written) {
  return b.parameter(hint, type_of(buffers_[index_of(buffer)].dtype) + "*",
                     argument::Pointer{buffer, written});
}

Value Emitter::scratch(std::int64_t bytes) {
  if (bytes > scratch_bytes_) scratch_ = b.shared("scratch", "u8", scratch_bytes_ = bytes);
  return *scratch_;
}

KernelSource Emitter::finish(std::string_view scheduler, Grid grid, int resident_blocks) && {
  return with_large_loops_rolled(
      std::move(b).finish(kernel_name(scheduler, segment), std::move(grid), resident_blocks));
}

bool Place::varies_by_lane(const Expr& e) const {
  return lane != 0 && mentions(e, Role::Local, lane.as_atom()->variable.id);
}

Expr Place::at_lane(const Expr& e, std::int64_t which) const {
  if (!varies_by_lane(e)) return e;
  return substitute(e, [&](const Variable& v) {
    return v.role == Role::Local && v.id == lane.as_atom()->variable.id ? std::optional<Expr>(which)
                                                                        : std::nullopt;
  });
}

Axes Place::lane_axes() const {
  Axes axes;
  for (int axis = 0; axis < std::ssize(coordinates); ++axis) {
    if (varies_by_lane(coordinates[axis])) axes |= Axes::only(axis);
  }
  return axes;
}

}  // namespace warpweld
