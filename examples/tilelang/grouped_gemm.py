"""Each group of A's rows times its own matrix of W, as in a mixture of experts. Only the kernel reads the sizes."""

import torch

import warpweld.tilelang.language as T
from warpweld import tilelang


@tilelang.jit(out_idx=[-1])
def grouped_gemm(groups, N, K, block_M=64, block_N=128, block_K=64):
    M = T.dynamic("M")

    @T.prim_func
    def kernel(
        A: T.Tensor((M, K), T.float16),
        W: T.Tensor((groups, K, N), T.float16),
        Starts: T.Tensor((groups + 1,), T.int32),
        C: T.Tensor((M, N), T.float16),
    ):
        # Each group adds at most one ragged tile.
        with T.Kernel(T.ceildiv(N, block_N), M // block_M + groups, threads=128) as (bx, by):
            A_tile = T.alloc_shared((block_M, block_K), T.float16)
            W_tile = T.alloc_shared((block_K, block_N), T.float16)
            sums = T.alloc_fragment((block_M, block_N), T.float32)

            group, first, tiles_before = -1, 0, 0
            for each in T.serial(groups):
                tiles = T.ceildiv(Starts[each + 1] - Starts[each], block_M)
                if tiles_before <= by < tiles_before + tiles:
                    group, first = each, Starts[each] + (by - tiles_before) * block_M
                tiles_before += tiles

            if group >= 0:
                T.clear(sums)
                for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=3):
                    T.copy(A[first, k * block_K], A_tile)
                    T.copy(W[group, k * block_K, bx * block_N], W_tile)
                    T.gemm(A_tile, W_tile, sums)
                for i, j in T.Parallel(block_M, block_N):
                    if first + i < Starts[group + 1]:
                        C[first + i, bx * block_N + j] = sums[i, j]

    return kernel


def trial(rows=(70, 0, 5, 64), N=72, K=136):
    kernel = grouped_gemm(len(rows), N, K)
    a = (torch.randn(sum(rows), K, device=kernel.device) / K**0.5).half()
    w = torch.randn(len(rows), K, N, device=kernel.device).half()
    starts = torch.tensor([0, *rows], device=kernel.device).cumsum(0).int()
    wanted = torch.cat([part.float() @ each.float() for part, each in zip(a.split(rows), w, strict=True)])
    return lambda: kernel(a, w, starts), wanted


if __name__ == "__main__":
    step, wanted = trial()
    torch.testing.assert_close(step().float(), wanted, rtol=2e-3, atol=2e-3)
