// A segment's axes as the batch, rows and columns of its matrix products.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "schedule/plan.h"
#include "schedule/segment.h"

namespace warpweld::matmul {

// Some axes that count as one index, outermost first.
struct Side {
  std::vector<int> axes;
  Shape extents;

  Axes set() const;
  Expr extent() const { return product(extents); }
  Expr index_of(const std::vector<Expr>& point) const;
  void set_point(const Expr& index, std::vector<Expr>& point) const;
};

// Neighbouring axes of a side along which an offset grows evenly.
struct Run {
  Side side;
  Expr stride;
};

// Whether an offset has a stride along each axis, and none is negative.
bool is_strided(const Expr& offset, Facts& facts);

// Of a strided offset: outermost first, and without the axes that it does not depend on.
std::vector<Run> runs_of(const Side& side, const Expr& offset);

// How a matrix lies in memory: as lines of neighbours, along K or across it.
struct Storage {
  bool is_k_major;
  Expr pitch;  // From one line to the next.
};

// Of `extent` vectors, `stride` apart, that each have `depth` elements, `k_stride` apart. None unless one of
// the two has neighbours, in lines that do not overlap.
std::optional<Storage> storage_of(const Expr& extent, const Expr& stride, const Expr& depth,
                                  const Expr& k_stride, Facts& facts);
std::optional<Storage> storage_of(const term::Factor& factor, const Side& side, const Expr& depth,
                                  Facts& facts);

// A pitch that starts each line on a 16-byte boundary. That for 16 bits serves all wider dtypes.
Expr padded(const Expr& length, DType dtype = DType::Float16);

struct Geometry {
  Side batch, rows, columns;
  std::optional<int> split_axis = {};  // Counts the parts of a split K.
};

// Rows are the axes that only left factors depend on, and columns those of right ones. Where such axes do not
// form one run, the outer ones join the batch.
std::variant<Geometry, Refusal> find_geometry(const Segment& segment, const std::vector<TermId>& products,
                                              Facts& facts);

const term::Matmul& product_at(const Segment& segment, TermId id);

}  // namespace warpweld::matmul
