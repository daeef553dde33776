// Brings a segment's axes into the form that schedulers and the segmenter expect.
#include <algorithm>

#include "schedule/access.h"

namespace warpweld {
namespace {

struct Split {
  int axis;
  Expr outer, inner;
};

// An axis that `e` divides by a factor of its extent.
std::optional<Split> find_split(const Expr& e, const Shape& extents, Axes candidates) {
  for (const Monomial& monomial : e.monomials()) {
    for (const AtomPtr& atom : monomial.factors) {
      if (atom->on_host || atom->kind == AtomKind::Variable) continue;
      if (auto deeper = find_split(atom->left, extents, candidates)) return deeper;
      if ((atom->kind != AtomKind::FloorDiv && atom->kind != AtomKind::Mod) || !on_host(atom->right))
        continue;
      for (const int axis : (axes_in(atom->left) & candidates).list()) {
        const auto stride = stride_of(atom->left, Role::Axis, axis);
        const auto ratio = stride ? exact_quotient(atom->right, *stride) : std::nullopt;
        const auto others = ratio ? exact_quotient(extents[axis], *ratio) : std::nullopt;
        if (!others) continue;
        // The two factors have one sign. But it may be negative, and a sum such as n - k + 1 does not show
        // it.
        for (const int sign : {1, -1}) {
          const Expr inner = *ratio * sign, outer = *others * sign;
          if ((provably_nonnegative(inner) || provably_nonnegative(outer)) && inner != 1 && outer != 1)
            return Split{axis, outer, inner};
        }
      }
    }
  }
  return {};
}

Segment split_axes(Segment segment) {
  while (segment.extents.size() < Axes::capacity) {
    Axes candidates = segment.all();
    for (const TermId id : segment.find<term::Combine>()) {
      // The parts of an axis may change places, which a scan cannot follow.
      if (segment.combine(id).is_scan) candidates = candidates - segment.combine(id).along;
    }
    std::optional<Split> split;
    for_each_expression(segment, [&](const Expr& e) {
      if (!split) split = find_split(e, segment.extents, candidates);
    });
    if (!split) break;
    Shape extents = segment.extents;
    extents[split->axis] = split->outer;
    extents.push_back(split->inner);
    std::vector<Expr> point = coordinates(extents);
    point[split->axis] = point[split->axis] * split->inner + point.back();
    segment = remap(segment, extents, point);
  }
  return segment;
}

// The axes but those of extent 1, outermost first. Of two axes, the largest access that has both decides.
std::vector<int> memory_order(const Segment& segment, const Facts& facts) {
  std::vector<Access> accesses = accesses_of(segment, facts);
  if (segment.reduces_or_scans()) {  // Reductions follow their loads.
    std::ranges::stable_partition(
        accesses, [&](const Access& access) { return !access.is_store() && access.axes == segment.all(); });
  }
  const auto belongs_outside = [&](int a, int b) -> std::optional<bool> {
    for (const Access& access : accesses) {
      if (!access.axes.contains(a) || !access.axes.contains(b)) continue;
      const std::int64_t step_a = std::abs(step_along(access.offset, a, facts)),
                         step_b = std::abs(step_along(access.offset, b, facts));
      if (step_a != 0 && step_b != 0 && step_a != step_b) return step_a > step_b;
    }
    return {};
  };
  std::vector<int> order;
  for (int axis = 0; axis < std::ssize(segment.extents); ++axis) {
    if (segment.extents[axis] == 1) continue;
    auto place = order.end();
    for (auto other = order.end(); other != order.begin();) {
      const std::optional<bool> outside = belongs_outside(axis, *--other);
      if (outside == false) break;
      if (outside == true) place = other;
    }
    order.insert(place, axis);
  }
  return order;
}

bool can_merge(const Segment& segment, int outer, int inner) {
  bool agree = true;
  const auto check = [&](Axes axes) { agree = agree && axes.contains(outer) == axes.contains(inner); };
  for (const Store& store : segment.stores) check(store.domain);
  for (const TermId id : segment.find<term::Combine>()) {
    check(segment.combine(id).domain);
    check(segment.combine(id).along);
  }
  for_each_expression(segment, [&](const Expr& e) {
    if (!agree) return;
    const std::optional<Expr> stride = stride_of(e, Role::Axis, inner);
    agree = stride && !mentions(*stride, Role::Axis, outer) &&
            stride_of(e, Role::Axis, outer) == *stride * segment.extents[inner];
  });
  return agree;
}

}  // namespace

Segment normalize(const Segment& original, const Facts& facts) {
  const Segment segment = split_axes(original);
  Shape extents;
  std::vector<int> innermost;  // Of the old axes that each new one joins. It stands for them all.
  for (const int axis : memory_order(segment, facts)) {
    if (!innermost.empty() && can_merge(segment, innermost.back(), axis)) {
      extents.back() *= segment.extents[axis];
      innermost.back() = axis;
    } else {
      extents.push_back(segment.extents[axis]);
      innermost.push_back(axis);
    }
  }
  std::vector<Expr> point(segment.extents.size());
  for (int i = 0; i < std::ssize(extents); ++i) point[innermost[i]] = axis(i, extents[i]);
  return remap(segment, extents, point);
}

}  // namespace warpweld
