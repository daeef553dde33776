"""The sum of two vectors. Where they are aligned, each T.copy is one bulk copy."""

import torch

from warpweld import tile as T


@T.jit(out_idx=-1)
def vector_sum(block=1024, threads=256, dtype="float32"):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(a: T.Tensor((n,), dtype), b: T.Tensor((n,), dtype), c: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, block), threads=threads) as bx:
            a_tile = T.alloc_shared((block,), dtype)
            b_tile = T.alloc_shared((block,), dtype)
            T.copy(a[bx * block], a_tile)
            T.copy(b[bx * block], b_tile)
            for i in T.Parallel(block):
                c[bx * block + i] = a_tile[i] + b_tile[i]

    return kernel


if __name__ == "__main__":
    kernel = vector_sum()
    a, b = torch.randn(2, 10_000, device=kernel.device)
    torch.testing.assert_close(kernel(a, b), a + b)
    torch.testing.assert_close(kernel(a[1:], b[1:]), a[1:] + b[1:])
