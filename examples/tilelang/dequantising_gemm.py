"""A @ W.T for signed 4-bit weights, two to a byte, with a scale for each 64. They are unpacked in registers."""

import torch

import warpweld.tilelang.language as T
from warpweld import tilelang

GROUP = 64


@tilelang.jit(out_idx=[-1])
def dequantising_gemm(M, N, K, block_M=32, block_N=64):
    @T.prim_func
    def kernel(
        A: T.Tensor((M, K), T.float16),
        Packed: T.Tensor((N, K // 2), T.int8),
        Scales: T.Tensor((N, K // GROUP), T.float16),
        C: T.Tensor((M, N), T.float16),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=128) as (bx, by):
            A_tile = T.alloc_shared((block_M, GROUP), T.float16)
            packed = T.alloc_shared((block_N, GROUP // 2), T.int8)
            weights = T.alloc_fragment((block_N, GROUP), T.float16)
            # Transposed, since only a left factor can be in registers.
            sums = T.alloc_fragment((block_N, block_M), T.float32)
            T.clear(sums)
            for k in T.Pipelined(K // GROUP, num_stages=3):
                T.copy(A[by * block_M, k * GROUP], A_tile)
                T.copy(Packed[bx * block_N, k * GROUP // 2], packed)
                for i, j in T.Parallel(block_N, GROUP):
                    pair = packed[i, j // 2]
                    # These shifts are in int8, so the second extends the sign.
                    nibble = T.if_then_else(j % 2 == 0, pair << 4, pair) >> 4
                    weights[i, j] = nibble * Scales[bx * block_N + i, k]
                T.gemm(weights, A_tile, sums, transpose_B=True)
            for i, j in T.Parallel(block_N, block_M):
                C[by * block_M + j, bx * block_N + i] = sums[i, j]

    return kernel


def trial(M=20, N=100, K=256):
    kernel = dequantising_gemm(M, N, K)
    a = torch.randn(M, K, device=kernel.device).half()
    codes = torch.randint(-8, 8, (N, K), dtype=torch.int8, device=kernel.device)
    scales = (torch.rand(N, K // GROUP, device=kernel.device) / 64).half()
    packed = codes[:, 0::2] & 15 | codes[:, 1::2] << 4
    weights = codes * scales.repeat_interleave(GROUP, 1)
    return lambda: kernel(a, packed, scales), a.float() @ weights.float().T


if __name__ == "__main__":
    step, wanted = trial()
    torch.testing.assert_close(step().float(), wanted, rtol=2e-3, atol=2e-3)
