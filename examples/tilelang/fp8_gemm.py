"""A @ B.T in FP8, with a scale for each row of A and each block of K, applied as the sums are gathered."""

import torch

import warpweld.tilelang.language as T
from warpweld import tilelang


@tilelang.jit(out_idx=[-1])
def fp8_gemm(M, N, K, block_M=64, block_N=64, block_K=128, dtype=T.float8_e4m3):
    blocks = tilelang.cdiv(K, block_K)

    @T.prim_func
    def kernel(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((N, K), dtype),
        Scales: T.Tensor((M, blocks), T.float32),
        C: T.Tensor((M, N), T.float16),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=128) as (bx, by):
            A_tile = T.alloc_shared((block_M, block_K), dtype)
            B_tile = T.alloc_shared((block_N, block_K), dtype)
            part = T.alloc_fragment((block_M, block_N), T.float32)
            sums = T.alloc_fragment((block_M, block_N), T.float32)
            T.clear(sums)
            for k in T.Pipelined(blocks, num_stages=3):
                T.copy(A[by * block_M, k * block_K], A_tile)
                T.copy(B[bx * block_N, k * block_K], B_tile)
                T.gemm(A_tile, B_tile, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(block_M, block_N):
                    sums[i, j] += part[i, j] * Scales[by * block_M + i, k]
            T.copy(sums, C[by * block_M, bx * block_N])

    return kernel


def trial(M=100, N=72, K=384):
    kernel = fp8_gemm(M, N, K)
    a, b = (torch.randn(rows, K, device=kernel.device).to(torch.float8_e4m3fn) for rows in (M, N))
    scales = torch.rand(M, K // 128, device=kernel.device) / 16
    return lambda: kernel(a, b, scales), (a.float() * scales.repeat_interleave(128, 1)) @ b.float().T


if __name__ == "__main__":
    step, wanted = trial()
    torch.testing.assert_close(step().float(), wanted, rtol=2e-3, atol=2e-3)
