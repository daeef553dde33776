#include "schedule/matmul/geometry.h"

#include <algorithm>

namespace warpweld::matmul {
namespace {

Expr stride_along(const Expr& offset, int axis) { return stride_of(offset, Role::Axis, axis).value(); }

// In the order of an offset's strides.
Side side_of(const Segment& segment, Axes axes, const Expr& offset, const Facts& facts) {
  Side side{axes.list(), {}};
  std::ranges::stable_sort(side.axes, std::greater(),
                           [&](int axis) { return facts.hint(stride_along(offset, axis)); });
  for (const int axis : side.axes) side.extents.push_back(segment.extents[axis]);
  return side;
}

// The innermost axes that are one run for each of the offsets.
Side innermost_run(Side side, const std::vector<Expr>& offsets) {
  if (side.axes.empty()) return side;
  for (const Expr& offset : offsets) side = runs_of(side, offset).back().side;
  return side;
}

}  // namespace

Axes Side::set() const {
  Axes all;
  for (const int axis : axes) all |= Axes::only(axis);
  return all;
}

Expr Side::index_of(const std::vector<Expr>& point) const {
  Expr index;
  for (std::size_t i = 0; i < axes.size(); ++i) index = index * extents[i] + point[axes[i]];
  return index;
}

void Side::set_point(const Expr& index, std::vector<Expr>& point) const {
  Expr rest = index;
  for (std::size_t i = axes.size(); i-- > 0; rest = rest / extents[i])
    point[axes[i]] = i == 0 ? rest : rest % extents[i];
}

bool is_strided(const Expr& offset, Facts& facts) {
  return std::ranges::all_of(axes_in(offset).list(), [&](int axis) {
    const std::optional<Expr> stride = stride_of(offset, Role::Axis, axis);
    return stride && on_host(*stride) && facts.at_least(*stride, 0);
  });
}

std::vector<Run> runs_of(const Side& side, const Expr& offset) {
  std::vector<Run> runs;
  for (std::size_t i = 0; i < side.axes.size(); ++i) {
    const Expr stride = stride_along(offset, side.axes[i]);
    if (stride == 0) continue;
    if (runs.empty() || runs.back().stride != stride * side.extents[i]) runs.emplace_back();
    runs.back().side.axes.push_back(side.axes[i]);
    runs.back().side.extents.push_back(side.extents[i]);
    runs.back().stride = stride;
  }
  return runs;
}

Expr padded(const Expr& length, DType dtype) {
  const int unit = size_of(dtype) == 1 ? 16 : 8;
  return ceil_div(length, unit) * unit;
}

std::optional<Storage> storage_of(const Expr& extent, const Expr& stride, const Expr& depth,
                                  const Expr& k_stride, Facts& facts) {
  const bool runs_along_k = k_stride == 1 || depth == 1, runs_across_k = stride == 1 || extent == 1;
  // A single line has any pitch that we like.
  if (runs_along_k && extent == 1) return Storage{true, padded(depth, DType::Int8)};
  if (runs_across_k && depth == 1) return Storage{false, padded(extent)};
  if (runs_along_k && facts.at_least(stride, depth)) return Storage{true, stride};
  if (runs_across_k && facts.at_least(k_stride, extent)) return Storage{false, k_stride};
  return {};
}

std::optional<Storage> storage_of(const term::Factor& factor, const Side& side, const Expr& depth,
                                  Facts& facts) {
  const std::vector<Run> runs = runs_of(side, factor.offset);
  if (runs.empty()) return storage_of(1, 0, depth, factor.stride, facts);
  return storage_of(runs.back().side.extent(), runs.back().stride, depth, factor.stride, facts);
}

const term::Matmul& product_at(const Segment& segment, TermId id) {
  return std::get<term::Matmul>(segment[id].op);
}

std::variant<Geometry, Refusal> find_geometry(const Segment& segment, const std::vector<TermId>& products,
                                              Facts& facts) {
  std::vector<Expr> lefts, rights;
  Axes of_left, of_right;
  for (const TermId id : products) {
    const term::Matmul& product = product_at(segment, id);
    if (segment[id].axes != segment.all()) return Refusal{"a product is broadcast"};
    if (!is_strided(product.left.offset, facts) || !is_strided(product.right.offset, facts))
      return Refusal{"a product is used in an order that no strides describe"};
    of_left |= axes_in(lefts.emplace_back(product.left.offset));
    of_right |= axes_in(rights.emplace_back(product.right.offset));
  }
  Geometry geometry{
      .rows = innermost_run(side_of(segment, of_left - of_right, lefts.front(), facts), lefts),
      .columns = innermost_run(side_of(segment, of_right - of_left, rights.front(), facts), rights)};
  geometry.batch = side_of(segment, segment.all() - geometry.rows.set() - geometry.columns.set(),
                           lefts.front() + rights.front(), facts);
  return geometry;
}

}  // namespace warpweld::matmul
