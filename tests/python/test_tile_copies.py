"""T.copy between arguments and shared memory."""

import pytest
import torch

from tile_harness import assert_equal, build, on_both_gpus, thorough, whole_numbers
from warpweld import tile as T


def vector_sum():
    n = T.symbolic("n")
    Vector = T.Tensor((n,), "float32")

    @T.prim_func
    def kernel(A: Vector, B: Vector, C: Vector):
        with T.Kernel(T.ceildiv(n, 512)) as bx:
            a, b = T.alloc_shared((512,), "float32"), T.alloc_shared((512,), "float32")
            T.copy(A[bx * 512], a)
            T.copy(B[bx * 512], b)
            for i in T.Parallel(512):
                a[i] += b[i]
            T.copy(a, C[bx * 512])

    return kernel


def test_a_copy_takes_the_best_way_that_the_call_allows(device):
    kernel = build(vector_sum())
    a, b = whole_numbers(device, 1536), torch.randn(1536, device=device)
    for part, way in [(slice(None), "bulk_load("), (slice(1201), "tensor_load("), (slice(1, 1025), "load<1")]:
        assert_equal(kernel(a[part], b[part]), (a + b)[part])
        source = kernel.get_kernel_source(a[part], b[part], arch="sm_90")
        assert way in source
        assert source.count("barrier_expect(") == (way != "load<1")


@on_both_gpus
@pytest.mark.parametrize(
    ("tile", "dtype"),
    [
        ((3, 40), "float16"),
        thorough((2, 640), "float32"),
        thorough((520, 16), "uint8"),
        thorough((8, 6), "float64"),
        thorough((1, 300), "float32"),
    ],
    ids=str,
)
def test_a_pipelined_copy_reads_zeros_outside_its_tensor(device, gpu, tile, dtype):
    rows, columns = tile

    @T.prim_func
    def kernel(
        X: T.Tensor((2 * rows + 1, columns), dtype),
        Starts: T.Tensor((5,), "int32"),
        Y: T.Tensor((5, *tile), dtype),
    ):
        with T.Kernel(1, threads=64):
            x = T.alloc_shared(tile, dtype)
            for k in T.Pipelined(5, num_stages=2):
                start = Starts[k]
                T.copy(X[start : start + rows, :], x)
                T.copy(x, Y[k, :, :])

    x, starts = whole_numbers(device, 2 * rows + 1, columns, dtype=dtype), [1, -1, 2 * rows, 0, 3 * rows]
    padded = torch.nn.functional.pad(x, (0, 0, 1, 3 * rows))
    result = build(kernel, gpu)(x, torch.tensor(starts, dtype=torch.int32, device=device))
    assert_equal(result, torch.stack([padded[start + 1 : start + 1 + rows] for start in starts]))


@on_both_gpus
def test_a_tile_that_outlives_its_iteration_is_not_fetched_early(device, gpu):
    @T.prim_func
    def kernel(X: T.Tensor((4, 64), "float32"), Y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            earlier, last = T.alloc_shared((64,), "float32"), T.alloc_shared((64,), "float32")
            y = T.alloc_fragment((64,), "float32")
            T.clear(earlier)
            T.clear(y)
            for k in T.Pipelined(4, num_stages=3):
                T.copy(X[k, :], last)
                for i in T.Parallel(64):
                    y[i] += earlier[63 - i] * last[i]
                T.copy(X[k, :], earlier)
            for i in T.Parallel(64):
                Y[i] = y[i] + last[i]

    x = whole_numbers(device, 4, 64)
    assert_equal(build(kernel, gpu)(x), (x[:-1].flip(1) * x[1:]).sum(0) + x[3])


@on_both_gpus
def test_a_loop_that_only_copies_a_tile_is_pipelined_too(device, gpu):
    @T.prim_func
    def kernel(X: T.Tensor((3, 60, 32), "float32"), Y: T.Tensor((32, 64), "float32")):
        with T.Kernel(1):
            x = T.alloc_shared((16, 32), "float32")
            for k in T.Pipelined(4, num_stages=3):
                for i, j in T.Parallel(16, 32):
                    x[i, j] = X[1, k * 16 + i, j]
                for i, j in T.Parallel(16, 32):
                    Y[j, k * 16 + i] = x[i, j]

    x, compiled = whole_numbers(device, 3, 60, 32), build(kernel, gpu)
    assert_equal(compiled(x), torch.nn.functional.pad(x[1].T, (0, 4)))
    assert "cp.async" in compiled.get_binaries(x)[0].ptx


@pytest.mark.host
def test_a_bulk_copy_neither_sleeps_nor_reads_a_clock():
    ptx = build(vector_sum()).get_binaries(arch="sm_90")[0].ptx
    loads = ptx[ptx.index("elect.sync") : ptx.index("mbarrier.try_wait")]
    assert [loads.count(word) for word in ("elect.sync", "expect_tx", "cp.async.bulk")] == [1, 1, 2]
    assert "nanosleep" not in ptx
    assert "globaltimer" not in ptx


def test_a_copy_may_overlap_itself_or_lie_far_outside(device):
    @T.prim_func
    def kernel(
        X: T.Tensor((2, 256), "float32"), Row: T.Tensor((1,), "int64"), Y: T.Tensor((2, 256), "float32")
    ):
        with T.Kernel(1):
            x = T.alloc_shared((2, 256), "float32")
            T.copy(X[Row[0], 0], x)
            T.copy(x[:, :255], x[:, 1:])
            T.copy(x, Y)

    x, compiled = torch.randn(2, 256, device=device), build(kernel)
    assert_equal(compiled(x, torch.tensor([0], device=device)), torch.cat([x[:, :1], x[:, :-1]], 1))
    assert not compiled(x, torch.tensor([2**32], device=device)).any()


@pytest.mark.host
def test_threads_finish_their_loads_before_they_release_a_stage():
    @T.prim_func
    def kernel(X: T.Tensor((64, 128), "float32"), Y: T.Tensor((64, 128), "float32")):
        with T.Kernel(1):
            x = T.alloc_shared((128,), "float32")
            for k in T.Pipelined(64, num_stages=2):
                T.copy(X[k, :], x)
                for i in T.Parallel(128):
                    Y[k, i] = 2 * x[i]

    ptx = build(kernel).get_binaries(arch="sm_90")[0].ptx
    assert "fence.proxy.async" in ptx[ptx.index("ld.shared") : ptx.rindex("mbarrier.arrive.shared")]
