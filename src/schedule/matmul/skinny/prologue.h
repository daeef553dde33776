// A left factor that each block of its GEMM computes for itself, such as a norm's result.
#pragma once

#include <optional>

#include "schedule/emit/emitter.h"
#include "schedule/matmul/geometry.h"

namespace warpweld::matmul::skinny {

// The loop that stores the factor, with the GEMM's rows and K as its axes. None if it reduces anything but
// whole rows.
std::optional<Segment> as_prologue(const Segment& producer, const term::Matmul& product,
                                   const Geometry& geometry, Facts& facts);

// How the block's threads divide it: a team for each row, whose members hold its vectors in registers.
struct Teams {
  int members, vectors;  // The latter of each member.
};
std::optional<Teams> teams_for(const Segment& prologue, int rows, int threads, Facts& facts);

// Asks L2 for the operands that all rows share. Such are weights, which nothing has read since the last
// token.
void prefetch_shared_operands(Emitter& emitter);

// Hands each vector to the skeleton. The emitter's segment is the prologue, in both functions.
void emit_prologue(Emitter& emitter, const Teams& teams, const Value& skeleton);

inline constexpr int prologue_width = 8;

}  // namespace warpweld::matmul::skinny
