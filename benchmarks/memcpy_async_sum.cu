// The tile language's sum of two vectors as libcu++ would have it written. `n` is a multiple of BLOCK.
#include <cooperative_groups.h>

#include <cuda/barrier>

namespace {

__global__ void __launch_bounds__(THREADS)
    sum(const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ c) {
  __shared__ alignas(128) float4 a_tile[BLOCK / 4], b_tile[BLOCK / 4];
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ cuda::barrier<cuda::thread_scope_block> arrived;
  const auto block = cooperative_groups::this_thread_block();
  if (threadIdx.x == 0) {
    init(&arrived, THREADS);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  block.sync();

  const size_t start = size_t{blockIdx.x} * BLOCK;
  const cuda::aligned_size_t<16> bytes(sizeof a_tile);
  cuda::memcpy_async(block, a_tile, reinterpret_cast<const float4*>(a + start), bytes, arrived);
  cuda::memcpy_async(block, b_tile, reinterpret_cast<const float4*>(b + start), bytes, arrived);
  arrived.arrive_and_wait();

#pragma unroll
  for (int step = 0; step < BLOCK / 4 / THREADS; ++step) {
    const int i = step * THREADS + threadIdx.x;
    const float4 x = a_tile[i], y = b_tile[i];
    reinterpret_cast<float4*>(c + start)[i] = {x.x + y.x, x.y + y.y, x.z + y.z, x.w + y.w};
  }
}

}  // namespace

extern "C" void launch(const float* a, const float* b, float* c, long long n, cudaStream_t stream) {
  sum<<<n / BLOCK, THREADS, 0, stream>>>(a, b, c);
}
