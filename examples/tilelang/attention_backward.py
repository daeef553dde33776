"""The gradients of causal attention. A block keeps a tile of keys, and adds to the queries' gradient by atomics."""

import math

import torch

import warpweld.tilelang.language as T
from warpweld import tilelang


@tilelang.jit(out_idx=[-1], pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def attention_backward(heads, length, dim, block=64):
    scale, tiles = dim**-0.5, tilelang.cdiv(length, block)
    Heads, Rows = T.Tensor((heads, length, dim), T.float16), T.Tensor((heads, length), T.float32)

    @T.prim_func
    def kernel(
        Q: Heads,
        K: Heads,
        V: Heads,
        Out: Heads,
        dOut: Heads,
        LogSumExp: Rows,
        dQKV: T.Tensor((3, heads, length, dim), T.float32),
    ):
        Delta = T.alloc_global((heads, length), T.float32)

        with T.Kernel(tiles, heads, threads=128) as (bx, h):
            products = T.alloc_fragment((block, dim), T.float32)
            delta = T.alloc_fragment((block,), T.float32)
            for i, d in T.Parallel(block, dim):
                products[i, d] = T.float32(Out[h, bx * block + i, d]) * dOut[h, bx * block + i, d]
                dQKV[0, h, bx * block + i, d] = 0
            T.reduce_sum(products, delta, dim=1)
            T.copy(delta, Delta[h, bx * block])

        with T.Kernel(tiles, heads, threads=128) as (bx, h):
            Q_tile, K_tile, V_tile, dOut_tile = [T.alloc_shared((block, dim), T.float16) for _ in range(4)]
            dQ, dK, dV = [T.alloc_fragment((block, dim), T.float32) for _ in range(3)]
            # These have a row for each key.
            P, dP = [T.alloc_fragment((block, block), T.float32) for _ in range(2)]
            narrow = T.alloc_fragment((block, block), T.float16)
            dS_tile = T.alloc_shared((block, block), T.float16)

            T.copy(K[h, bx * block, 0], K_tile)
            T.copy(V[h, bx * block, 0], V_tile)
            T.clear(dK)
            T.clear(dV)
            for q in T.Pipelined(bx, tiles, num_stages=2):
                T.copy(Q[h, q * block, 0], Q_tile)
                T.copy(dOut[h, q * block, 0], dOut_tile)
                T.gemm(K_tile, Q_tile, P, transpose_B=True, clear_accum=True)
                for j, i in T.Parallel(block, block):
                    weight = T.exp(P[j, i] * scale - LogSumExp[h, q * block + i])
                    P[j, i] = T.if_then_else(bx * block + j <= q * block + i, weight, 0)
                T.copy(P, narrow)
                T.gemm(narrow, dOut_tile, dV)

                T.gemm(V_tile, dOut_tile, dP, transpose_B=True, clear_accum=True)
                for j, i in T.Parallel(block, block):
                    narrow[j, i] = P[j, i] * (dP[j, i] - Delta[h, q * block + i]) * scale
                T.gemm(narrow, Q_tile, dK)

                T.copy(narrow, dS_tile)
                T.gemm(dS_tile, K_tile, dQ, transpose_A=True, clear_accum=True)
                T.atomic_add(dQKV[0, h, q * block : (q + 1) * block, :], dQ)
            T.copy(dK, dQKV[1, h, bx * block, 0])
            T.copy(dV, dQKV[2, h, bx * block, 0])

    return kernel


def trial(heads=1, length=100, dim=64):
    kernel = attention_backward(heads, length, dim)
    *qkv, d_out = torch.randn(4, heads, length, dim, device=kernel.device).half()
    exact = torch.stack(qkv).float().requires_grad_()
    is_hidden = torch.ones(length, length, dtype=torch.bool, device=kernel.device).triu(1)
    scores = (exact[0] @ exact[1].mT / math.sqrt(dim)).masked_fill(is_hidden, -math.inf)
    out = scores.softmax(-1) @ exact[2]
    saved = out.detach().half(), d_out, scores.detach().logsumexp(-1)
    return lambda: kernel(*qkv, *saved), torch.autograd.grad(out, exact, d_out.float())[0]


if __name__ == "__main__":
    step, wanted = trial()
    torch.testing.assert_close(step().float(), wanted, rtol=4e-3, atol=4e-3)
