"""Warp specialisation by hand. The emulator's checks for races and deadlocks judge each protocol."""

import pytest
import torch

import warpweld
from tile_harness import assert_equal, build, product, thorough, whole_numbers
from warpweld import tile as T


def handing_over(depth, load):
    """The two roles alternate in one loop, and the whole block writes the result."""

    @T.prim_func
    def kernel(
        A: T.Tensor((64, depth), "float16"),
        B: T.Tensor((depth, 32), "float16"),
        C: T.Tensor((64, 32), "float32"),
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            sums, c = T.alloc_fragment((64, 32), "float32"), T.alloc_shared((64, 32), "float32")
            loaded, used = T.alloc_barrier(128), T.alloc_barrier(128)
            with T.ws(1):
                T.clear(sums)
            for k in T.Pipelined(T.ceildiv(depth, 32), num_stages=2):
                with T.ws(0):
                    T.barrier_wait(used, k + 1)
                    load(A[0, k * 32], a, loaded)
                    load(B[k * 32, 0], b, loaded)
                    T.barrier_arrive(loaded)
                with T.ws(1):
                    T.barrier_wait(loaded, k)
                    T.gemm(a, b, sums)
                    T.barrier_arrive(used)
            with T.ws(1):
                T.copy(sums, c)
            T.copy(c, C)

    return kernel


def started(source, target, barrier):
    T.tma_copy(source, target, barrier=barrier)


def awaited(source, target, barrier):
    T.copy(source, target)


@pytest.mark.parametrize(
    ("depth", "load", "gpu"),
    [
        (96, started, None),
        (91, started, None),  # A's rows are off 16-byte boundaries, so the threads copy them.
        (96, awaited, None),
        pytest.param(96, started, "sm_120", marks=[pytest.mark.emulator, pytest.mark.thorough]),
        thorough(91, awaited, None),
    ],
)
def test_one_warpgroup_loads_what_another_multiplies(depth, load, gpu, device):
    a, b = (
        whole_numbers(device, 64, depth, dtype="float16"),
        whole_numbers(device, depth, 32, dtype="float16"),
    )
    assert_equal(build(handing_over(depth, load), gpu)(a, b), product(a, b))


def test_branches_on_the_thread_index_are_roles_in_a_kernel_with_barriers(device):
    @T.prim_func
    def kernel(X: T.Tensor((4, 512), "float32"), Y: T.Tensor((2, 4), "float32")):
        with T.Kernel(1, threads=384):
            group = T.get_thread_binding() // 128
            tile, (ready,) = T.alloc_shared((4, 512), "float32"), T.alloc_barrier([1])
            if group == 0:
                for i, j in T.Parallel(4, 512):
                    tile[i, j] = X[i, 511 - j] + 1
                T.sync_threads()
                if T.get_thread_binding() == 0:
                    T.barrier_arrive(ready)
            elif group == 1:
                T.barrier_wait(ready, 0)
                T.reduce_sum(tile, Y[0, :])
            else:
                T.barrier_wait(ready, 0)
                T.reduce_max(tile, Y[1, :])

    x = whole_numbers(device, 4, 512)
    assert_equal(build(kernel)(x), torch.stack([(x + 1).sum(1), x.amax(1) + 1]))


@pytest.mark.emulator
def test_the_emulator_reports_a_consumer_that_does_not_wait():
    @T.prim_func
    def kernel(X: T.Tensor((256,), "float32"), Y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((256,), "float32")
            with T.ws(0):
                for i in T.Parallel(256):
                    tile[i] = X[i] + 1
            with T.ws(1):
                for i in T.Parallel(256):
                    Y[i] = tile[i] + 1

    with pytest.raises(warpweld.RaceWarning):
        build(kernel)(torch.ones(256))


@pytest.mark.host
def test_barriers_are_refused_before_sm_90():
    with pytest.raises(warpweld.UserError, match="alloc_barrier needs sm_90"):
        build(handing_over(96, started)).get_kernel_source(arch="sm_80")
