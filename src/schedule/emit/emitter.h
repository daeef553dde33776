// One kernel of a segment while it is being built.
#pragma once

#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "kernel/builder.h"
#include "schedule/plan.h"
#include "schedule/segment.h"

namespace warpweld {

// int32 wherever that holds all of a segment's offsets.
DType choose_index_dtype(const Segment& segment, const Target& target, const std::vector<Buffer>& buffers);

class Emitter {
  std::unique_ptr<KernelBuilder> own_builder_;

 public:
  Emitter(const Segment& segment, const Target& target, std::vector<Buffer>& buffers, int threads, int width);
  Emitter(const Segment& segment, Emitter& host, int width);  // For one more segment in the host's kernel.

  // To the 16-byte boundary at or before the buffer.
  Value pointer(BufferId buffer);

  // Memory that lives for this plan's kernels alone.
  BufferId workspace(Buffer::Kind kind, DType dtype, const Expr& elements);
  Value workspace_pointer(std::string_view hint, BufferId buffer, bool written);

  // Shared memory that every use overwrites between two barriers, so that all can have the same.
  Value scratch(std::int64_t bytes);

  KernelSource finish(std::string_view scheduler, Grid grid, int resident_blocks = 0) &&;

  const Segment& segment;
  const Target& target;
  Facts& facts;
  KernelBuilder& b;
  const int width;  // The lanes of a vector.
  const Expr lane;
  bool spares_l2 = false;  // Something waits in L2 to be read again, and other accesses must not displace it.

 private:
  std::vector<Buffer>& buffers_;
  std::map<BufferId, Value> pointers_;
  std::optional<Value> scratch_;
  std::int64_t scratch_bytes_ = 0;
};

// The vector that a thread works on: up to `width` points of the segment's space.
struct Place {
  std::vector<Expr> coordinates;  // Of the point in `lane`.
  Expr lane;                      // A counter over the lanes; 0 if there is one.
  Expr exists = 1;                // Whether any lane is inside the space.
  std::optional<Value> mask;      // Which are, if any is; all, if absent.

  int width() const { return count_of(lane); }
  bool varies_by_lane(const Expr& e) const;
  Expr at_lane(const Expr& e, std::int64_t which) const;
  Axes lane_axes() const;
};

}  // namespace warpweld
