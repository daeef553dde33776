// A segment with a sort: the sweeps that lead up to it, and those over its results.
#pragma once

#include <variant>
#include <vector>

#include "schedule/sweeps.h"

namespace warpweld::sorting {

struct Work {
  TermId sort;
  Geometry geometry;  // Rows, along one axis.
  Expr length;
  Expr reach;  // How many of a row's first points `after` has work for: the sort's count, or all.

  std::vector<Sweep> before;  // One of them has the sort among its reductions.
  std::vector<Sweep> after;
  std::vector<Store> summaries;

  // Otherwise, whatever a row's pieces need they have in themselves.
  bool reduces_before() const { return before.size() > 1 || before.front().reductions.size() > 1; }
  bool reduces_after() const { return !after.empty() && !after.front().reductions.empty(); }
};

std::variant<Work, Refusal> find_work(const Segment& segment, const Facts& facts);

}  // namespace warpweld::sorting
