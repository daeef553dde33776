// Brings tensors into memory as attention's kernels need them, by loops of their own where they do not lie so
// already.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "fusion/inliner.h"
#include "schedule/attention/work.h"

namespace warpweld {

class AttentionMemory {
 public:
  using AddLoop = std::function<void(const Segment& segment, std::set<int> origins)>;

  // A term that is wanted as a tensor of the segment's extents.
  struct Wanted {
    Segment segment;
    TermId value;
    DType dtype;
    Axes may_broadcast;
    std::set<int> origins;
    bool is_read_alone = false;  // Element by element, so that rows need not be aligned.
  };

  AttentionMemory(Memory& memory, Facts& facts, AddLoop add_loop)
      : memory_(memory), facts_(facts), add_loop_(std::move(add_loop)) {}

  // Where it lies, or else a copy.
  Placement place(const Wanted& wanted);

  // Once this buffer has been written, no copy made from it serves again.
  void forget(BufferId changed);

  // Work::summary, if that is worth having.
  std::optional<Placement> summarise(const attention::Work& work, const std::set<int>& origins);

  // Work::ranges, for scores that have bounding conditions.
  Placement find_ranges(const attention::ScoreRules& scores, const std::set<int>& origins);

  // Keys or values that have been placed, as the kernel for few queries takes them.
  attention::Cache as_cache(const Placement& tensor, const Shape& extents) const;

  // Both leave room for a whole last row. The second chooses strides that align the rows.
  Placement allocate(Buffer::Kind kind, DType dtype, const Shape& shape, const std::vector<Expr>& strides);
  Placement allocate(Buffer::Kind kind, DType dtype, const Shape& shape);

  // `start` counts elements from a 16-byte boundary.
  bool has_aligned_rows(DType dtype, const Shape& shape, const std::vector<Expr>& strides,
                        const Expr& start = 0);

 private:
  using Contents = std::tuple<Shape, DType, std::vector<std::tuple<TermOp, DType, std::vector<TermId>>>>;

  std::optional<Placement> in_place(const Wanted& wanted, const Shape& shape);
  Placement copy_of(const Wanted& wanted, const Shape& shape);
  Placement store(Segment loop, TermId value, DType dtype, const Shape& shape, const std::set<int>& origins);

  Memory& memory_;
  Facts& facts_;
  AddLoop add_loop_;
  std::map<Contents, Placement> copies_;  // Layers share their masks, and passes their operands.
};

}  // namespace warpweld
