// Deals the keys of a batch of sequences into equal shares, whatever their lengths, and merges what comes of
// those.
//
// Keys are taken in steps of 16. The steps of all sequences are laid end to end, and cut into shares. So a
// share holds pieces of some sequences, and the piece of share i in sequence b has slot i + b to itself.
#pragma once

#include "attention/softmax.cuh"

namespace ww::attention {

inline constexpr int step_keys = 16;

// Four columns of a query's result, over some of its keys.
struct PartialResult {
  float base = -3.4028234663852886e38f, total = 0;
  float sums[4] = {};

  __device__ __forceinline__ void merge(const PartialResult& other) {
    const float top = fmaxf(base, other.base);
    const float own = flushed_exp2((base - top) * log2_e), its = flushed_exp2((other.base - top) * log2_e);
    base = top;
    total = fmaf(total, own, other.total * its);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(sums[i], own, other.sums[i] * its);
  }

  // Once it is over all keys.
  template <class T>
  __device__ __forceinline__ void store(T* row, int quad, float blind_result) const {
    const float factor = total == 0 ? blind_result : __fdividef(1, total);
    const auto pair = [&](int i) { return narrow_pair<T>(sums[i] * factor, sums[i + 1] * factor); };
    reinterpret_cast<uint2*>(row)[quad] = {pair(0), pair(2)};
  }
};

// A piece's sums, which are not normalised, and the base of its weights.
struct Pieces {
  float* sums;    // [slot, head, query, size of a value]
  float* scales;  // [slot, head, query, 2]: the base, and the total of the weights.
  int* slots;     // [batch, 2]: a sequence's first slot, and how many it has.

  template <int Quads>
  __device__ __forceinline__ PartialResult load(i64 place, int quad) const {
    const float2 scale = reinterpret_cast<const float2*>(scales)[place];
    const float4 four = reinterpret_cast<const float4*>(sums)[place * Quads + quad];
    return {scale.x, scale.y, {four.x, four.y, four.z, four.w}};
  }
};

struct Piece {
  int batch, slot;
  Span seen;
  int first_step, end_step;  // Counted from key 0.
};

template <Config C>
__device__ __forceinline__ Span span_of(const Problem& problem, int batch) {
  if constexpr (!C.has_ranges) return {0, problem.keys};
  const Span seen = problem.keys_seen(batch, 0);
  return seen.begin < seen.end ? seen : Span{0, 0};
}

// A sequence without keys has a step too, which gives it a result.
__device__ __forceinline__ int steps_of(Span seen) {
  return max(1, ceil_div(seen.end, step_keys) - seen.begin / step_keys);
}

template <Config C>
class Share {
 public:
  // The whole warp calls this.
  __device__ __forceinline__ Share(const Problem& problem, int index, int count, int least_steps)
      : problem_(problem), index_(index) {
    int total = 0;
    for (int batch = lane(); batch < problem.batch; batch += 32) total += steps_of(keys_of(batch));
    total = __reduce_add_sync(~0u, total);
    size_ = max(ceil_div(total, count), least_steps);
    begin_ = index * size_;
    end_ = min(total, begin_ + size_);
  }

  // Calls `attend(piece)` in order. `slots` is null but for one of the warps that have this share.
  template <class Attend>
  __device__ __forceinline__ void for_each_piece(int* slots, Attend attend) const {
    if (begin_ >= end_) return;
#pragma unroll 1
    for (auto [batch, before] = first_sequence(); before < end_; ++batch) {
      const Span seen = keys_of(batch);
      const int steps = steps_of(seen), offset = seen.begin / step_keys - before;
      if (slots && before >= begin_ && lane() == 0)
        slots[2 * batch] = index_ + batch, slots[2 * batch + 1] = (before + steps - 1) / size_ - index_ + 1;
      attend(Piece{batch, index_ + batch, seen, max(before, begin_) + offset,
                   min(before + steps, end_) + offset});
      before += steps;
    }
  }

 private:
  struct Sequence {
    int batch;
    int before;  // The steps of earlier ones.
  };

  __device__ __forceinline__ Span keys_of(int batch) const { return span_of<C>(problem_, batch); }

  __device__ __forceinline__ Sequence first_sequence() const {
    Sequence found = {0, 0};
    for (int passed = 32; passed == 32;) {
      const int batch = found.batch + lane(), steps = batch < problem_.batch ? steps_of(keys_of(batch)) : 0;
      int so_far = steps;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_up_sync(~0u, so_far, distance);
        if (lane() >= distance) so_far += earlier;
      }
      const bool is_passed = found.before + so_far <= begin_;
      passed = __popc(__ballot_sync(~0u, is_passed));
      found = {found.batch + passed, found.before + __reduce_add_sync(~0u, is_passed ? steps : 0)};
    }
    return found;
  }

  const Problem& problem_;
  int index_, size_, begin_, end_;
};

// A block for each query of each head. `Ways` groups of threads take its pieces in turn, and a thread four
// columns. The order is fixed, so results repeat.
template <int ValueSize, int Ways, class T>
__device__ __forceinline__ void merge_pieces(const Pieces& pieces, const Rows<T>& results, int heads,
                                             int queries, float blind_result) {
  constexpr int quads = ValueSize / 4;
  const int rows = heads * queries, batch = blockIdx.x / rows, row = blockIdx.x % rows;
  const int way = threadIdx.x / quads, quad = threadIdx.x % quads;
  const int first = pieces.slots[2 * batch], count = pieces.slots[2 * batch + 1];

  PartialResult merged;
#pragma unroll 4
  for (int i = way; i < count; i += Ways) merged.merge(pieces.load<quads>(i64(first + i) * rows + row, quad));
  if constexpr (Ways > 1) {
    __shared__ float exchanged[Ways * quads][6];
    memcpy(exchanged[threadIdx.x], &merged, sizeof merged);
    __syncthreads();
    if (way > 0) return;
#pragma unroll
    for (int other = 1; other < Ways; ++other)
      merged.merge(copy_bits<PartialResult>(exchanged[other * quads + quad]));
  }
  merged.store(results.at(batch, row / queries, row % queries), quad, blind_result);
}

}  // namespace ww::attention
