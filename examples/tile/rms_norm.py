"""RMS norm. A block keeps its rows in registers, so it reads them once."""

import torch

from warpweld import tile as T


@T.jit(out_idx=-1)
def rms_norm(n, rows=1, threads=128, dtype="bfloat16"):
    m = T.dynamic("m")

    @T.prim_func
    def kernel(
        x: T.Tensor((m, n), dtype), weight: T.Tensor((n,), dtype), eps: T.float32, y: T.Tensor((m, n), dtype)
    ):
        with T.Kernel(T.ceildiv(m, rows), threads=threads) as bx:
            values = T.alloc_fragment((rows, n), "float32")
            squares = T.alloc_fragment((rows, n), "float32")
            scale = T.alloc_fragment((rows,), "float32")
            T.copy(x[bx * rows, 0], values)
            for i, j in T.Parallel(rows, n):
                squares[i, j] = values[i, j] * values[i, j]
            T.reduce_sum(squares, scale, dim=1)
            for i in T.Parallel(rows):
                scale[i] = T.rsqrt(scale[i] / n + eps)
            for i, j in T.Parallel(rows, n):
                y[bx * rows + i, j] = values[i, j] * scale[i] * weight[j]

    return kernel


if __name__ == "__main__":
    kernel = rms_norm(1024)
    x = torch.randn(37, 1024, dtype=torch.bfloat16, device=kernel.device)
    weight = torch.randn(1024, dtype=torch.bfloat16, device=kernel.device)
    wanted = torch.nn.functional.rms_norm(x.float(), (1024,), weight.float(), 1e-5)
    torch.testing.assert_close(kernel(x, weight, 1e-5), wanted.bfloat16())
