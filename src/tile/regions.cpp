#include "tile/regions.h"

#include <algorithm>

#include "base/text.h"
#include "tile/terms.h"

namespace warpweld::tile {
namespace {

bool is_corner(const Region& region) {
  return std::ranges::none_of(region.slices, [](const Slice& slice) { return slice.end != nullptr; });
}

// The box at `corner` whose last extents are those of `other`.
Box box_like(const Region& corner, const Region& other) {
  std::vector<Term> extents;
  for (const Slice& slice : other.slices) {
    if (slice.end) extents.push_back(extent_of(slice));
  }
  if (extents.size() > corner.slices.size()) extents = box_of(other).extents;
  Box box = box_of(corner);
  const auto first = std::ssize(corner.slices) - std::ssize(extents);
  for (int i = 0; first >= 0 && i < std::ssize(extents); ++i) {
    if (fixed_value(extents[i]) == 1) continue;
    box.axes.push_back(static_cast<int>(first) + i);
    box.extents.push_back(extents[i]);
  }
  return box;
}

}  // namespace

Term extent_of(const Slice& slice) {
  if (!slice.end) return integer(1);
  std::vector<Term> unknowns;
  const OtherTerms name_unknown = [&](const Term& term) { return datum_for(term, unknowns); };
  const Term extent = tile::apply(ScalarOp::Sub, {slice.end, slice.begin});
  const std::optional<Expr> known = as_expr(extent, name_unknown);
  return known && on_host(*known) ? size(*known) : extent;
}

std::vector<Term> Box::at(std::span<const Term> offsets) const {
  std::vector<Term> indices = corner;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    Term& index = indices[axes[i]];
    index = fixed_value(index) == 0 ? offsets[i] : tile::apply(ScalarOp::Add, {index, offsets[i]});
  }
  return indices;
}

bool Box::is_fixed() const {
  return std::ranges::all_of(extents, [](const Term& extent) { return fixed_value(extent).has_value(); });
}

std::vector<std::int64_t> Box::fixed_extents() const {
  std::vector<std::int64_t> values;
  for (const Term& extent : extents) values.push_back(fixed_value(extent).value());
  return values;
}

Box box_of(const Region& region) {
  Box box{region.buffer, {}};
  for (const Slice& slice : region.slices) {
    if (const Term extent = extent_of(slice); fixed_value(extent) != 1) {
      box.axes.push_back(static_cast<int>(box.corner.size()));
      box.extents.push_back(extent);
    }
    box.corner.push_back(slice.begin);
  }
  return box;
}

Box matrix_of(const Region& region) {
  Box box = box_of(region);
  for (int axis = static_cast<int>(region.slices.size()) - 1; axis >= 0 && box.axes.size() < 2; --axis) {
    const auto place = std::ranges::lower_bound(box.axes, axis);
    if (!region.slices[axis].end || (place != box.axes.end() && *place == axis)) continue;
    box.extents.insert(box.extents.begin() + (place - box.axes.begin()), integer(1));
    box.axes.insert(place, axis);
  }
  return box;
}

bool covers(const Function& function, const Box& box, int axis) {
  const auto place = std::ranges::find(box.axes, axis);
  const auto extent = place == box.axes.end() ? Expr(1) : as_expr(box.extents[place - box.axes.begin()]);
  return as_expr(box.corner[axis]) == Expr(0) && extent == function[box.buffer].shape[axis];
}

bool is_whole(const Function& function, const Region& region) {
  const Box box = box_of(region);
  for (int axis = 0; axis < std::ssize(box.corner); ++axis) {
    if (!covers(function, box, axis)) return false;
  }
  return true;
}

std::string describe(const Function& function, const Box& box) {
  const auto show = [](const Term& extent) {
    return fixed_value(extent) ? concat(*fixed_value(extent)) : "?";
  };
  return concat(box.extents.empty() ? "one element" : join(box.extents, " x ", show), " of ",
                describe(function[box.buffer]));
}

bool Match::agrees() const {
  return std::ranges::equal(source.extents, destination.extents, [](const Term& from, const Term& to) {
    return !fixed_value(from) || !fixed_value(to) || fixed_value(from) == fixed_value(to);
  });
}

std::vector<Term> Match::extents() const {
  std::vector<Term> counted;
  std::ranges::transform(source.extents, destination.extents, std::back_inserter(counted),
                         [](const Term& from, const Term& to) { return fixed_value(to) ? to : from; });
  return counted;
}

Match match(const Region& source, const Region& destination) {
  return {is_corner(source) ? box_like(source, destination) : box_of(source),
          is_corner(destination) ? box_like(destination, source) : box_of(destination)};
}

Match match(const statement::Reduce& reduce) {
  Region rest = reduce.source;
  rest.slices[reduce.axis < 0 ? reduce.axis + std::ssize(rest.slices) : reduce.axis].end = {};
  return match(rest, reduce.destination);
}

}  // namespace warpweld::tile
