// The ways to run GEMMs with few rows in one launch. device/matmul/skinny_problem.cuh says what the fields
// mean to a kernel.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "schedule/matmul/skinny/prologue.h"
#include "schedule/matmul/skinny/work.h"

namespace warpweld::matmul::skinny {

struct Tiling {
  int rows, run, words;
  bool has_stream;

  int warps = 0, across = 0, stages = 0;
  bool uses_wgmma = false;
  int held_steps = 0;
  int splits = 1;  // Of K. If several, a follow-up kernel adds them up in order and does the epilogue.
  std::optional<Teams> teams = {};  // Of the prologue.

  int threads() const { return warp_size * warps; }
  int along() const { return warps / across; }
  int step_depth() const { return 4 * run; }
  int slot_bytes() const {
    return 2 * warp_size * ((has_stream ? Decoder::stream_bytes : 0) + Decoder::word_bytes * words);
  }
  int left_step_bytes() const { return 2 * step_depth() * (uses_wgmma ? (rows + 7) / 8 * 8 : rows); }
  int shared_bytes() const;
  int tile_columns(const Work& work) const { return across * 16 / work.parts(); }
};

// All that the device can run, in no order. None unless the works are alike enough to share a skeleton.
std::vector<Tiling> list_tilings(std::span<const Work> works, const Target& target);

// What the blocks of a work take in turn.
Expr count_units(const Work& work, const Tiling& tiling);

// The most units of a block, if each serves one work.
Expr count_waves(std::span<const Work> works, const Tiling& tiling, const Device& device);

std::string describe(const Tiling& tiling);

}  // namespace warpweld::matmul::skinny
