// What a generated GEMM with few rows tells the skeleton of skinny_gemm.cuh.
//
// The right operand is the weights. A tile is all rows by a few columns, and each of its slabs has 16 vectors
// of weights: those of 16 columns, or of 8 columns in both parts of a gate.
#pragma once

#include "async_copy.cuh"
#include "matmul/problem.cuh"
#include "pack.cuh"

namespace ww::gemm::skinny {

struct Config {
  int rows;  // The most that the left operand has.
  int warps;
  int across;  // Warps side by side, each with a slab. The others split K.
  int stages;
  bool uses_wgmma;  // Four warps then read the left operand together.

  // In a step, a thread multiplies a run of each of two columns. What a run is made of comes through the
  // ring: 32 neighbouring bytes, or single words such as a scale, or both.
  int run;
  bool has_stream;
  int words;

  int held_steps;     // For which shared memory keeps the left operand. If 0, that comes through a ring too.
  bool has_prologue;  // Generated code computes what is held.
  bool loads_early;   // Nothing that still runs when the kernel starts writes the weights.
};

// In shared memory, the left operand lies in panels, each with a line of every row. A line of global memory
// must stay one: cp.async asks L2 anew for each piece that lands elsewhere.
template <Config C>
struct LeftLayout {
  static constexpr int run_vectors = C.run / 8, row_vectors = 4 * run_vectors;
  static constexpr int line_vectors = row_vectors < 8 ? row_vectors : 8;
  static constexpr int panels = row_vectors / line_vectors;  // Of a step.
  static constexpr int rows = C.uses_wgmma ? (C.rows + 7) / 8 * 8 : C.rows;
  static constexpr int panel_bytes = rows * line_vectors * 16;
  static constexpr int step_bytes = panels * panel_bytes;

  // The swizzle is wgmma's, and one more by panel: four threads read the same vector of their runs at once.
  __device__ __forceinline__ static u32 offset(u32 row, u32 vector) {
    const u32 panel = vector / line_vectors, swizzle = line_vectors == 8 ? row % 8 ^ panel % panels * 2 : 0;
    return panel * panel_bytes + (row * line_vectors + (vector % line_vectors ^ swizzle)) * 16;
  }
};

template <Config C>
struct Run {
  u32 stream[8];
  u32 words[C.words + 1];
};

// A thread's decoded runs, in the upper and the lower half of its slab.
template <Config C>
using Pairs = u32[2][C.run / 2];

inline constexpr int word_pitch = 2 * 32 * 4;  // Between those of a Run, in a warp's slot of the ring.

// Starts the copy of a word of a Run.
struct WordCopier {
  SharedAddress first;

  template <class T>
  __device__ __forceinline__ void operator()(int word, const T* source, bool is_wanted) const {
    word_load_async(first + word * word_pitch, source, is_wanted ? 4 : 0);
  }
};

struct Extents {
  int batches, rows, columns, depth;
  int splits;               // Of K. Each has tiles of its own.
  int first_block, blocks;  // Those of the grid that take this problem's tiles, in turn.
};

// An element of the result.
struct Point {
  int batch, split, row, column;
};

// `left` and `stream` give the address of an Element, which grows evenly with K. With wgmma, `left` is a
// pointer to what `arrange_left` has made. `fetch(point)` loads what `apply(point, sums, fetched)` needs.
// Plain weights have no `copy_words(element, copier)` and no `decode(element, run, pairs, takes_shortcut)`. A
// shortcut gives the same weights in fewer instructions, for the runs that `allows_shortcut(element, run)`
// accepts.
template <class T, int Parts, bool IsKMajor, class Left, class Stream, class CopyWords, class Decode,
          class AllowsShortcut, class Fetch, class Apply>
struct Problem {
  using Type = T;
  static constexpr int parts = Parts, slab_columns = 16 / Parts;
  static constexpr bool is_k_major = IsKMajor, is_decoded = !same<Decode, Nothing>,
                        has_shortcut = !same<AllowsShortcut, Nothing>;

  Extents extents;
  Left left;
  Stream stream;
  Fetch fetch;
  Apply apply;
  CopyWords copy_words;
  Decode decode;
  AllowsShortcut allows_shortcut;

  using Fetched = decltype(fetch(Point{}));

  __device__ __forceinline__ bool has_this_block() const {
    return blockIdx.x - extents.first_block < u32(extents.blocks);
  }
};

template <class T, int Parts, bool IsKMajor, class Left, class Stream, class Fetch, class Apply,
          class CopyWords = Nothing, class Decode = Nothing, class AllowsShortcut = Nothing>
__device__ __forceinline__ auto problem(Extents extents, Left left, Stream stream, Fetch fetch, Apply apply,
                                        CopyWords copy_words = {}, Decode decode = {},
                                        AllowsShortcut allows_shortcut = {}) {
  return Problem<T, Parts, IsKMajor, Left, Stream, CopyWords, Decode, AllowsShortcut, Fetch, Apply>{
      extents, left, stream, fetch, apply, copy_words, decode, allows_shortcut};
}

// One of the elements that a word holds.
template <class T>
__device__ __forceinline__ Wide<T> element_of(u32 word, int position) {
  return Pack<T, 4 / sizeof(T)>{{word}}[position];
}

}  // namespace ww::gemm::skinny
