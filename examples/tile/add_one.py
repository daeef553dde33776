"""y = x + 1, with a block for each element, and what becomes of it when x and y overlap."""

import torch

from warpweld import tile as T


@T.jit
def add_one():
    n = T.symbolic("n")

    @T.prim_func
    def kernel(x: T.Tensor[(n,), "float"], y: T.Tensor[(n,), "float"]):
        with T.Kernel(n, threads=32) as pid:
            y[pid] = x[pid] + 1

    return kernel


if __name__ == "__main__":
    kernel = add_one()
    x, y = torch.randn(128, device=kernel.device), torch.empty(128, device=kernel.device)
    kernel(x, y)
    torch.testing.assert_close(y, x + 1)

    print(kernel.get_kernel_source(x, y))
    assert "__restrict__" in kernel.get_kernel_source(x, y)
    assert "__restrict__" not in kernel.get_kernel_source(x[32:96], x[64:128])
