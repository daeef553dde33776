// Writes a GEMM kernel with few rows: the description of its problems for device/matmul/skinny_gemm.cuh.
#pragma once

#include "schedule/matmul/skinny/tiling.h"

namespace warpweld::matmul::skinny {

std::vector<KernelSource> emit_kernels(std::span<const Work> works, const Tiling& tiling,
                                       const Target& target, std::vector<Buffer>& buffers);

}  // namespace warpweld::matmul::skinny
