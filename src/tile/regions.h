// What the regions of a statement mean, element by element.
#pragma once

#include <span>

#include "tile/ir.h"

namespace warpweld::tile {

// A region with its extents known.
struct Box {
  BufferId buffer;
  std::vector<Term> corner;        // For each axis of the buffer.
  std::vector<int> axes = {};      // Those along which the box extends.
  std::vector<Term> extents = {};  // For each of `axes`. One that does not vary is a Constant.

  std::vector<Term> at(std::span<const Term> offsets) const;
  bool is_fixed() const;
  std::vector<std::int64_t> fixed_extents() const;
};

Term extent_of(const Slice& slice);  // A Constant, if it does not vary.

// Without the axes of extent 1.
Box box_of(const Region& region);

// With its last two slices as axes, and any other whose extent is not 1.
Box matrix_of(const Region& region);

bool covers(const Function& function, const Box& box, int axis);
bool is_whole(const Function& function, const Region& region);

// Two boxes, element by element. Where one's extent varies, the other's counts: what the source lacks is
// zero, and what the destination lacks is dropped.
struct Match {
  Box source, destination;

  bool agrees() const;  // In the number of axes and in all fixed extents, as in a function that is verified.
  std::vector<Term> extents() const;
};
Match match(const Region& source, const Region& destination);
Match match(const statement::Reduce& reduce);  // Of the source without its reduced axis.

std::string describe(const Function& function, const Box& box);

}  // namespace warpweld::tile
