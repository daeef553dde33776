// Products with a factor in common, as Q, K and V are, in one launch: the tiles of each fill the last wave of
// the one before, and the factor is still in L2.
#pragma once

#include "schedule/matmul/gemm.h"

namespace warpweld::matmul {

// Best first.
std::vector<Plan> shared_tile_plans(std::span<const Gemm> gemms, const Target& target);

}  // namespace warpweld::matmul
