// Writes a GEMM kernel: the description of its problem for a skeleton of device/matmul.
#pragma once

#include "schedule/matmul/tiling.h"

namespace warpweld::matmul {

KernelSource emit_kernel(const Work& work, const Tiling& tiling, const Target& target, std::vector<Buffer>& buffers);

}  // namespace warpweld::matmul
