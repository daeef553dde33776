"""Views, workspaces, reducers, and the operations on tiles that are written with loops."""

import pytest
import torch
import torch.nn.functional as F

import warpweld
from tile_harness import assert_equal, build, product, thorough, whole_numbers
from warpweld import tile as T


@pytest.mark.parametrize("alloc", [T.alloc_fragment, T.alloc_shared], ids=["fragment", "shared"])
def test_a_reshaped_tile_is_reduced_indexed_and_copied(alloc, device):
    @T.prim_func
    def kernel(X: T.Tensor((8, 64), "float32"), Y: T.Tensor((16, 32), "float32")):
        with T.Kernel(1):
            tile, greatest = alloc((8, 64), "float32"), T.alloc_fragment((8, 4), "float32")
            groups = T.reshape(tile, (8, 4, 16))
            T.copy(X, tile)
            T.reduce_absmax(groups, greatest, dim=2)
            for i, group, j in T.Parallel(8, 4, 16):
                groups[i, group, j] += greatest[i, group]
            T.fill(groups[7, 1:3, :], 9)
            T.copy(T.reshape(groups, (16, 32)), Y[0, 0])

    x = torch.randn(8, 64, device=device)
    wanted = x.view(8, 4, 16) + x.view(8, 4, 16).abs().amax(2, keepdim=True)
    wanted[7, 1:3] = 9
    assert_equal(build(kernel)(x), wanted.view(16, 32))


def test_a_tile_is_viewed_as_narrower_and_wider_elements(device):
    @T.prim_func
    def kernel(
        X: T.Tensor((4, 8), "float16"),
        Words: T.Tensor((16,), "int32"),
        Bytes: T.Tensor((64,), "int8"),
        Y: T.Tensor((4, 8), "float16"),
    ):
        with T.Kernel(1, threads=4):
            tx, tile, own = (
                T.get_thread_binding(),
                T.alloc_shared((4, 8), "float16"),
                T.alloc_local((4,), "int32"),
            )
            T.copy(X, tile)
            T.copy(T.view(tile, (16,), "int32"), Words)
            T.copy(T.view(tile, (64,), "int8"), Bytes)
            for j in T.serial(8):
                T.view(own, (8,), "float16")[j] = X[tx, 7 - j]
            for j in T.serial(4):
                T.view(tile, (4, 4), "int32")[tx, j] = own[j]
            T.copy(tile, Y)

    x = torch.randn(4, 8, device=device).half()
    words, single_bytes, y = build(kernel, out_idx=[1, 2, 3])(x)
    assert_equal(words, x.view(torch.int32).flatten())
    assert_equal(single_bytes, x.view(torch.int8).flatten())
    assert_equal(y, x.flip(1))


def test_each_thread_or_iteration_may_copy_its_own_slice_of_a_view(device):
    @T.prim_func
    def kernel(X: T.Tensor((256,), "float32"), Y: T.Tensor((3, 32, 8), "float32")):
        with T.Kernel(1, threads=32):
            tx, tile = T.get_thread_binding(), T.alloc_shared((256,), "float32")
            rows, own, turned = T.reshape(tile, (32, 8)), *(T.alloc_local(n, "float32") for n in (8, (4, 2)))
            T.copy(X, tile)
            T.copy(rows[31 - tx, :], own)
            T.copy(own, Y[0, tx, :])
            for i in T.Parallel(32):
                T.copy(rows[i, :], Y[1, i, :])
            T.transpose(T.reshape(own, (2, 4)), turned)
            T.copy(T.reshape(turned, (8,)), Y[2, tx, :])

    x = torch.randn(32, 8, device=device)
    wanted = [x.flip(0), x, x.flip(0).view(32, 2, 4).mT.flatten(1)]
    assert_equal(build(kernel)(x.flatten()), torch.stack(wanted))


def test_a_thread_sees_its_own_stores_through_a_view_of_another_dtype(device):
    @T.prim_func
    def kernel(X: T.Tensor((64,), "float32"), At: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1):
            bits = T.view(X, dtype="int32")
            for i in T.Parallel(64):
                before = bits[At[i]]
                X[i] = 2
                Y[i] = bits[At[i]] - before

    got = build(kernel)(torch.ones(64, device=device), torch.arange(64, dtype=torch.int32, device=device))
    assert got.tolist() == [1 << 23] * 64


def test_a_convolution_is_a_product_of_im2col_and_views_of_its_arguments(device):
    @T.prim_func
    def kernel(
        X: T.Tensor((2, 9, 8, 8), "float16"),
        W: T.Tensor((3, 3, 8, 32), "float16"),
        Y: T.Tensor((2, 4, 3, 32), "float32"),
    ):
        with T.Kernel(2, threads=64) as bx:
            weights, pixels = T.Tensor((72, 32), "float16", W.data), T.reshape(Y, (24, 32))
            a, b = T.alloc_shared((16, 32), "float16"), T.alloc_shared((32, 32), "float16")
            sums = T.alloc_fragment((16, 32), "float32")
            T.clear(sums)
            for k in T.Pipelined(3, num_stages=2):
                T.im2col(X, a, bx, k, kernel=3, stride=2, dilation=2, pad=1)
                T.copy(weights[k * 32, 0], b)
                T.gemm(a, b, sums)
            T.copy(sums, pixels[bx * 16, 0])

    x, w = whole_numbers(device, 2, 9, 8, 8), whole_numbers(device, 3, 3, 8, 32)
    wanted = F.conv2d(
        x.permute(0, 3, 1, 2).cpu(), w.permute(3, 2, 0, 1).cpu(), stride=2, padding=1, dilation=2
    )
    compiled = build(kernel)
    assert_equal(compiled(x.half(), w.half()).cpu(), wanted.permute(0, 2, 3, 1))
    assert "tensor_load" in compiled.get_kernel_source(arch="sm_90")


def test_a_view_of_an_argument_is_ordered_with_it_and_checked_at_each_call(device):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor((n,), "int16")):
        words = T.view(X, (n // 2,), "int32")
        with T.Kernel(1):
            for i in T.Parallel(n):
                X[i] = i
            for i in T.Parallel(n // 2):
                words[n // 2 - 1 - i] += 1 << 16

    compiled, x = build(kernel, out_idx=None), torch.zeros(9, dtype=torch.int16, device=device)
    compiled(x[:8])
    assert x.tolist() == [0, 2, 2, 4, 4, 6, 6, 8, 0]
    with pytest.raises(warpweld.UserError, match="another number of bytes"):
        compiled(x)
    with pytest.raises(warpweld.UserError, match="must start on a multiple of 4 bytes"):
        compiled(x[1:])


@pytest.mark.parametrize("is_traced", [False, thorough(True)])
def test_a_workspace_passes_from_one_kernel_to_the_next_and_is_not_returned(is_traced, device):
    @T.jit
    def turned_twice(X):
        n = T.dynamic("n")
        X: T.Tensor((n, 16), "float32")
        turned, Y = T.alloc_global((16, n), "float32"), T.empty((n, 16), "float32")
        with T.Kernel(T.ceildiv(n, 8)) as bx:
            T.transpose(X[bx * 8 : bx * 8 + 8, :], turned[:, bx * 8 : bx * 8 + 8])
        with T.Kernel(1):
            for i, j in T.Parallel(n, 16):
                Y[i, j] = turned[j, n - 1 - i]
        return Y

    x = torch.randn(13, 16, device=device)
    run = torch.compile(turned_twice, backend="aot_eager", fullgraph=True) if is_traced else turned_twice
    assert_equal(run(x), x.flip(0))


@pytest.mark.parametrize("threads", [128, thorough(40)])
def test_reducers_gather_what_parallel_iterations_add(threads, device):
    @T.prim_func
    def kernel(
        A: T.Tensor((6, 100), "float32"),
        X: T.Tensor((100,), "float32"),
        Y: T.Tensor((6,), "float32"),
        Z: T.Tensor((2, 3), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            sums = T.alloc_reducer(6, "float32", replication="all")
            least, held = T.alloc_reducer((2, 3), "float32", "min"), T.alloc_fragment((6, 32), "float32")
            T.fill(sums, 1)
            T.reducer_init(least)
            for k in T.serial(4):
                T.copy(A[0, k * 32], held)
                for i, j in T.Parallel(6, 32):
                    sums[i] += held[i, j] * X[k * 32 + j]
                    T.reducer_update(least[i // 3, i % 3], held[i, j] - i)
            T.finalize_reducer(sums)
            T.finalize_reducer(least, Z)
            for i in T.Parallel(6):
                Y[i] = sums[i]

    a, x = whole_numbers(device, 6, 100), whole_numbers(device, 100)
    y, z = build(kernel, out_idx=[2, 3])(a, x)
    assert_equal(y, product(a, x) + 1)
    assert_equal(z.flatten(), a.amin(1) - torch.arange(6, device=device))


def test_a_reducer_that_is_finalized_in_a_loop_gives_running_totals(device):
    @T.prim_func
    def kernel(X: T.Tensor((3, 200), "float32"), Y: T.Tensor((3,), "float32")):
        with T.Kernel(1):
            total = T.alloc_reducer(1, "float32")
            T.clear(total)
            for row in T.serial(3):
                for i in T.Parallel(200):
                    total[0] += X[row, i]
                T.finalize_reducer(total, Y[row : row + 1])

    x = whole_numbers(device, 3, 200)
    assert_equal(build(kernel)(x), x.sum(1).cumsum(0))
