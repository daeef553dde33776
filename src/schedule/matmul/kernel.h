// Writes a GEMM kernel: the description of its problems for a skeleton of device/matmul.
#pragma once

#include "schedule/matmul/tiling.h"

namespace warpweld::matmul {

KernelSource emit_kernel(const std::vector<Problem>& problems, const Target& target,
                         std::vector<Buffer>& buffers);

}  // namespace warpweld::matmul
