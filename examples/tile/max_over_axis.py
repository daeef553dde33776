"""x.amax(1) of a tensor with three axes."""

import torch

from warpweld import tile as T


@T.jit(out_idx=-1)
def max_over_axis(rows=32, columns=128, threads=256, dtype="float32"):
    batch, m, n = T.dynamic("batch, m, n")

    @T.prim_func
    def kernel(x: T.Tensor((batch, m, n), dtype), y: T.Tensor((batch, n), dtype)):
        with T.Kernel(T.ceildiv(n, columns), batch, threads=threads) as (bx, b):
            partial = T.alloc_fragment((rows, columns), dtype)
            highest = T.alloc_fragment((columns,), dtype)
            T.fill(partial, -T.infinity(dtype))
            for k in T.serial(T.ceildiv(m, rows)):
                for i, j in T.Parallel(rows, columns):
                    if k * rows + i < m:  # Past the edge a load gives zero, which might win.
                        partial[i, j] = T.max(partial[i, j], x[b, k * rows + i, bx * columns + j])
            T.reduce_max(partial, highest, dim=0)
            T.copy(highest, y[b, bx * columns])

    return kernel


if __name__ == "__main__":
    kernel = max_over_axis()
    x = torch.randn(3, 70, 201, device=kernel.device) - 5
    torch.testing.assert_close(kernel(x), x.amax(1))
