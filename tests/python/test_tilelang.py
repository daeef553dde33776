"""Through `warpweld.tilelang` a kernel means what it means in TileLang, and `warpweld.tile` keeps its own rules."""

import math
import runpy
import unittest
from pathlib import Path

import pytest
import torch

import warpweld
import warpweld.tilelang.language as L
from harness import counted
from tile_harness import assert_equal, build, product, whole_numbers
from warpweld import tile, tilelang

EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "tilelang").glob("*.py"))
in_both_dialects = pytest.mark.parametrize("T", [L, tile], ids=["tilelang", "tile"])


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_agrees_with_pytorch(example):
    torch.manual_seed(0)
    with counted():
        runpy.run_path(str(example), run_name="__main__")


@in_both_dialects
def test_an_integer_literal_takes_the_other_operands_dtype_if_it_fits(T, device):
    @T.prim_func
    def kernel(U: T.Tensor((4,), "uint8"), S: T.Tensor((4,), "int8"), Y: T.Tensor((6, 4), "int32")):
        with T.Kernel(1, threads=4):
            for i in T.Parallel(4):
                high = S[i] << 4
                Y[0, i] = U[i] << 4
                Y[1, i] = high >> 4
                Y[2, i] = 250 + U[i]
                Y[3, i] = (U[i] if i < 4 else 1) * 16
                Y[4, i] = U[i] * 256
                Y[5, i] = -S[i] + U[i] * T.uint8(0)

    u = torch.tensor([8, 15, 48, 7], dtype=torch.uint8, device=device)
    got, wide = build(kernel)(u, u.char()), u.int()
    a, b = (u, u.char()) if T is L else (wide, wide)
    wanted = [a << 4, b << 4 >> 4, 250 + a, a * 16, wide * 256, -a]
    assert got.tolist() == [each.tolist() for each in wanted]


@in_both_dialects
def test_an_unsigned_operand_beside_a_signed_one(T, device):
    @T.prim_func
    def kernel(X: T.Tensor((2,), "int32"), Y: T.Tensor((2,), "int64")):
        with T.Kernel(1):
            Y[0] = T.uint32(X[0]) + X[1]
            Y[1] = T.uint8(X[0]) + X[1]

    got = build(kernel)(torch.tensor([2, -3], dtype=torch.int32, device=device))
    assert got.tolist() == [2**32 - 1 if T is L else -1, -1]


@in_both_dialects
def test_whether_a_nan_wins_a_reduction(T, device):
    @T.prim_func
    def kernel(X: T.Tensor((1, 40), "float32"), Y: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            T.reduce_max(X, Y[0:1])
            T.reduce_absmax(X, Y[1:2])
            T.reduce_min(X, Y[2:3], nan_propagate=True)
            T.reduce(X, Y[3:4], "min", nan_propagate=False)

    x = torch.arange(40.0, device=device)[None]
    x[0, 7] = math.nan
    default = 39 if T is L else math.nan
    wanted = torch.tensor([default, default, math.nan, 0], device=device)
    torch.testing.assert_close(build(kernel)(x), wanted, equal_nan=True)


@in_both_dialects
def test_how_often_an_atomic_that_depends_on_no_thread_happens(T, device):
    @T.prim_func
    def kernel(Counts: T.Tensor((3,), "int32"), Slots: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            Slots[T.get_thread_binding()] = T.atomic_add(Counts[0], 1, return_prev=True)
            T.atomic_add(Counts[1], 1)
            for _ in T.Parallel(5):
                T.atomic_add(Counts[2], 1)

    counts = torch.zeros(3, dtype=torch.int32, device=device)
    slots = build(kernel)(counts)
    assert counts.tolist() == ([64, 64, 5] if T is L else [1, 1, 5])
    assert sorted(slots.tolist()) == (list(range(64)) if T is L else [0] * 64)


def test_each_thread_claims_a_slot_of_its_own(device):
    @L.prim_func
    def claim(Counter: L.Tensor((1,), "int32"), Slots: L.Tensor((128,), "int32")):
        with L.Kernel(1, threads=128):
            mine = L.atomic_add(Counter[0], 1, return_prev=True)
            Slots[mine] = L.get_thread_binding() + 1

    counter = torch.zeros(1, dtype=torch.int32, device=device)
    assert sorted(build(claim)(counter).tolist()) == list(range(1, 129))
    assert counter.item() == 128


def test_threads_gather_rows_by_cp_async_for_another_warpgroup(device):
    @L.prim_func
    def kernel(
        X: L.Tensor((40, 64), "float16"), Rows: L.Tensor((16,), "int32"), Y: L.Tensor((16, 16), "float32")
    ):
        with L.Kernel(1, threads=256):
            tx, rows = L.get_thread_binding(), L.alloc_shared((16, 64), "float16")
            sums, ready = L.alloc_fragment((16, 16), "float32"), L.alloc_barrier(128)
            if tx < 128:
                row, column = Rows[tx // 8], tx % 8 * 8
                target, source = (
                    L.access_ptr(rows[tx // 8, column], "w", 8),
                    L.access_ptr(X[row, column], "r", 8),
                )
                L.ptx_cp_async(target, source, 8, predicate=row != 7)
                L.cp_async_barrier_noinc(ready)
            else:
                L.mbarrier_wait_parity(mbarrier=ready, parity=0)
                L.gemm(rows, rows, sums, transpose_B=True, clear_accum=True)
                L.copy(sums, Y)

    x, rows = whole_numbers(device, 40, 64, dtype="float16"), torch.arange(37, 5, -2, device=device)
    gathered = x[rows] * (rows != 7)[:, None]
    assert_equal(build(kernel)(x, rows.int()), product(gathered, gathered.T))


@in_both_dialects
def test_an_index_that_is_sure_to_be_negative_counts_from_the_end(T, device):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor((n,), "float32"), Y: T.Tensor((4, n), "float32")):
        with T.Kernel(1):
            T.clear(Y)
            for i in T.Parallel(n):
                Y[0, i] = X[-1 - i]
                Y[1, i] = X[i - 1]  # Its sign is not known.
                Y[2, i - n] = X[i]
            for k in T.serial(2):
                T.copy(X[2 * k - 4 : 2 * k - 2], Y[3, 2 * k : 2 * k + 2])

    x = torch.arange(1.0, 7.0, device=device)
    zeros, shifted = [0] * 6, [0, 1, 2, 3, 4, 5]
    wrapped = [x.flip(0).tolist(), shifted, x.tolist(), [3, 4, 5, 6, 0, 0]]
    assert build(kernel)(x).tolist() == (wrapped if T is L else [zeros, shifted, zeros, zeros])


@in_both_dialects
def test_a_copy_between_a_short_slice_and_a_tile(T, device):
    @T.prim_func
    def kernel(X: T.Tensor((6,), "float32"), count: T.int32, Y: T.Tensor((3, 8), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((8,), "float32")
            T.fill(Y, -1)
            T.copy(X[1 : 1 + count], tile)
            T.copy(tile, Y[0, :])
            T.copy(tile, Y[1, 0:count])
            T.copy(tile[0:count], Y[2, :])

    whole, cut, left = [2, 3, 4, 5, 6, 0, 0, 0], [2, 3, 4, 0, 0, 0, 0, 0], [2, 3, 4, -1, -1, -1, -1, -1]
    got = build(kernel)(torch.arange(1.0, 7.0, device=device), 3)
    assert got.tolist() == ([whole, whole, left] if T is L else [cut, left, cut])


@in_both_dialects
def test_a_cast_to_e5m2_of_a_number_that_is_too_large(T, device):
    @T.prim_func
    def kernel(X: T.Tensor((4,), "float32"), Y: T.Tensor((2, 4), "float8_e5m2")):
        with T.Kernel(1):
            T.copy(X, Y[0, :])
            for i in T.Parallel(4):
                Y[1, i] = T.cast(X[i], "float8_e5m2")

    largest = 57344 if T is L else math.inf
    got = build(kernel)(torch.tensor([1e6, -1e6, 3, 57000], device=device))
    assert got.float().tolist() == [[largest, -largest, 3, 57344]] * 2


@in_both_dialects
def test_the_precision_of_a_gemm_of_float32(T, device):
    @T.prim_func
    def kernel(
        A: T.Tensor((16, 8), "float32"), B: T.Tensor((8, 8), "float32"), C: T.Tensor((16, 8), "float32")
    ):
        with T.Kernel(1, threads=32):
            T.gemm(A, B, C, transpose_B=True, clear_accum=True)

    got = build(kernel)(torch.full((16, 8), 1 + 2**-12, device=device), torch.eye(8, device=device))
    assert got.unique().tolist() == [1 if T is L else 1 + 2**-12]


@pytest.mark.host
def test_annotating_buffers_takes_restrict_off_them():
    @L.prim_func
    def kernel(X: L.Tensor((8,), "float32"), Y: L.Tensor((8,), "float32"), Z: L.Tensor((8,), "float32")):
        L.annotate_restrict_buffers(X, Y)
        with L.Kernel(1):
            for i in L.Parallel(8):
                Z[i] = X[i] + Y[i]

    assert tilelang.compile(kernel).kernel_source.count("__restrict__") == 1


@in_both_dialects
def test_whether_the_scope_of_an_allocation_counts(T, device):
    @T.prim_func
    def kernel(Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            tx, cell = T.get_thread_binding(), T.alloc_local((1,), "int32", scope="shared")
            cell[0] = 0
            if tx == 3:
                cell[0] = 7
            Y[tx] = cell[0]

    assert build(kernel)().sum().item() == (7 * 32 if T is L else 7)


def filling(T, annotations=None):
    @T.prim_func
    def kernel(X: T.Tensor((512,), "float32"), W: T.Tensor((4,), "int8"), Y: T.Tensor((512,), "float32")):
        with T.Kernel(1):
            T.copy(X, Y, annotations=annotations)
            for i in T.Parallel(512):
                Y[i] = T.exp2(Y[i]) * W[0]

    return kernel


@pytest.mark.host
def test_no_argument_that_may_change_a_result_is_ignored():
    for settings in (
        {"compile_flags": ["-O3", "--ftz=true"]},
        {"pass_configs": {"tl.device_compile_flags": "--ftz=true"}},
    ):
        with pytest.raises(warpweld.UserError, match="'--ftz=true' may change a result"):
            tilelang.compile(filling(L), **settings)
        tile.compile(filling(tile), **settings)
    with pytest.raises(warpweld.UserError, match="annotation 'dst_block'"):
        filling(L, {"dst_block": 1})
    with pytest.raises(warpweld.UserError, match="own definition"):
        L.macro(hygienic=False)
    fast = tilelang.compile(filling(L, {"disable_tma": True}), pass_configs={"tl.disable_fast_math": False})
    assert "flushed_exp2" in fast.kernel_source


def test_the_profiler_makes_inputs_as_tilelang_does():
    kernel = tilelang.compile(filling(L), out_idx=[-1])
    means = {
        supply: kernel.get_profiler(supply).inputs()[0].mean().round().item()
        for supply in (
            tilelang.TensorSupplyType.Normal,
            tilelang.TensorSupplyType.Randn,
            tile.TensorSupplyType.Normal,
        )
    }
    assert list(means.values()) == [-1, 0, 0]
    profiler = kernel.get_profiler(tilelang.TensorSupplyType.Normal)
    x, w = profiler._get_inputs()
    assert w.tolist() == [1] * 4
    tilelang.testing.torch_assert_close(profiler.func(x, w), x.exp2())
    profiler.assert_consistent(repeat=1)
    with pytest.raises(AssertionError, match="differs from the reference"):
        tilelang.testing.torch_assert_close(profiler.func(x, w), x)


def test_a_tuner_takes_a_check_of_the_users(device):
    @tilelang.autotune(
        configs=[{"factor": 3}, {"factor": 2}],
        ref_prog=lambda x: 2 * x,
        manual_check_prog=lambda got, wanted: assert_equal(got[0], wanted[0]),
    )
    @tilelang.jit(out_idx=[1])
    def scale(n, factor=1):
        @L.prim_func
        def kernel(X: L.Tensor((n,), L.float32), Y: L.Tensor((n,), L.float32)):
            with L.Kernel(1, threads=tilelang.math.next_power_of_2(n)):
                for tx in L.thread_binding(n, thread="threadIdx.x"):
                    Y[tx] = X[tx] * factor

        return kernel

    assert scale(40).config == {"factor": 2}


@pytest.mark.host
def test_the_deeper_submodules_have_tilelangs_names():
    from warpweld.tilelang.language.fp8 import determine_torch_fp8_type
    from warpweld.tilelang.utils.tensor import torch_assert_close

    assert determine_torch_fp8_type("e5m2") == torch.float8_e5m2
    assert torch_assert_close(torch.ones(2), torch.ones(2))


@pytest.mark.host
def test_a_test_for_another_target_is_skipped():
    with pytest.raises(unittest.SkipTest):
        tilelang.testing.requires_rocm(lambda: None)()


@pytest.mark.host
@pytest.mark.parametrize(
    ("module", "typo", "meant"),
    [
        (tilelang, "jitt", "jit"),
        (L, "paralel", "parallel"),
        (tile, "reduce_maximum", "reduce_max"),
        (tile, "complie", "compile"),
    ],
)
def test_an_unknown_name_suggests_the_nearest(module, typo, meant):
    with pytest.raises(AttributeError, match=f"Did you mean '{meant}'"):
        getattr(module, typo)
