// Writes the functions that device/matmul/skinny_gemm.cuh calls for each element of a result.
#pragma once

#include "schedule/matmul/epilogue.h"

namespace warpweld::matmul::skinny {

// Results are so few that each has a thread of its own, so any store will do, a scatter too.
EmittedEpilogue emit_epilogue(Emitter& host, const matmul::Work& work);

}  // namespace warpweld::matmul::skinny
