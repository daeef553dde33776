// What a generated GEMM tells the skeletons of this folder.
//
// A problem is a batch of M x N results, cut into tiles. A tile takes one pass over K, or two if its epilogue
// uses products of different left operands, as LoRA's does. Products that share their left operand, as those
// of a gate do, share a pass: each has an equal part of the tile's columns.
//
// A grouped product is the same with another order of tiles. Its groups, whose ends lie in device memory, cut
// either the rows, and then each has its own right operand, or K, and then each has its own result.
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
  bool unrolls;       // The loop over those pieces.
  bool deals;         // Tiles come from a Dealer.

  __device__ constexpr int groups_on_tile() const {
    return schedule == Schedule::Cooperative || schedule == Schedule::Deferred ? 2 : 1;
  }
  // A warp has 16 rows in each slab of 64.
  __device__ constexpr int slabs() const { return rows / groups_on_tile() / 64; }
  // Of the part of a slab whose sums are promoted at a time.
  __device__ constexpr int promoted_columns() const { return columns > 192 ? columns / 2 : columns; }
  __device__ constexpr int stage_bytes() const { return (rows + columns) * 128; }
};

enum class Bias { None, OfColumns, OfRows };

enum class Summing {
  Plain,
  Promoted,  // See promotion.cuh.
  Scaled,    // The same, with scales for each step.
};

// How the scales of the right operand change. But for the first two, the left one has a scale for each row.
enum class Scaling { None, ByTensor, ByBlock, ByColumn };

// The operand whose rows, which the groups cut, are looked up. Its function gives the address of an Element.
enum class Gathered { Neither, Left, Right };

struct Form {
  bool left_is_k_major, right_is_k_major;
  int box_columns;  // Of the right operand, that one TMA load moves.
  bool is_rounded;  // To 16 bits, once the scales and the bias are applied. Otherwise sums keep 32.
  Bias bias;
  Summing summing = Summing::Plain;
  Scaling scaling = Scaling::None;
  Gathered gathered = Gathered::Neither;
  bool computes_left = false;  // See prologue.cuh.
};

// An element of an operand. `index` is its row in the left one, and its column in the right one or in a bias.
// Of a scale, `k` counts steps. Where groups cut the rows, `batch` is the group.
struct Element {
  int batch, part, index, k;
};

struct Nothing {};

template <class Left, class Right>
struct Scales {
  Left left;
  Right right;
};

template <class Left, class Right>
__device__ __forceinline__ Scales<Left, Right> scales(Left left, Right right) {
  return {left, right};
}

// `left`, `right`, `bias` and the scales are functions of an Element, whose results depend on the skeleton.
template <class T, class RightT, class ResultT, Form F, class Left, class Right, class BiasOf, class ScalesOf>
struct Pass {
  using Type = T;
  using RightType = RightT;  // Another only for FP8.
  using Sum = Choose<same<T, i8>, int, float>;
  using Result = ResultT;
  static constexpr Form form = F;
  static constexpr int step_depth = 128 / sizeof(T);

  int depth;
  Left left;
  Right right;
  BiasOf bias;
  ScalesOf scales;
};

template <class T, class RightT, class ResultT, Form F, class Left, class Right, class BiasOf = Nothing,
          class ScalesOf = Nothing>
__device__ __forceinline__ auto pass(int depth, Left left, Right right, BiasOf bias = {},
                                     ScalesOf scales = {}) {
  return Pass<T, RightT, ResultT, F, Left, Right, BiasOf, ScalesOf>{depth, left, right, bias, scales};
}

enum class Cut { Nowhere, Rows, Depth };

template <Cut Where, class End = Nothing, class RowAt = Nothing>
struct Groups {
  static constexpr Cut cut = Where;
  int count;
  int* dealt;  // Counts from zero for a Dealer, if there is one.
  End end_of;
  RowAt row_at;  // Of the gathered operand.

  // Whatever the tensor holds, a group lies within [begin, extent]. All lanes call it.
  __device__ __forceinline__ int end(int group, int begin, int extent) const {
    const int stated = uniform(group < 0 ? 0 : group < count ? end_of(group) : extent);
    return stated < begin ? begin : stated < extent ? stated : extent;
  }
};

using Ungrouped = Groups<Cut::Nowhere>;

template <Cut Where, class End, class RowAt = Nothing>
__device__ __forceinline__ Groups<Where, End, RowAt> groups(int count, int* dealt, End end_of,
                                                            RowAt row_at = {}) {
  return {count, dealt, end_of, row_at};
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
  int begin, end;  // Of its group, if there are any.
  bool is_alone;   // The other block of its cluster has other columns, and so shares no loads.
};

// The steps along K of one pass over one tile.
struct Steps {
  int first, count;
};

// What a warp's epilogue does at a time: 16 rows by a few columns. Both coordinates count pieces.
struct Piece {
  int batch, split, row, column;
  const u8* staging;  // Holds this piece of each product.
  int begin, end;     // Of its group of rows, from whose beginning `row` then counts.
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
template <Config C, int Parts, int PieceColumns, class Grouping, class Fetch, class Apply, class First,
          class Second>
struct Problem {
  using FirstPass = First;
  using SecondPass = Second;
  static constexpr bool has_second_pass = !same<Second, Nothing>;
  static constexpr int parts = Parts, part_columns = C.columns / Parts, piece_columns = PieceColumns;
  static constexpr Cut cut = Grouping::cut;
  static constexpr bool gathers = First::form.gathered != Gathered::Neither;

  Extents extents;
  Grouping groups;
  Fetch fetch;
  Apply apply;
  First first;
  Second second;

  __device__ __forceinline__ int first_row(const Tile& tile) const {
    return tile.row * C.rows + (cut == Cut::Rows ? tile.begin : 0);
  }

  // Rows after the last group have no right operand, and are multiplied by one step of zeros.
  __device__ __forceinline__ bool is_after_groups(const Tile& tile) const {
    return cut == Cut::Rows && tile.batch == groups.count;
  }

  template <class P>
  __device__ __forceinline__ Steps steps(const P& pass, const Tile& tile) const {
    if (cut == Cut::Depth) return {0, max(ceil_div(tile.end - first_k(pass, tile, 0), P::step_depth), 1)};
    const u32 all = is_after_groups(tile) ? 1 : ceil_div(pass.depth, P::step_depth);
    const u32 first = all * tile.split / extents.splits;
    return {int(first), int(all * (tile.split + 1) / extents.splits - first)};
  }

  template <class P>
  __device__ __forceinline__ int first_k(const P&, const Tile& tile, int step) const {
    constexpr int boundary = P::form.left_is_k_major ? 16 / sizeof(typename P::Type) : 1;  // For TMA.
    return step * P::step_depth + (cut == Cut::Depth ? tile.begin & -boundary : 0);
  }

  template <class P>
  __device__ __forceinline__ int end_of_k(const P& pass, const Tile& tile) const {
    return cut == Cut::Depth ? tile.end : pass.depth;
  }

  // Visits this block's tiles. `unit` is left at its first of the next problem, which goes on in the same
  // wave. The clusters take the units in turn, unless `next()` says how far on this one's next is.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(u32& unit, Visit visit) const {
    for_each_tile(unit, [] { return gridDim.x / C.cluster; }, visit);
  }

  template <class Next, class Visit>
  __device__ __forceinline__ void for_each_tile(u32& unit, Next next, Visit visit) const {
    if constexpr (cut == Cut::Rows) {
#pragma unroll 1
      for (int group = 0, begin = 0; group <= groups.count; ++group) {
        const int end = groups.end(group, begin, extents.rows);
        walk_group(unit, next, ceil_div(end - begin, C.rows), [&](const Tile& tile) {
          visit(Tile{group, 0, tile.row, tile.column, begin, end, tile.is_alone});
        });
        begin = end;
      }
    } else {
      walk(unit, next, extents.rows, [&](Tile tile) {
        if constexpr (cut == Cut::Depth) {
          tile.begin = groups.end(tile.batch - 1, 0, first.depth);
          tile.end = groups.end(tile.batch, tile.begin, first.depth);
        }
        visit(tile);
      });
    }
  }

 private:
  __device__ __forceinline__ u32 across() const { return ceil_div(extents.columns, part_columns); }

  // This block's tile of a unit. It may lie below the last row.
  __device__ __forceinline__ Tile tile(u32 unit, u32 down) const {
    const u32 sheet = unit / (down * across()), in_sheet = unit % (down * across());
    const u32 band = in_sheet / (extents.band * across()), in_band = in_sheet % (extents.band * across());
    const u32 height = min(extents.band, down - band * extents.band);
    return {int(sheet / extents.splits), int(sheet % extents.splits),
            int((band * extents.band + in_band % height) * C.cluster + blockIdx.x % C.cluster),
            int(in_band / height)};
  }

  template <class Next, class Visit>
  __device__ __forceinline__ void walk(u32& unit, Next next, int rows, Visit visit) const {
    const u32 down = ceil_div(rows, C.rows * C.cluster),
              units = extents.batches * extents.splits * down * across();
#pragma unroll 1
    for (; unit < units; unit += next()) visit(tile(unit, down));
    unit -= units;
  }

  // The same, but a cluster takes an odd last row of tiles side by side, or each group would idle a block.
  template <class Next, class Visit>
  __device__ __forceinline__ void walk_group(u32& unit, Next next, u32 tiles_down, Visit visit) const {
    const u32 down = tiles_down / C.cluster, stacked = down * across();
    const u32 units = stacked + tiles_down % C.cluster * ceil_div(across(), C.cluster);
    const auto in_last_row = [&] {
      const u32 column = (unit - stacked) * C.cluster + blockIdx.x % C.cluster;
      return Tile{.row = int(tiles_down - (column < across())),
                  .column = int(min(column, across() - 1)),
                  .is_alone = true};
    };
#pragma unroll 1
    for (; unit < units; unit += next())
      visit(C.cluster == 1 || unit < stacked ? tile(unit, down) : in_last_row());
    unit -= units;
  }
};

template <Config C, int Parts, int PieceColumns, class Grouping, class Fetch, class Apply, class First,
          class Second = Nothing>
__device__ __forceinline__ auto problem(Extents extents, Grouping groups, Fetch fetch, Apply apply,
                                        First first, Second second = {}) {
  return Problem<C, Parts, PieceColumns, Grouping, Fetch, Apply, First, Second>{extents, groups, fetch,
                                                                                apply,   first,  second};
}

}  // namespace ww::gemm
