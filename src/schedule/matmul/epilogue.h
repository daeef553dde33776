// Writes the functions that device/matmul/epilogue.cuh calls for each piece of a tile.
#pragma once

#include "schedule/emit/emitter.h"
#include "schedule/matmul/tiling.h"

namespace warpweld::matmul {

struct EmittedEpilogue {
  Value fetch, apply;
};

// One of the operands that `fetch` returns.
Value fetched_field(Value fetched, std::size_t position);

EmittedEpilogue emit_epilogue(Emitter& emitter, const Work& work, const Tiling& tiling);

}  // namespace warpweld::matmul
