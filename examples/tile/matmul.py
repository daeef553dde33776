"""relu(A @ B), on the tensor cores, with the next tiles on their way while these are multiplied."""

import torch

from warpweld import tile as T


@T.jit(out_idx=-1)
def matmul(M, N, K, block_M=128, block_N=256, block_K=64, stages=3, threads=256, dtype="float16"):
    @T.prim_func
    def kernel(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            A_tile = T.alloc_shared((block_M, block_K), dtype)
            B_tile = T.alloc_shared((block_K, block_N), dtype)
            C_tile = T.alloc_shared((block_M, block_N), dtype)
            sums = T.alloc_fragment((block_M, block_N), "float32")
            T.use_swizzle(panel_size=8)
            T.clear(sums)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], A_tile)
                T.copy(B[k * block_K, bx * block_N], B_tile)
                T.gemm(A_tile, B_tile, sums, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(block_M, block_N):
                sums[i, j] = T.max(sums[i, j], 0)
            T.copy(sums, C_tile)
            T.copy(C_tile, C[by * block_M, bx * block_N])

    return kernel


if __name__ == "__main__":
    kernel = matmul(200, 264, 328)
    a = torch.randn(200, 328, dtype=torch.float16, device=kernel.device)
    b = torch.randn(328, 264, dtype=torch.float16, device=kernel.device)
    torch.testing.assert_close(kernel(a, b), (a.float() @ b.float()).relu().half(), rtol=2e-3, atol=2e-3)
