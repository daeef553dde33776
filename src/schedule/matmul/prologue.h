// An elementwise loop as the prologue of a tiled GEMM, whose left factor it makes: see
// device/matmul/prologue.cuh.
#pragma once

#include "schedule/emit/emitter.h"
#include "schedule/matmul/tiling.h"

namespace warpweld::matmul {

// The GEMM with the loop as its Work::producer, if the loop stores exactly one of its factors.
std::optional<Work> with_producer(const Segment& gemm, const Segment& loop, bool is_stored, Facts& facts);

// What stands for the left operand of the pass.
Value emit_prologue(Emitter& host, const Work& work, const Tiling& tiling);

}  // namespace warpweld::matmul
