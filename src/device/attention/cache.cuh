// Keys or values as a cache has them: each row at any address, and perhaps in 8-bit floats with a scale.
#pragma once

#include "attention/shares.cuh"

namespace ww::attention {

// Generated from the user's program. They are asked only about keys that exist, and ignore the query.
template <class Row, class Scale>
struct Cache {
  Row row;      // (Position) -> the address of its first element, on a 16-byte boundary
  Scale scale;  // (Position) -> float, or nullptr if there is none

  static constexpr bool has_scale = !same<Scale, decltype(nullptr)>;
};

template <class Row, class Scale>
Cache(Row, Scale) -> Cache<Row, Scale>;

// The keys of one step that are read. All others count as zeros.
struct StepKeys {
  int batch, head, first;
  Span seen;

  __device__ __forceinline__ bool has(int i) const { return first + i >= seen.begin && first + i < seen.end; }
  __device__ __forceinline__ Position nearest(int i) const {
    return {batch, head, 0, max(min(first + i, seen.end - 1), seen.begin)};
  }
};

// A warp copies a step, and eight lanes a row. These are the rows that a lane has a part in.
struct RowStarts {
  const u16* of[step_keys / 4];

  template <class Source>
  __device__ __forceinline__ RowStarts(const Source& cache, const StepKeys& keys) {
#pragma unroll
    for (int i = 0; i < step_keys / 4; ++i)
      of[i] = reinterpret_cast<const u16*>(cache.row(keys.nearest(lane() / 8 + 4 * i)));
  }
};

// One step's rows of `Size` elements in shared memory, as they are stored. Its columns count pairs of bytes.
template <class Stored, int Size>
struct CacheTile {
  static constexpr int row_bytes = Size * sizeof(Stored);
  static constexpr int columns = ceil_div(row_bytes, 32) * 16;  // What is past a row's end is zero.
  static constexpr int padded_size = columns * 2 / sizeof(Stored);
  static constexpr int bytes = SharedTile<step_keys>::bytes(columns);

  SharedTile<step_keys> tile;

  __device__ __forceinline__ void start_copy(const RowStarts& starts, const StepKeys& keys) const {
    const int own_row = lane() / 8, own_column = lane() % 8 * 8;
#pragma unroll
    for (int i = 0; i < step_keys / 4; ++i) {
      const int row = own_row + 4 * i;
#pragma unroll
      for (int panel = 0; panel < columns; panel += 64) {
        const int column = panel + own_column;
        if (panel + 64 > columns && column >= columns) continue;
        const bool is_inside = 2 * (panel + 64) <= row_bytes || 2 * column < row_bytes;
        vector_load_async(tile.at(row, own_column) + tile.plain_offset(0, panel),
                          starts.of[i] + (is_inside ? column : 0), is_inside && keys.has(row) ? 16 : 0);
      }
    }
  }
};

// Two 8-bit floats as a pair of T: each times its scale and rounded, as eager does it.
template <class T, class Stored, bool Scaled>
__device__ __forceinline__ u32 dequantised(u16 codes, float low_scale, float high_scale) {
  const u32 pair = float16_pair<Stored>(codes);
  if constexpr (same<T, f16> && !Scaled) return pair;
  const float low = MatrixElement<f16>::unpack(pair, 0), high = MatrixElement<f16>::unpack(pair, 1);
  return Scaled ? narrow_pair<T>(low * low_scale, high * high_scale) : narrow_pair<T>(low, high);
}

template <class Source>
__device__ __forceinline__ float scale_of(const Source& cache, const StepKeys& keys, int i) {
  if constexpr (Source::has_scale) {
    const float scale = cache.scale(keys.nearest(i));
    return keys.has(i) ? scale : 0;
  } else {
    return 1;
  }
}

}  // namespace ww::attention
