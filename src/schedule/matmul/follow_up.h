// The kernels that finish what a GEMM leaves in workspaces.
#pragma once

#include <vector>

#include "schedule/matmul/tiling.h"

namespace warpweld::matmul {

// A GEMM, and the segment that some other scheduler runs after it.
struct Cut {
  Work gemm;
  Segment follow_up;
};

// Each split stores its float32 sums. The follow-up adds them in order, and is the whole epilogue.
Cut cut_at_splits(const Work& work, int splits, std::vector<Buffer>& buffers, const Facts& facts);

// Each tile stores its partial results. The follow-up joins them, and computes what follows from them.
Cut cut_at_reduction(const Work& work, const Tiling& tiling, std::vector<Buffer>& buffers,
                     const Facts& facts);

// Where a product lies in a workspace whose rows start on 16-byte boundaries.
Expr offset_in_workspace(const Geometry& geometry, const std::vector<Expr>& point);
Expr workspace_elements(const Geometry& geometry);

// The product as float32, without its bias.
TermId add_sum(SegmentBuilder& builder, term::Matmul product);

// The segment with each product made from `sum(builder, product)`. Unless that has the product's dtype, it is
// float32 and still lacks the bias.
using SumOf = std::function<TermId(SegmentBuilder&, TermId)>;
Segment with_sums(const Segment& segment, const SumOf& sum);

BufferId add_workspace(std::vector<Buffer>& buffers, DType dtype, const Expr& elements);

}  // namespace warpweld::matmul
