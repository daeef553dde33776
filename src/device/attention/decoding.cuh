// The forward pass for few queries, which is bound by reading the cache.
//
// Each warp works alone, on 16 queries of one head and on some of the keys, which it streams through a
// ring of its own. Those are its part in a team (teams.cuh), or a share (shares.cuh). Neighbouring warps have
// the same share of other heads, so they read the same pages.
//
// 8-bit floats are converted in registers. ldmatrix then gives a thread four neighbouring elements where it
// would give two pairs, so the queries are loaded, and the sums stored, in that order.
#pragma once

#include "attention/cache.cuh"
#include "attention/teams.cuh"

namespace ww::attention {

// Up to 16 queries, as left operands of products with keys of type Key. Large heads leave no registers for
// them, so each thread then has its words in shared memory.
template <Config C, class Key>
class QueryOperand {
  static constexpr bool is_held = C.head_size + C.value_size <= 384;
  static constexpr int words = CacheTile<Key, C.head_size>::padded_size / 4;

 public:
  static constexpr int shared_bytes = is_held ? 0 : words * 128;

  __device__ __forceinline__ QueryOperand(const Element<C>* first, i64 stride, int rows, SharedAddress room)
      : own_(room + 4 * lane()) {
#pragma unroll
    for (int i = 0; i < words; ++i) {
      const int row = lane() / 4 + i % 2 * 8, depth = i / 4 * 16, half = i / 2 % 2;
      const int column = depth + (is_float8<Key> ? lane() % 4 * 4 + 2 * half : lane() % 4 * 2 + 8 * half);
      const bool exists = row < rows && (depth + 16 <= C.head_size || column < C.head_size);
      held_[i] = exists ? *reinterpret_cast<const u32*>(first + (row * stride + column)) : 0;
    }
#pragma unroll
    for (int i = 0; !is_held && i < words; ++i) store_shared(own_ + 128 * i, held_[i]);
  }

  // The 16 columns from `depth` on.
  __device__ __forceinline__ void get(u32 (&a)[4], int depth) const {
#pragma unroll
    for (int j = 0; j < 4; ++j)
      a[j] = is_held ? held_[depth / 4 + j] : load_shared(own_ + 128 * (depth / 4 + j));
  }

 private:
  SharedAddress own_;
  u32 held_[words];
};

// `TeamBlocks` is 0 for shares.
template <Config C, class Key, class Value, int Warps, int TeamBlocks>
class Decoding {
  using T = Element<C>;
  using KeyTile = CacheTile<Key, C.head_size>;
  using ValueTile = CacheTile<Value, C.value_size>;
  using Queries = QueryOperand<C, Key>;
  using Sums = float[ValueTile::padded_size / 2];

  static constexpr int stage_bytes = KeyTile::bytes + ValueTile::bytes, ring_bytes = C.stages * stage_bytes;
  static constexpr int piece_bytes =
      TeamBlocks == 0 ? 0 : ceil_div(C.tile_rows * (C.value_size + 2), 256) * 1024;
  static constexpr int own_bytes = ring_bytes + Queries::shared_bytes,
                       warp_bytes = own_bytes > piece_bytes ? own_bytes : piece_bytes;
  using OwnTeam = Team<C.value_size, TeamBlocks, Warps, warp_bytes>;
  static_assert(C.tile_rows == 16 && C.tile_columns == step_keys && !C.has_bias && !C.has_summary);

 public:
  __device__ static constexpr int shared_bytes() {
    if constexpr (TeamBlocks > 0) return OwnTeam::shared_bytes;
    return Warps * warp_bytes;
  }

  // `results` has `result_queries` in each head, which are not grouped.
  template <class Keys, class Values, class R>
  __device__ __forceinline__ static void run_team(const Rows<const T>& queries, const Keys& keys,
                                                  const Values& values, const Problem& problem,
                                                  const R& rules, const Rows<T>& results,
                                                  int result_queries) {
    const OwnTeam team;
    const u32 tiles = ceil_div(problem.queries, C.tile_rows), sheet = team.index() / tiles;
    const int batch = sheet / problem.heads, head = sheet % problem.heads;
    const int first_row = team.index() % tiles * C.tile_rows;
    attend(queries, keys, values, problem, rules, team.own_piece(batch, span_of<C>(problem, batch)), head,
           first_row, team.pieces_of(threadIdx.x / 32), 0);
    team.merge(problem.queries - first_row, [&](int row, int quad, const PartialResult& result) {
      const int place = head * problem.queries + first_row + row;
      result.store(results.at(batch, place / result_queries, place % result_queries), quad,
                   problem.blind_result);
    });
  }

  template <class Keys, class Values, class R>
  __device__ __forceinline__ static void run_shares(const Rows<const T>& queries, const Keys& keys,
                                                    const Values& values, const Problem& problem,
                                                    const R& rules, const Pieces& pieces, int shares,
                                                    int least_steps) {
    const u32 warp = blockIdx.x * Warps + threadIdx.x / 32, tiles = ceil_div(problem.queries, C.tile_rows);
    const u32 sheets = problem.heads * tiles, sheet = warp % sheets;
    if (warp / sheets >= shares) return;
    const Share<C> share(problem, warp / sheets, shares, least_steps);
    share.for_each_piece(sheet == 0 ? pieces.slots : nullptr, [&](const Piece& piece) {
      const int head = sheet / tiles, first_row = sheet % tiles * C.tile_rows;
      attend(queries, keys, values, problem, rules, piece, head, first_row, pieces,
             (i64(piece.slot) * problem.heads + head) * problem.queries + first_row);
    });
  }

 private:
  template <class Keys, class Values, class R>
  __device__ __forceinline__ static void attend(const Rows<const T>& queries, const Keys& keys,
                                                const Values& values, const Problem& problem, const R& rules,
                                                const Piece& piece, int head, int first_row,
                                                const Pieces& pieces, i64 first_place) {
    const SharedAddress ring = SharedAddress(shared_memory<u8>(0)) + threadIdx.x / 32 * warp_bytes;
    const auto stage = [&](u32 step) { return ring + step % C.stages * stage_bytes; };
    const auto keys_at = [&](int step) { return StepKeys{piece.batch, head, step * step_keys, piece.seen}; };

    const Queries q(queries.at(piece.batch, head, first_row), queries.row_stride, problem.queries - first_row,
                    ring + ring_bytes);
    Softmax<C> softmax(problem.scale);
    Sums o = {};
#pragma unroll 1
    for (int ahead = piece.first_step; ahead < piece.end_step + C.stages - 1; ++ahead) {
      if (ahead < piece.end_step) {
        // Both before any copy, so that they share their lookups in a table.
        const RowStarts key_rows(keys, keys_at(ahead)), value_rows(values, keys_at(ahead));
        KeyTile{{stage(ahead)}}.start_copy(key_rows, keys_at(ahead));
        ValueTile{{stage(ahead) + KeyTile::bytes}}.start_copy(value_rows, keys_at(ahead));
      }
      vector_commit();
      const int step = ahead - (C.stages - 1);
      if (step < piece.first_step) continue;

      // Those of the keys that this thread's operands hold. They load while the copy lands.
      float key_scales[2], value_scales[4];
#pragma unroll
      for (int i = 0; i < 2; ++i) key_scales[i] = scale_of(keys, keys_at(step), lane() / 4 + 8 * i);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        value_scales[i] = scale_of(values, keys_at(step), lane() % 4 * 2 + i % 2 + i / 2 * 8);
      const auto apply_rules = [&](float (&scores)[8]) {
        float unused[8];
        make_scores<C, true>(scores, unused, problem, rules, {piece.batch, head, first_row, step * step_keys},
                             {{ring}, 0}, false);
      };
      float masks[8] = {};  // Likewise, if they need no scores.
      if constexpr (!C.changes_scores) apply_rules(masks);
      vector_wait<C.stages - 1>();
      __syncwarp();

      float s[8] = {};
      multiply_keys<Keys::has_scale>(s, q, {stage(step)}, key_scales);
      if constexpr (C.changes_scores) apply_rules(s);
#pragma unroll
      for (int i = 0; i < 8; ++i) s[i] = masks[i] == 0 ? s[i] : -infinity<float>();
      if (softmax.is_outgrown(s)) softmax.raise_base(s), softmax.rescale(o);
      softmax.to_weights(s);
      u32 p[4];
      to_operand<T>(p, s);
      multiply_values<Values::has_scale>(o, p, {stage(step) + KeyTile::bytes}, value_scales);
      __syncwarp();
    }
    __syncwarp();  // In a team, the piece takes the place of the ring and the queries.
    store(pieces, first_place, problem.queries - first_row, o, softmax);
  }

  template <bool Scaled>
  __device__ __forceinline__ static void multiply_keys(float (&s)[8], const Queries& q,
                                                       SharedTile<step_keys> tile, const float (&scales)[2]) {
#pragma unroll
    for (int column = 0; column < KeyTile::columns; column += 16) {
      u32 k[4];  // Two blocks of columns for the first eight keys, and then for the others.
      load_matrices(k, tile.at(lane() / 16 * 8 + lane() % 8, column + (lane() & 8)));
      u32 a[4];
      if constexpr (is_float8<Key>) {
#pragma unroll
        for (int block = 0; block < 2; ++block) {
          q.get(a, 2 * column + 16 * block);
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const auto pair = [&](u32 codes) {
              return dequantised<T, Key, Scaled>(codes, scales[half], scales[half]);
            };
            const u32 pairs[2] = {pair(k[2 * half + block]), pair(k[2 * half + block] >> 16)};
            mma<T>(s + 4 * half, a, pairs);
          }
        }
      } else {
        q.get(a, column);
        mma<T>(s, a, k);
        mma<T>(s + 4, a, k + 2);
      }
    }
  }

  template <bool Scaled>
  __device__ __forceinline__ static void multiply_values(Sums& o, const u32 (&p)[4],
                                                         SharedTile<step_keys> tile,
                                                         const float (&scales)[4]) {
#pragma unroll
    for (int column = 0; column < ValueTile::columns; column += 16) {
      u32 v[4];  // Two blocks of keys for the first eight columns, and then for the others.
      load_matrices_transposed(v, tile.at(lane() % 16, column + lane() / 16 * 8));
#pragma unroll
      for (int m = 0; m < 4; m += 2) {
        if constexpr (is_float8<Value>) {
          // A register holds an even and an odd element of each of two keys. Each kind has a product.
#pragma unroll
          for (int odd = 0; odd < 2; ++odd) {
            const auto pair = [&](int half) {
              return dequantised<T, Value, Scaled>(__byte_perm(v[m + half], 0, odd ? 0x4431 : 0x4420),
                                                   scales[2 * half], scales[2 * half + 1]);
            };
            const u32 pairs[2] = {pair(0), pair(1)};
            mma<T>(o + column + 4 * (m + odd), p, pairs);
          }
        } else {
          mma<T>(o + column / 2 + 2 * m, p, v + m);
        }
      }
    }
  }

  __device__ __forceinline__ static void store(const Pieces& pieces, i64 first_place, int rows, const Sums& o,
                                               const Softmax<C>& softmax) {
    const float totals[2] = {softmax.total(0), softmax.total(1)};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = lane() / 4 + 8 * r;
      if (row >= rows) continue;
      float* sums = pieces.sums + (first_place + row) * C.value_size;
#pragma unroll
      for (int column = 0; column < C.value_size; column += is_float8<Value> ? 16 : 8) {
        const float* own = o + column / 2 + 2 * r;
        if constexpr (is_float8<Value>)
          reinterpret_cast<float4*>(sums + column)[lane() % 4] = {own[0], own[4], own[1], own[5]};
        else
          reinterpret_cast<float2*>(sums + column)[lane() % 4] = {own[0], own[1]};
      }
      if (lane() % 4 == 0)
        reinterpret_cast<float2*>(pieces.scales)[first_place + row] = {softmax.log_sum_exp(r, 1).base,
                                                                       totals[r]};
    }
  }
};

}  // namespace ww::attention
