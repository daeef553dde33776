"""One step of multi-head latent attention: all heads share one cache, whose latent part is keys and values too."""

import math

import torch

import warpweld.tilelang.language as T
from warpweld import tilelang


@tilelang.jit(out_idx=[-1], pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def mla_decoding(batch, heads, length, latent=512, rotary=64, block_H=64, block_N=64):
    scale = math.log2(math.e) / math.sqrt(latent + rotary)

    @T.prim_func
    def kernel(
        Q: T.Tensor((batch, heads, latent + rotary), T.float16),
        Cache: T.Tensor((batch, length, latent + rotary), T.float16),
        Out: T.Tensor((batch, heads, latent), T.float16),
    ):
        with T.Kernel(T.ceildiv(heads, block_H), batch, threads=256) as (bx, b):
            Q_latent = T.alloc_shared((block_H, latent), T.float16)
            Q_rotary = T.alloc_shared((block_H, rotary), T.float16)
            K_latent = T.alloc_shared((block_N, latent), T.float16)
            K_rotary = T.alloc_shared((block_N, rotary), T.float16)
            weights = T.alloc_shared((block_H, block_N), T.float16)
            scores = T.alloc_fragment((block_H, block_N), T.float32)
            out = T.alloc_fragment((block_H, latent), T.float32)
            highest, decay, total, part = [T.alloc_fragment((block_H,), T.float32) for _ in range(4)]

            T.copy(Q[b, bx * block_H, 0], Q_latent)
            T.copy(Q[b, bx * block_H, latent], Q_rotary)
            T.fill(highest, -T.infinity(T.float32))
            T.clear(total)
            T.clear(out)
            for k in T.Pipelined(T.ceildiv(length, block_N), num_stages=2):
                T.copy(Cache[b, k * block_N, 0], K_latent)
                T.copy(Cache[b, k * block_N, latent], K_rotary)
                for i, j in T.Parallel(block_H, block_N):
                    scores[i, j] = T.if_then_else(k * block_N + j < length, 0, -T.infinity(T.float32))
                T.gemm(Q_latent, K_latent, scores, transpose_B=True, policy=T.GemmWarpPolicy.FullCol)
                T.gemm(Q_rotary, K_rotary, scores, transpose_B=True, policy=T.GemmWarpPolicy.FullCol)

                T.copy(highest, decay)
                T.reduce_max(scores, highest, dim=1, clear=False)
                for i, j in T.Parallel(block_H, block_N):
                    scores[i, j] = T.exp2((scores[i, j] - highest[i]) * scale)
                T.reduce_sum(scores, part, dim=1)
                T.copy(scores, weights)
                for i in T.Parallel(block_H):
                    decay[i] = T.exp2((decay[i] - highest[i]) * scale)
                    total[i] = total[i] * decay[i] + part[i]
                for i, d in T.Parallel(block_H, latent):
                    out[i, d] *= decay[i]
                T.gemm(weights, K_latent, out, policy=T.GemmWarpPolicy.FullCol)

            for i, d in T.Parallel(block_H, latent):
                out[i, d] /= total[i]
            T.copy(out, Q_latent)
            T.copy(Q_latent, Out[b, bx * block_H, 0])

    return kernel


def trial(batch=1, heads=64, length=150):
    kernel = mla_decoding(batch, heads, length)
    q, cache = (torch.randn(batch, rows, 576, device=kernel.device).half() for rows in (heads, length))
    weights = (q.float() @ cache.float().mT / math.sqrt(576)).softmax(-1)
    return lambda: kernel(q, cache), weights @ cache[..., :512].float()


if __name__ == "__main__":
    step, wanted = trial()
    torch.testing.assert_close(step().float(), wanted, rtol=2e-3, atol=2e-3)
