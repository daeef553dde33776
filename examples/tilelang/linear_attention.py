"""Causal linear attention, a chunk at a time: scores within a chunk, and a running K.T @ V for all before it."""

import torch

import warpweld.tilelang.language as T
from warpweld import tilelang


@tilelang.jit(out_idx=[-1])
def linear_attention(heads, length, dim, chunk=64):
    Heads = T.Tensor((heads, length, dim), T.float16)

    @T.prim_func
    def kernel(Q: Heads, K: Heads, V: Heads, Out: Heads):
        with T.Kernel(heads, threads=128) as h:
            Q_tile, K_tile, V_tile = [T.alloc_shared((chunk, dim), T.float16) for _ in range(3)]
            state = T.alloc_fragment((dim, dim), T.float32)
            state_tile = T.alloc_shared((dim, dim), T.float16)
            scores = T.alloc_fragment((chunk, chunk), T.float32)
            visible = T.alloc_fragment((chunk, chunk), T.float16)
            out = T.alloc_fragment((chunk, dim), T.float32)
            T.clear(state)
            for c in T.Pipelined(T.ceildiv(length, chunk), num_stages=2):
                T.copy(Q[h, c * chunk, 0], Q_tile)
                T.copy(K[h, c * chunk, 0], K_tile)
                T.copy(V[h, c * chunk, 0], V_tile)
                T.gemm(Q_tile, K_tile, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(chunk, chunk):
                    visible[i, j] = T.if_then_else(j <= i, scores[i, j], 0)
                T.copy(state, state_tile)
                T.gemm(visible, V_tile, out, clear_accum=True)
                T.gemm(Q_tile, state_tile, out)
                T.gemm(K_tile, V_tile, state, transpose_A=True)
                T.copy(out, Out[h, c * chunk, 0])

    return kernel


def trial(heads=2, length=150, dim=64):
    kernel = linear_attention(heads, length, dim)
    q, k, v = (torch.randn(3, heads, length, dim, device=kernel.device) / 4).half()
    return lambda: kernel(q, k, v), (q.float() @ k.float().mT).tril() @ v.float()


if __name__ == "__main__":
    step, wanted = trial()
    torch.testing.assert_close(step().float(), wanted, rtol=4e-3, atol=4e-3)
