// How a segment goes through memory.
#pragma once

#include <optional>
#include <vector>

#include "base/facts.h"
#include "schedule/buffer.h"
#include "schedule/segment.h"

namespace warpweld {

// A load or a store.
struct Access {
  BufferId buffer;
  DType dtype;
  Expr offset;
  Axes axes;
  std::optional<TermId> load;
  std::int64_t bytes;  // In the call that is being compiled.
  bool is_conditional = false;

  bool is_store() const { return !load; }
};

// The largest first; of equals, stores first, since they suffer more from a bad pattern.
std::vector<Access> accesses_of(const Segment& segment, const Facts& facts);
Access largest_store(const Segment& segment, const Facts& facts);

// Whether a load reads another element at each point of the space, as opposed to being broadcast.
bool is_major(const Segment& segment, TermId load);

// The bytes that the major loads read for one point.
int major_load_bytes(const Segment& segment);

// The lanes of a vector: so many that the widest of the large accesses fills 16 bytes.
int vector_width(const Segment& segment, const Facts& facts);

// How far an offset moves at the first step along an axis, in the call that is being compiled.
std::int64_t step_along(const Expr& offset, int axis, const Facts& facts);

// The axis along which the elements are neighbours, if there is one.
std::optional<int> contiguous_axis(const Access& access, const Facts& facts);

// The innermost of `axes`, with as many more as continue its run of neighbouring elements.
Axes contiguous_run(const Segment& segment, const Expr& offset, Axes axes);

// The accesses that go through a whole tensor in the segment's order, and that nothing else in it reads or
// writes.
std::vector<Access> stageable_accesses(const Segment& segment, const Facts& facts);

// Whether `e` is a multiple of `unit` for all values of its variables.
bool is_aligned(const Expr& e, int unit, Facts& facts);

// Whether a scatter adds floats to rows, in aligned groups of `atomic_lanes` that share their indices.
constexpr int atomic_lanes = 4;
bool adds_vectors(const Segment& segment, const Store& store, Facts& facts);

Expr bytes_stored(const Segment& segment);

// Each tensor once.
Expr bytes_moved(const Segment& segment, const std::vector<Buffer>& buffers);

// The same segment with no axis of extent 1, with axes split where that makes an index affine and merged
// where all accesses agree, and ordered as the largest accesses lie in memory: the last axis is the
// innermost.
Segment normalize(const Segment& segment, const Facts& facts);

}  // namespace warpweld
