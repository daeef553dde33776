// The products of skinny_gemm.cuh by wgmma, which has four warps read the left operand together.
#pragma once

#include "matmul/skinny_problem.cuh"
#include "warp_specialisation.cuh"

namespace ww::gemm::skinny {

// Where a step starts in what `arrange_left` makes.
template <Config C>
__device__ __forceinline__ i64 arranged_offset(const Extents& extents, int batch, int step) {
  return (i64(batch) * ceil_div(extents.depth, 4 * C.run) + step) * LeftLayout<C>::step_bytes;
}

// The kernel before the product. It lays each step of the left operand out as shared memory will have it,
// with zeros for what is absent. wgmma gives each of four threads a pair of every vector, so the same vector
// of four runs becomes four vectors with a pair of each run.
template <Config C, class Address>
__device__ __forceinline__ void arrange_left(const Extents& extents, Address left, u8* arranged) {
  using Left = LeftLayout<C>;
  constexpr int in_step = Left::rows * Left::run_vectors;
  const int steps = ceil_div(extents.depth, 4 * C.run);
  for (i64 which = blockIdx.x * blockDim.x + threadIdx.x; which < i64(extents.batches) * steps * in_step;
       which += gridDim.x * blockDim.x) {
    const int vector = which % Left::run_vectors, row = which % in_step / Left::run_vectors;
    const int step = which / in_step % steps, batch = which / in_step / steps;
    Pack<u16, 8> runs[4] = {};
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const int k = (4 * step + run) * C.run + 8 * vector;
      if (row < extents.rows && k < extents.depth)
        runs[run] = copy_bits<Pack<u16, 8>>(*reinterpret_cast<const uint4*>(left(Element{batch, 0, row, k})));
    }
    u8* target = arranged + arranged_offset<C>(extents, batch, step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      *reinterpret_cast<uint4*>(target + Left::offset(row, i * Left::run_vectors + vector)) = {
          runs[0].words[i], runs[1].words[i], runs[2].words[i], runs[3].words[i]};
    }
  }
}

// Brings those steps into shared memory. No barrier keeps the warpgroups in step, so one can decode while
// another multiplies.
template <Config C>
class LeftRing {
  static constexpr int step_bytes = LeftLayout<C>::step_bytes;
  using Steps = Ring<C.stages, step_bytes>;

 public:
  __device__ __forceinline__ LeftRing(SharedAddress buffers, SharedAddress barriers)
      : loaded_(buffers, barriers), used_(buffers, barriers) {}

  // All threads call this first.
  __device__ __forceinline__ void open() const {
    loaded_.initialise(C.warps);
    proxy_fence();
    __syncthreads();
  }

  // For one warp. It waits until all have released the stage.
  __device__ __forceinline__ void load(const u8* step) {
    loaded_.fill(step_bytes,
                 [&](SharedAddress buffer, Barrier full) { bulk_load(buffer, step, step_bytes, full); });
  }

  __device__ __forceinline__ SharedAddress await_step() const {
    used_.wait();
    return used_.buffer();
  }

  __device__ __forceinline__ void release_step() { used_.release(); }

 private:
  Steps loaded_, used_;
};

// Two vectors of both of a thread's runs, as the operands of four products. A step goes in such pieces, so
// that the tensor cores work while later weights are decoded.
template <Config C>
struct WgmmaPiece {
  static constexpr int vectors = 2;

  int first_vector;
  u32 weights[16];

  __device__ __forceinline__ void take(const Pairs<C>& pairs) {
#pragma unroll
    for (int i = 0; i < 16; ++i) weights[i] = pairs[i % 2][4 * (first_vector + i / 2 % 2) + i / 4];
  }

  template <class T, int Count>
  __device__ __forceinline__ void start_products(SharedAddress step, float (&sums)[Count]) {
    using Left = LeftLayout<C>;
    const MatrixDescriptor left(SharedTile<2 * Count>{step});
    wgmma_fence(weights);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      wgmma<T, Major::K>(sums, weights + 4 * i, left + Left::offset(0, i * Left::run_vectors + first_vector),
                         true);
    wgmma_commit();
  }
};

}  // namespace ww::gemm::skinny
