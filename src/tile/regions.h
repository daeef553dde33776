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
  Region region() const;
  bool is_fixed() const;
  std::vector<std::int64_t> fixed_extents() const;
};

// Without the axes of extent 1.
Box box_of(const Region& region);

// With its last two slices as axes, and any other whose extent is not 1.
Box matrix_of(const Region& region);

bool covers(const Function& function, const Box& box, int axis);
bool is_whole(const Function& function, const Region& region);

// Two boxes with as many axes. Where one's extent varies, the other's counts: what the source lacks is
// zero, and what the destination lacks is dropped.
struct Match {
  Box source, destination;
  std::vector<Term> extents;
};
Match match(const Function& function, const Region& source, const Region& destination,
            const Location& location);

std::optional<std::int64_t> fixed_value(const Term& term);  // Of an integer or boolean Constant.
std::string describe(const Function& function, const Box& box);

}  // namespace warpweld::tile
