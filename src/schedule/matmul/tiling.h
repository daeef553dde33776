// The ways to cut a GEMM into tiles. device/matmul/problem.cuh says what the fields mean to a kernel.
#pragma once

#include <string>
#include <vector>

#include "schedule/matmul/work.h"

namespace warpweld::matmul {

enum class Skeleton : std::uint8_t { Cooperative, Deferred, PingPong, Multistage };

struct Tiling {
  Skeleton skeleton;
  int rows, columns;
  int cluster = 1;
  int splits = 1;  // Of K. If several, a follow-up kernel adds them up in order and does the epilogue.
  int stages = 0;
  int piece_columns = 0;
  int staging_bytes = 0;
  bool deals = false;  // A cluster draws its next tiles from a counter.

  bool uses_wgmma() const { return skeleton != Skeleton::Multistage; }
  bool shares_tile() const { return skeleton == Skeleton::Cooperative || skeleton == Skeleton::Deferred; }
  int slabs() const { return rows / (shares_tile() ? 128 : 64); }
  int threads() const { return uses_wgmma() ? 384 : 128; }
  int stage_bytes() const { return (rows + columns) * Work::step_bytes; }
  int shared_bytes() const;
  int band() const { return 2048 / (rows * cluster); }
};

// One of the GEMMs of a launch. Their tilings differ at most in the columns of a piece.
struct Problem {
  const Work* work;
  Tiling tiling;
};

// All that the device can run, in no order.
std::vector<Tiling> list_tilings(const Work& work, const Target& target);

// What the clusters of a launch take in turn. With groups of rows, at most so many.
Expr count_units(const Work& work, const Tiling& tiling);

// The columns of a right factor that one TMA load moves.
int box_columns(const Work& work, const Pass& pass, const Tiling& tiling);

std::string describe(const Tiling& tiling);

}  // namespace warpweld::matmul
