"""softmax(Q @ K.T / sqrt(dim)) @ V, a tile of keys at a time, so that no score is ever stored."""

import math

import torch

from warpweld import tile as T


@T.jit(out_idx=-1, pass_configs={T.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def flash_attention(batch, heads, length, dim, causal=False, block_M=128, block_N=128, stages=2, threads=256):
    scale = math.log2(math.e) / math.sqrt(dim)
    Heads = T.Tensor((batch, heads, length, dim), "float16")
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def kernel(Q: Heads, K: Heads, V: Heads, Out: Heads):
        with T.Kernel(T.ceildiv(length, block_M), heads, batch, threads=threads) as (bx, h, b):
            Q_tile = T.alloc_shared((block_M, dim), "float16")
            K_tile = T.alloc_shared((block_N, dim), "float16")
            V_tile = T.alloc_shared((block_N, dim), "float16")
            scores = T.alloc_fragment((block_M, block_N), "float32")
            weights = T.alloc_fragment((block_M, block_N), "float16")
            out = T.alloc_fragment((block_M, dim), "float32")
            highest, decay, total, part = [T.alloc_fragment((block_M,), "float32") for _ in range(4)]

            T.copy(Q[b, h, bx * block_M, 0], Q_tile)
            T.fill(highest, -T.infinity("float32"))
            T.clear(total)
            T.clear(out)
            keys = T.min(length, (bx + 1) * block_M) if causal else length
            for k in T.Pipelined(T.ceildiv(keys, block_N), num_stages=stages):
                T.copy(K[b, h, k * block_N, 0], K_tile)
                T.copy(V[b, h, k * block_N, 0], V_tile)
                T.gemm(Q_tile, K_tile, scores, transpose_B=True, policy=by_rows, clear_accum=True)
                if (k + 1) * block_N > (bx * block_M if causal else length):
                    for i, j in T.Parallel(block_M, block_N):
                        last = bx * block_M + i if causal else length - 1
                        scores[i, j] = T.if_then_else(
                            k * block_N + j <= last, scores[i, j], -T.infinity("float32")
                        )

                T.copy(highest, decay)
                T.reduce_max(scores, highest, dim=1, clear=False)
                for i, j in T.Parallel(block_M, block_N):
                    scores[i, j] = T.exp2(scores[i, j] * scale - highest[i] * scale)
                T.reduce_sum(scores, part, dim=1)
                for i in T.Parallel(block_M):
                    decay[i] = T.exp2((decay[i] - highest[i]) * scale)
                    total[i] = total[i] * decay[i] + part[i]
                for i, j in T.Parallel(block_M, dim):
                    out[i, j] *= decay[i]
                T.copy(scores, weights)
                T.gemm(weights, V_tile, out, policy=by_rows)

            for i, j in T.Parallel(block_M, dim):
                out[i, j] /= total[i]
            T.copy(out, Q_tile)
            T.copy(Q_tile, Out[b, h, bx * block_M, 0])

    return kernel


if __name__ == "__main__":
    kernel = flash_attention(1, 2, 200, 128, causal=True)
    q, k, v = torch.randn(3, 1, 2, 200, 128, dtype=torch.float16, device=kernel.device)
    wanted = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    torch.testing.assert_close(kernel(q, k, v), wanted.half(), rtol=2e-3, atol=2e-3)
