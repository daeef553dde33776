// The forward pass on GPUs without wgmma.
//
// Four warps share a tile of queries. V[j] is copied while they compute the scores of K[j], and K[j+1] while
// they multiply by V[j].
#pragma once

#include "attention/dropout.cuh"
#include "attention/results.cuh"

namespace ww::attention {

template <class T>
struct ForwardRows {
  Rows<const T> q, k, v, bias;
};

template <Config C>
class MmaForward {
  using T = Element<C>;
  using QTile = SharedTile<C.tile_rows>;
  using KeyTile = SharedTile<C.tile_columns>;
  using Bias = BiasTile<C>;

  static constexpr int threads = 128;
  static constexpr int patches = C.tile_rows / 64;  // Of 16 rows, for each warp.
  static constexpr int count = C.tile_columns / 2;
  static constexpr int padded_head_size = ceil_div(C.head_size, 16) * 16;

  static constexpr int k_offset = QTile::bytes(C.head_size),
                       v_offset = k_offset + KeyTile::bytes(C.head_size);
  static constexpr int bias_offset = v_offset + KeyTile::bytes(C.value_size);

 public:
  using Sources = ForwardRows<T>;
  static constexpr int shared_bytes = bias_offset + Bias::bytes;

  // The grid has a block for each tile.
  template <class R, class Result>
  __device__ __forceinline__ static void run(const ForwardRows<T>& sources, const Problem& problem,
                                             const R& rules, const Results<Result>& results) {
    extern __shared__ __align__(1024) unsigned char attention_shared[];
    const SharedAddress shared = attention_shared;
    const QTile q_tile = {shared};
    const KeyTile k_tile = {shared + k_offset}, v_tile = {shared + v_offset};
    const typename Bias::Tile bias_tile = {shared + bias_offset};

    const Tile tile = nth_tile<C>(problem, 0);
    const auto walk = walk_of<C>(problem, tile, tile.head);
    const int key_head = u32(tile.head) / problem.group;
    const int warp_row = threadIdx.x / 32 * 16 * patches, first_row = tile.first_row + warp_row;

    auto copy_keys = [&](int key) {
      copy<C.tile_columns, padded_head_size>(k_tile, sources.k, tile.batch, key_head, {key, problem.keys},
                                             {0, C.head_size});
      if constexpr (C.has_bias) {
        const Steps rows = C.bias_is_one_row ? Steps{0, 1} : Steps{tile.first_row, problem.queries};
        copy<Bias::queries, Bias::keys>(bias_tile, sources.bias, tile.batch, tile.head, rows,
                                        {key, problem.keys});
      }
      vector_commit();
    };

    Softmax<C> softmax[patches];
    float o[patches][C.value_size / 2] = {};
#pragma unroll
    for (int m = 0; m < patches; ++m) softmax[m] = Softmax<C>(problem.scale);

    copy<C.tile_rows, padded_head_size>(q_tile, sources.q, tile.batch, tile.head,
                                        {tile.first_row, problem.queries}, {0, C.head_size});
    Step step = walk.step(0, first_row);
    copy_keys(step.first_column);
#pragma unroll 1
    for (int j = 0; j < walk.steps(); ++j) {
      vector_wait();
      __syncthreads();
      copy<C.tile_columns, C.value_size>(v_tile, sources.v, tile.batch, key_head,
                                         {step.first_column, problem.keys}, {0, C.value_size});
      vector_commit();

      float s[patches][count] = {};
      multiply_keys(s, q_tile, warp_row, k_tile);
      auto patch = [&, column = step.first_column](int m) {
        return Patch{tile.batch, tile.head, first_row + 16 * m, column};
      };
#pragma unroll
      for (int m = 0; m < patches; ++m)
        make_scores<C>(s[m], step.masked, PatchSummary<C>(problem, patch(m)), problem, rules, patch(m),
                       {bias_tile, warp_row + 16 * m});

      vector_wait();
      __syncthreads();
      if (j + 1 < walk.steps()) {
        step = walk.step(j + 1, first_row);
        copy_keys(step.first_column);
      }

#pragma unroll
      for (int m = 0; m < patches; ++m) {
        if (!softmax[m].is_outgrown(s[m])) continue;
        softmax[m].raise_base(s[m]);
        softmax[m].rescale(o[m]);
      }
      u32 p[patches][count / 2];
#pragma unroll
      for (int m = 0; m < patches; ++m) {
        softmax[m].to_weights(s[m]);
        to_operand<T>(p[m], s[m]);
        Dropout<C>(problem).zero_dropped(p[m], patch(m));
      }
      multiply_values(o, p, v_tile);
    }

#pragma unroll
    for (int m = 0; m < patches; ++m) {
      const float totals[2] = {softmax[m].total(0), softmax[m].total(1)};
      store_results(results, problem, tile, first_row + 16 * m, o[m], softmax[m], totals);
    }
  }

 private:
  // Starts to copy `TileRows` x `Columns` from the beginnings of two ranges, with zeros past their ends.
  template <int TileRows, int Columns, class Target>
  __device__ __forceinline__ static void copy(Target target, const Rows<const T>& source, int batch, int head,
                                              Steps rows, Steps columns) {
    constexpr int rows_at_once = threads / 8;
    const int own_row = threadIdx.x / 8, own_column = threadIdx.x % 8 * 8;
    const T* corner = source.at(batch, head, rows.begin + own_row) + (columns.begin + own_column);
    auto for_each_column = [&](int row, auto start) {
#pragma unroll
      for (int column = 0; column < Columns; column += 64) {
        if (column + 64 > Columns && column + own_column >= Columns) continue;
        start(target.at(own_row, own_column) + Target::plain_offset(row, column),
              corner + (row * source.row_stride + column),
              columns.end - (columns.begin + column + own_column));
      }
    };
    if (TileRows % rows_at_once == 0 && rows.end - rows.begin >= TileRows &&
        columns.end - columns.begin >= Columns - 8) {
#pragma unroll
      for (int row = 0; row < TileRows; row += rows_at_once) {
        for_each_column(row, [&](SharedAddress to, const T* from, int left) {
          if (columns.end - columns.begin >= Columns)
            vector_load_async(to, from);
          else
            vector_load_async(to, left > 0 ? from : from - 8, max(0, min(8, left)) * sizeof(T));
        });
      }
      return;
    }
#pragma unroll 1
    for (int row = 0; row + own_row < TileRows; row += rows_at_once) {
      for_each_column(row, [&](SharedAddress to, const T* from, int left) {
        const bool exists = rows.begin + row + own_row < rows.end && left > 0;
        vector_load_async(to, exists ? from : source.data, exists ? min(8, left) * sizeof(T) : 0);
      });
    }
  }

  __device__ __forceinline__ static void multiply_keys(float (&s)[patches][count], QTile q_tile, int warp_row,
                                                       KeyTile k_tile) {
#pragma unroll
    for (int depth = 0; depth < padded_head_size; depth += 16) {
      u32 q[patches][4];
#pragma unroll
      for (int m = 0; m < patches; ++m)
        load_matrices(q[m], q_tile.at(warp_row + lane() % 16, depth + lane() / 16 * 8) +
                                QTile::plain_offset(16 * m, 0));
#pragma unroll
      for (int key = 0; key < C.tile_columns; key += 16) {
        u32 k[4];
        load_matrices(
            k, k_tile.at(lane() / 16 * 8 + lane() % 8, depth + (lane() & 8)) + KeyTile::plain_offset(key, 0));
#pragma unroll
        for (int m = 0; m < patches; ++m) {
          mma<T>(s[m] + key / 2, q[m], k);
          mma<T>(s[m] + key / 2 + 4, q[m], k + 2);
        }
      }
    }
  }

  __device__ __forceinline__ static void multiply_values(float (&o)[patches][C.value_size / 2],
                                                         const u32 (&p)[patches][count / 2], KeyTile v_tile) {
#pragma unroll
    for (int key = 0; key < C.tile_columns; key += 16) {
#pragma unroll
      for (int column = 0; column < C.value_size; column += 16) {
        const bool has_second = column + 8 < C.value_size;
        u32 v[4];
        load_matrices_transposed(v, v_tile.at(lane() % 16, column + (has_second ? lane() / 16 * 8 : 0)) +
                                        KeyTile::plain_offset(key, 0));
#pragma unroll
        for (int m = 0; m < patches; ++m) {
          mma<T>(o[m] + column / 2, p[m] + key / 4, v);
          if (has_second) mma<T>(o[m] + column / 2 + 4, p[m] + key / 4, v + 2);
        }
      }
    }
  }
};

}  // namespace ww::attention
