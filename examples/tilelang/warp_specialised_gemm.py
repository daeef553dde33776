"""A @ B, where one warpgroup fills a ring of stages by TMA and the others multiply. It needs sm_90 or newer."""

import torch

import warpweld.tilelang.language as T
from warpweld import tilelang


@tilelang.jit(out_idx=[-1])
def warp_specialised_gemm(M, N, K, block_M=128, block_N=128, block_K=64, stages=3):
    steps = tilelang.cdiv(K, block_K)

    @T.prim_func
    def kernel(
        A: T.Tensor((M, K), T.float16), B: T.Tensor((K, N), T.float16), C: T.Tensor((M, N), T.float16)
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=384) as (bx, by):
            A_ring = T.alloc_shared((stages, block_M, block_K), T.float16)
            B_ring = T.alloc_shared((stages, block_K, block_N), T.float16)
            C_tile = T.alloc_shared((block_M, block_N), T.float16)
            sums = T.alloc_fragment((block_M, block_N), T.float32)
            full = T.alloc_barrier([128] * stages)
            free = T.alloc_barrier([256] * stages)

            with T.ws(2):
                for k in T.serial(steps):
                    lap, stage = k // stages, k % stages
                    T.barrier_wait(free[stage], (lap + 1) % 2)
                    T.tma_copy(A[by * block_M, k * block_K], A_ring[stage, :, :], barrier=full[stage])
                    T.tma_copy(B[k * block_K, bx * block_N], B_ring[stage, :, :], barrier=full[stage])
                    T.barrier_arrive(full[stage])

            with T.ws(0, 1):
                T.clear(sums)
                for k in T.serial(steps):
                    lap, stage = k // stages, k % stages
                    T.barrier_wait(full[stage], lap % 2)
                    T.gemm(A_ring[stage, :, :], B_ring[stage, :, :], sums)
                    T.barrier_arrive(free[stage])
                T.copy(sums, C_tile)
                T.copy(C_tile, C[by * block_M, bx * block_N])

    return kernel


def trial(M=136, N=120, K=456):
    kernel = warp_specialised_gemm(M, N, K)
    a = (torch.randn(M, K, device=kernel.device) / K**0.5).half()
    b = torch.randn(K, N, device=kernel.device).half()
    return lambda: kernel(a, b), a.float() @ b.float()


if __name__ == "__main__":
    step, wanted = trial()
    torch.testing.assert_close(step().float(), wanted, rtol=2e-3, atol=2e-3)
