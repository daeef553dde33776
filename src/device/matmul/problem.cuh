// What a generated GEMM tells the skeletons of this folder.
//
// A problem is a batch of M x N results, cut into tiles. A tile takes one pass over K, or two if its epilogue
// uses products of different left operands, as LoRA's does. Products that share their left operand, as those
// of a gate do, share a pass: each has an equal part of the tile's columns.
#pragma once

#include "warp.cuh"

namespace ww::gemm {

enum class Schedule {
  Cooperative,  // Two warpgroups split a tile's rows. The tensor cores idle during the epilogue.
  Deferred,     // The same, but each of the next tile's first steps does a piece of the epilogue.
  PingPong,     // A tile each, in turns: one warpgroup's epilogue runs during the other's products.
  Multistage,   // Four warps with mma.sync and cp.async.
};

struct Config {
  Schedule schedule;
  int rows, columns;  // Of a tile.
  int stages;
  int cluster;        // Blocks, one tile above the other, that each load a part of the right operand for all.
  int staging_bytes;  // Of each warp, for a piece of the epilogue.

  __device__ constexpr int groups_on_tile() const {
    return schedule == Schedule::Cooperative || schedule == Schedule::Deferred ? 2 : 1;
  }
  // A warp has 16 rows in each slab of 64.
  __device__ constexpr int slabs() const { return rows / groups_on_tile() / 64; }
  __device__ constexpr int stage_bytes() const { return (rows + columns) * 128; }
};

enum class Bias { None, OfColumns, OfRows };

struct Form {
  bool left_is_k_major, right_is_k_major;
  int box_columns;  // Of the right operand, that one TMA load moves.
  bool is_rounded;  // To the operands' type, once the bias is added. Otherwise sums stay float32.
  Bias bias;
};

// An element of an operand. `index` is its row in the left one, and its column in the right one or in a bias.
struct Element {
  int batch, part, index, k;
};

struct Nothing {};

// `left`, `right` and `bias` are functions of an Element, whose results depend on the skeleton.
template <class T, Form F, class Left, class Right, class BiasOf>
struct Pass {
  using Type = T;
  static constexpr Form form = F;
  static constexpr int step_depth = 128 / sizeof(T);

  int depth;
  Left left;
  Right right;
  BiasOf bias;
};

template <class T, Form F, class Left, class Right, class BiasOf = Nothing>
__device__ __forceinline__ auto pass(int depth, Left left, Right right, BiasOf bias = {}) {
  return Pass<T, F, Left, Right, BiasOf>{depth, left, right, bias};
}

struct Extents {
  int batches, rows, columns;
  int splits;  // Of K. Each has tiles of its own.
  int band;    // A wave of blocks goes down this many clusters' rows before it moves to the right, to stay in
               // L2.
};

// Row and column count tiles.
struct Tile {
  int batch, split, row, column;
};

// The steps along K of one pass over one tile.
struct Steps {
  int first, count;
};

// What a warp's epilogue does at a time: 16 rows by a few columns. Both coordinates count pieces.
struct Piece {
  int batch, split, row, column;
  const u8* staging;  // Holds this piece of each product.
};

// The operands that `fetch` has loaded.
template <class... Fields>
struct Fetched {};
template <class First, class... Rest>
struct Fetched<First, Rest...> {
  First first;
  Fetched<Rest...> rest;
};

// `fetch(piece)` starts the loads that a piece needs, and `apply(piece, fetched)` computes and stores it.
template <Config C, int Parts, int PieceColumns, class Fetch, class Apply, class First, class Second>
struct Problem {
  using FirstPass = First;
  using SecondPass = Second;
  static constexpr bool has_second_pass = !same<Second, Nothing>;
  static constexpr int parts = Parts, part_columns = C.columns / Parts, piece_columns = PieceColumns;

  Extents extents;
  Fetch fetch;
  Apply apply;
  First first;
  Second second;

  __device__ __forceinline__ u32 down() const { return ceil_div(extents.rows, C.rows * C.cluster); }
  __device__ __forceinline__ u32 across() const { return ceil_div(extents.columns, part_columns); }

  // The clusters take these in turn.
  __device__ __forceinline__ u32 units() const {
    return extents.batches * extents.splits * down() * across();
  }

  // This block's tile of a unit. It may lie below the last row.
  __device__ __forceinline__ Tile tile(u32 unit) const {
    const u32 sheet = unit / (down() * across()), in_sheet = unit % (down() * across());
    const u32 band = in_sheet / (extents.band * across()), in_band = in_sheet % (extents.band * across());
    const u32 height = min(extents.band, down() - band * extents.band);
    return {int(sheet / extents.splits), int(sheet % extents.splits),
            int((band * extents.band + in_band % height) * C.cluster + blockIdx.x % C.cluster),
            int(in_band / height)};
  }

  template <class P>
  __device__ __forceinline__ Steps steps(const P& pass, const Tile& tile) const {
    const u32 all = ceil_div(pass.depth, P::step_depth);
    const u32 first = all * tile.split / extents.splits;
    return {int(first), int(all * (tile.split + 1) / extents.splits - first)};
  }

  // Visits this block's tiles. `unit` is left at its first of the next problem, which goes on in the same
  // wave.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(u32& unit, Visit visit) const {
#pragma unroll 1
    for (; unit < units(); unit += gridDim.x / C.cluster) visit(tile(unit));
    unit -= units();
  }
};

template <Config C, int Parts, int PieceColumns, class Fetch, class Apply, class First,
          class Second = Nothing>
__device__ __forceinline__ auto problem(Extents extents, Fetch fetch, Apply apply, First first,
                                        Second second = {}) {
  return Problem<C, Parts, PieceColumns, Fetch, Apply, First, Second>{extents, fetch, apply, first, second};
}

}  // namespace ww::gemm
