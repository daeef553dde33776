// Keys or values that the kernel for few queries reads as they lie: see device/attention/cache.cuh.
#pragma once

#include <optional>
#include <vector>

#include "base/facts.h"
#include "schedule/segment.h"

namespace warpweld::attention {

// An element is `element`, times `scale` if there is one, rounded to the dtype of the queries.
struct Cache {
  Segment segment;  // [batch, head, key, size]. Only `element` depends on the last axis.
  TermId element;   // A load whose rows are contiguous and lie on 16-byte boundaries.
  std::optional<TermId> scale;
  std::vector<TermId> checks;  // Of the indices that it is gathered by.

  DType dtype() const { return segment[element].dtype; }
  int size() const { return static_cast<int>(segment.extents.back().constant_part()); }
  bool is_gathered() const { return !checks.empty(); }
  bool is_plain() const { return !is_gathered() && !is_float8(dtype()); }  // Other kernels read it so too.
  std::vector<TermId> needed() const;
};

// None if the term has another form. Whether its rows are aligned is left to `has_aligned_rows`, which costs
// guards.
std::optional<Cache> as_cache(Segment segment, TermId value, DType dtype);
bool has_aligned_rows(const Cache& cache, Facts& facts);

}  // namespace warpweld::attention
