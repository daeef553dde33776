"""An operation on tiles reads all that it needs before it writes, and loops count as Python's do."""

import pytest
import torch

from tile_harness import assert_equal, build, thorough, whole_numbers
from warpweld import tile as T


@pytest.mark.parametrize("allocate", [T.alloc_shared, thorough(T.alloc_fragment), thorough(T.alloc_local)])
def test_a_fill_reads_its_value_first(device, allocate):
    @T.prim_func
    def kernel(X: T.Tensor((256,), "int32"), Y: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=32):
            tile = allocate((256,), "int32")
            T.copy(X, tile)
            T.fill(tile, tile[0] + 1)
            T.copy(tile, Y)

    x = torch.arange(5, 261, dtype=torch.int32, device=device)
    assert_equal(build(kernel)(x), torch.full_like(x, 6))


@pytest.mark.parametrize("width", [thorough(1024), 301])
def test_a_copy_reads_its_corner_first(device, width):
    @T.prim_func
    def kernel(Next: T.Tensor((5, width), "int32"), Y: T.Tensor((width,), "int32")):
        with T.Kernel(1, threads=32):
            row = T.alloc_shared((width,), "int32")
            T.clear(row)
            for _ in T.serial(3):
                T.copy(Next[row[0], :], row)
            T.copy(row, Y)

    table = torch.arange(1, 6, dtype=torch.int32, device=device)[:, None] + torch.arange(width, device=device)
    assert_equal(build(kernel)(table.int()), table[2])


@pytest.mark.parametrize("scope", ["local", thorough("shared")])
def test_a_threads_own_copy_may_overlap_itself(device, scope):
    @T.prim_func
    def kernel(X: T.Tensor((32, 9), "float32"), Y: T.Tensor((32, 9), "float32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            own = (
                T.alloc_local((9,), "float32")[:]
                if scope == "local"
                else T.alloc_shared((32, 9), "float32")[tx]
            )
            T.copy(X[tx, :], own)
            T.copy(own[0:8], own[1:9])
            T.copy(own, Y[tx, :])

    x = torch.randn(32, 9, device=device)
    assert_equal(build(kernel)(x), torch.cat([x[:, :1], x[:, :8]], 1))


@pytest.mark.parametrize("allocate", [T.alloc_shared, thorough(T.alloc_fragment)])
def test_a_copy_of_any_length_may_overlap_itself(device, allocate):
    @T.prim_func
    def kernel(X: T.Tensor((200,), "float32"), n: T.int32, Y: T.Tensor((200,), "float32")):
        with T.Kernel(1, threads=32):
            tile = allocate((200,), "float32")
            T.copy(X, tile)
            T.copy(tile[0:n], tile[1 : n + 1])
            T.copy(tile, Y)

    x = torch.randn(200, device=device)
    assert_equal(build(kernel)(x, 150), torch.cat([x[:1], x[:150], x[151:]]))


def test_a_corner_takes_the_axes_of_its_source(device):
    @T.prim_func
    def kernel(X: T.Tensor((4, 1, 8), "float32"), Y: T.Tensor((8, 8), "float32")):
        with T.Kernel(1, threads=32):
            x, y = T.alloc_shared((4, 1, 8), "float32"), T.alloc_shared((8, 8), "float32")
            T.copy(X, x)
            T.clear(y)
            T.reduce_sum(x, y[0, 0], dim=2)
            T.cumsum(y[0:4, 0:1], y[0, 1])
            T.copy(y[0:4, 1:2], y[4, 2])
            T.copy(y, Y)

    x, wanted = torch.arange(32.0, device=device).view(4, 1, 8), torch.zeros(8, 8, device=device)
    wanted[:4, 0] = x.sum((1, 2))
    wanted[:4, 1] = wanted[4:, 2] = wanted[:4, 0].cumsum(0)
    assert_equal(build(kernel)(x), wanted)


def test_a_range_may_span_all_of_int32(device):
    @T.prim_func
    def kernel(Ends: T.Tensor((2,), "int32"), begin: T.int32, step: T.int32, Y: T.Tensor((4,), "int32")):
        with T.Kernel(1):
            T.clear(Y)
            for _ in range(0, 2**31 - 1, 2**29):
                Y[0] += 1
            for i in range(begin, 2**30 + 5, step):
                Y[1] = i
            for _ in range(0, Ends[0], 2**28):
                Y[2] += 1
            for _ in range(5, Ends[1]):
                Y[3] += 1
                break

    ends = torch.tensor([2**31 - 1, -(2**31)], dtype=torch.int32, device=device)
    assert build(kernel)(ends, -(2**31), 2**30).tolist() == [4, 2**30, 8, 0]


def test_barriers_stand_in_any_loop_that_all_threads_could_count(device):
    @T.prim_func
    def kernel(X: T.Tensor((100,), "float32"), Y: T.Tensor((3, 100), "float32")):
        with T.Kernel(3) as bx:
            s, tx = T.alloc_shared((128,), "float32"), T.get_thread_binding()
            if tx < 100:
                s[tx] = X[tx]
                for k in T.serial(bx + 1):
                    for _ in T.serial(k + 1):
                        neighbour = s[(tx + 1) % 100]
                        s[tx] = neighbour
                Y[bx, tx] = s[tx]

    x = torch.randn(100, device=device)
    assert_equal(build(kernel)(x), torch.stack([x.roll(-steps) for steps in (1, 3, 6)]))


def test_barriers_stand_in_what_all_threads_but_one_do(device):
    @T.prim_func
    def kernel(X: T.Tensor((128,), "float32"), Y: T.Tensor((128,), "float32")):
        with T.Kernel(1):
            s, tx = T.alloc_shared((128,), "float32"), T.get_thread_binding()
            if tx == 0:
                Y[0] = X[0]
            else:
                s[tx] = X[tx]
                Y[tx] = s[128 - tx]

    x = torch.randn(128, device=device)
    assert_equal(build(kernel)(x), x.flip(0).roll(1))


def test_nested_integer_choices_in_a_loop_give_the_chosen_values(device):
    """NVRTC 13.0 hoists them, which goes wrong if `opaque` has a tied operand."""

    @T.prim_func
    def mask(N: T.Tensor((2,), "int32"), Out: T.Tensor((2, 32), "int32")):
        with T.Kernel(2, threads=32) as b:
            n, m = N[0], N[1]
            diagonal = T.if_then_else(b < n, 1, 0)
            for step in T.serial(n):
                for i in T.Parallel(32):
                    other = T.if_then_else(
                        step < m, T.if_then_else(i > 4, 1, 0), T.if_then_else(i >= 4, 1, 0)
                    )
                    Out[b, i] = T.if_then_else(diagonal == 1, T.if_then_else(i == 4, 1, 0), other)

    i = torch.arange(32, device=device)
    assert_equal(build(mask)(torch.ones(2, dtype=torch.int32, device=device)), torch.stack([i == 4, i > 4]))


def test_extremes_of_negated_integers_keep_the_minus(device):
    """ptxas 13.0 loses it where it fuses two maxima."""

    @T.prim_func
    def kernel(X: T.Tensor((32, 3), "int32"), Y: T.Tensor((2, 32), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_fragment((32, 3), "int32")
            for i, j in T.Parallel(32, 3):
                tile[i, j] = -X[i, j]
            T.reduce_max(tile, Y[0, :], dim=1)
            T.reduce_min(tile, Y[1, :], dim=1)

    x, compiled = whole_numbers(device, 32, 3, dtype="int32"), build(kernel)
    assert "opaque(maximum(" in compiled.get_kernel_source()
    assert_equal(compiled(x), torch.stack([(-x).amax(1), (-x).amin(1)]))


def test_a_maximum_of_a_negated_index_keeps_the_minus(device):
    @T.prim_func
    def kernel(X: T.Tensor((32, 32), "int32"), Y: T.Tensor((32, 32), "int32")):
        with T.Kernel(32, threads=32) as i:
            for j in T.Parallel(32):
                Y[i, j] = T.max(T.max(i - 20, -j), X[i, j])

    x, compiled = whole_numbers(device, 32, 32, dtype="int32") - 10, build(kernel)
    assert "opaque(-" in compiled.get_kernel_source()
    index = torch.arange(32, device=device)
    assert_equal(compiled(x), torch.maximum(index[:, None] - 20, -index).maximum(x))


@pytest.mark.parametrize("dtype", ["float32", thorough("float16"), thorough("float64")])
def test_a_nan_wins_a_reduction_unless_it_is_told_not_to_propagate(device, dtype):
    @T.prim_func
    def kernel(X: T.Tensor((4, 256), dtype), Y: T.Tensor((6, 4), dtype)):
        with T.Kernel(1, threads=128):
            T.reduce_max(X, Y[0, :], dim=1)
            T.reduce_min(X, Y[1, :], dim=1, nan_propagate=True)
            T.reduce_max(X, Y[2, :], dim=1, nan_propagate=False)
            T.reduce_min(X, Y[3, :], dim=1, nan_propagate=False)
            T.reduce_absmax(X, Y[4, :], dim=1, nan_propagate=False)
            T.fill(Y[5, :], float("nan"))
            T.reduce(X, Y[5, :], "max", 1, clear=False, nan_propagate=False)

    x = torch.randn(4, 256, device=device).to(getattr(torch, dtype))
    x[0, 0] = x[1, 255] = x[2] = torch.nan
    low, high = x.nan_to_num(-torch.inf), x.nan_to_num(torch.inf)
    wanted = [x.amax(1), x.amin(1), low.amax(1), high.amin(1), x.nan_to_num(0).abs().amax(1), low.amax(1)]
    torch.testing.assert_close(build(kernel)(x), torch.stack(wanted), rtol=0, atol=0, equal_nan=True)


def test_ceildiv_rounds_up_for_every_sign_and_never_wraps(device):
    @T.prim_func
    def kernel(
        A: T.Tensor((8,), "int32"), B: T.Tensor((4,), "int32"), k: T.int32, Y: T.Tensor((8, 8), "int32")
    ):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                for j in T.serial(4):
                    Y[i, j] = T.ceildiv(A[i], B[j])
                Y[i, 4], Y[i, 5] = T.ceildiv(A[i], -3), T.ceildiv(A[i], 4)
                Y[i, 6], Y[i, 7] = T.ceildiv(i, k), T.ceildiv(7, k) + T.ceildiv(7, -2)

    a, b = [7, -7, 6, -6, 0, 1, 2**31 - 1, -(2**31)], [3, -3, 1, 2**31 - 1]
    y = build(kernel)(*(torch.tensor(each, dtype=torch.int32, device=device) for each in (a, b)), -3)
    assert y.tolist() == [[*(-(-n // d) for d in (*b, -3, 4)), -(i // 3), -5] for i, n in enumerate(a)]
