"""Calling a tile kernel: the checks of its arguments, overlaps, other libraries' arrays, threads and streams."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import warpweld
from harness import F64, I32, I64, assert_same, counted
from warpweld import tile as T

m, n = T.dynamic("m, n")


def add_one(restrict=True, promised=False):
    @T.prim_func
    def kernel(x: T.Tensor((n,), "float", restrict=restrict), y: T.Tensor[(n,), "float"]):
        with T.Kernel(n, threads=32) as pid:
            if promised:
                T.annotate_restrict_buffers(x, y)
            y[pid] = x[pid] + 1

    return T.compile(kernel)


@T.jit
def running_count():
    @T.prim_func
    def kernel(x: T.Tensor((n,), "float"), y: T.Tensor((n,), "float")):
        with T.Kernel(1, threads=32):
            for i in T.serial(n):
                y[i] = x[i] + 1

    return kernel


@T.prim_func
def scaled_sum(
    a: T.Tensor((m, n), "float32"),
    b: T.Tensor((m, n), "float32"),
    scale: T.float32,
    shift: T.int8,
    c: T.Tensor((m, n), "float32"),
):
    with T.Kernel(m, T.ceildiv(n, 128), threads=32) as (i, bx):
        for j in T.Parallel(128):
            c[i, bx * 128 + j] = a[i, bx * 128 + j] * scale + b[i, bx * 128 + j] + shift


@T.prim_func
def strided_copy(
    x: T.StridedTensor((m, n), T.dynamic("x0, x1"), "float32"),
    y: T.StridedTensor[(m, n), (T.dynamic("y0"), 1), "float32"],
):
    with T.Kernel(m, threads=32) as i:
        for j in T.Parallel(n):
            y[i, j] = x[i, j]


def recorded(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [each for each in caught if each.category is not warpweld.Notice]


def restricted(source):
    return re.findall(r"__restrict__ (\w+)", source)


# Overlaps


def test_separate_tensors_get_restrict_and_no_warning(new):
    kernel, x, y = add_one(), new.normal(64), new.normal(64)
    with counted(launches=1):
        assert not recorded(lambda: kernel(x, y))
    assert_same(y, x + 1)
    assert len(restricted(kernel.get_kernel_source())) == 2
    assert kernel.get_kernel_source(x, y) == kernel.get_kernel_source()


def test_a_partial_overlap_loses_restrict_and_warns_once(new):
    kernel, x = add_one(), new.normal(128)
    assert "__restrict__" not in kernel.get_kernel_source(x[32:96], x[64:128])
    with counted(launches=3):
        caught = recorded(
            lambda: [kernel(x[32:96], x[64:128]), kernel(x[32:96], x[64:128]), kernel(x[:9], x[1:10])]
        )
    (overlap,) = (each for each in caught if each.category is warpweld.OverlapWarning)
    assert "'x' and 'y'" in str(overlap.message)
    assert overlap.filename == __file__


@pytest.mark.emulator
def test_the_emulator_reports_the_race_between_blocks(new):
    x = new.normal(128)
    overlap, race = recorded(lambda: add_one()(x[32:96], x[64:128]))
    assert (overlap.category, race.category) == (warpweld.OverlapWarning, warpweld.RaceWarning)
    assert {"block 0", "block 32"} <= set(re.findall(r"block \d+", str(race.message)))
    assert re.search("of '[xy]'", str(race.message))
    with pytest.raises(warpweld.RaceWarning):  # As every race is in these tests.
        add_one(restrict=False)(x[32:96], x[64:128])


@pytest.mark.filterwarnings("ignore::warpweld.OverlapWarning")
@pytest.mark.parametrize("shift", [1, 3, 4, -1])
def test_a_serial_loop_over_overlapping_views_is_sequential(new, shift):
    kernel, memory = running_count(), new.whole(80)
    kernel(new.normal(64), new.normal(64))
    wanted = memory.tolist()
    for i in range(8, 72):
        wanted[i + shift] = wanted[i] + 1
    kernel(memory[8:72], memory[8 + shift : 72 + shift])
    assert memory.tolist() == wanted


def test_one_tensor_passed_twice_is_updated_in_place_without_a_warning(new):
    kernel, x = add_one(), new.normal(64)
    wanted = x + 1
    assert not recorded(lambda: kernel(x, x))
    assert_same(x, wanted)
    assert "__restrict__" not in kernel.get_kernel_source(x, x)


def test_only_the_arguments_that_clash_lose_restrict(new):
    kernel, memory = T.compile(scaled_sum), new.normal(6, 8)
    a, b, c = memory[:3], memory[1:4], new.normal(3, 8)
    assert not recorded(lambda: kernel(a, b, 2.0, 0, c))
    assert_same(c, a * 2 + b)
    assert len(restricted(kernel.get_kernel_source(a, b, 2.0, 0, c))) == 3
    assert len(restricted(kernel.get_kernel_source(c, b, 2.0, 0, c))) == 1


def test_views_that_only_interleave_do_not_overlap(new):
    kernel, matrix = T.compile(strided_copy), new.normal(5, 16)
    assert not recorded(lambda: kernel(matrix[:, :8], matrix[:, 8:]))
    assert_same(matrix[:, 8:], matrix[:, :8])
    assert len(restricted(kernel.get_kernel_source(matrix[:, :8], matrix[:, 8:]))) == 2
    assert not restricted(kernel.get_kernel_source(matrix[:, :8], matrix[:, 7:15]))


@pytest.mark.filterwarnings("ignore::warpweld.RaceWarning")
def test_a_declared_overlap_has_no_restrict_and_no_warning(new):
    kernel, x = add_one(restrict=False), new.normal(128)
    assert len(restricted(kernel.get_kernel_source())) == 1
    assert not restricted(kernel.get_kernel_source(x[32:96], x[64:128]))
    assert warpweld.OverlapWarning not in [
        each.category for each in recorded(lambda: kernel(x[32:96], x[64:128]))
    ]


def test_a_broken_promise_raises_before_the_launch(new):
    kernel, x = add_one(promised=True), new.normal(128)
    kernel(x[:64], x[64:])
    before = x.clone()
    for y in (x[32:96], x[:64]):
        with counted(launches=0), pytest.raises(warpweld.UserError, match=r"'x' overlaps no other.*'y'"):
            kernel(x[:64], y)
    assert_same(x, before)


# Arguments


def test_new_sizes_and_scalars_compile_nothing(new):
    kernel = T.compile(scaled_sum, out_idx=-1)
    kernel(new.normal(3, 5), new.normal(3, 5), 1.0, 0)
    before = warpweld.stats()
    for shape, scale, shift in [
        ((7, 131), 0.5, -3),
        ((2, 77), np.float32(2), np.int64(4)),
        ((9, 3), 3, True),
    ]:
        a, b = new.normal(*shape), new.normal(*shape)
        assert_same(kernel(a, b, shift=shift, scale=scale), a * scale + b + shift)
    after = warpweld.stats()
    assert (after.compiles, after.cache_hits, after.launches) == (
        before.compiles,
        before.cache_hits,
        before.launches + 3,
    )


def test_any_alignment_and_empty_tensors_work(new):
    kernel = T.compile(scaled_sum, out_idx=4)
    for offset in (0, 1, 0):
        a, b = new.normal(2, 256, offset=offset), torch.nn.Parameter(new.normal(2, 256))
        assert_same(kernel(a, b, 1.0, 0), a + b.detach())
    with counted(launches=0):
        assert kernel(new.normal(0, 4), new.normal(0, 4), 1.0, 0).shape == (0, 4)


def test_strides_may_be_anything_that_is_declared(new):
    kernel = T.compile(strided_copy)
    for x in (new.normal(7, 5).T, new.normal(1, 7).expand(5, 7), new.normal(10, 21)[::2, ::3]):
        y = new.normal(5, 9)[:, 1:8]
        kernel(x, y)
        assert_same(y, x, strides=False)
    with pytest.raises(warpweld.UserError, match="'x' is negated lazily"):
        kernel(torch.complex(y, y).conj().imag, y)


def test_sizes_may_be_formulas_and_integer_arguments(new):
    @T.prim_func
    def kernel(
        offsets: T.Tensor((m + 1,), "int64"),
        n: T.int32,
        flag: T.bool,
        big: T.int64,
        y: T.Tensor((m, 2 * n), "int64"),
    ):
        assert n % 2 == 0 and n > 0
        with T.Kernel(m) as i:
            for j in T.Parallel(2 * n):
                y[i, j] = offsets[i + 1] - offsets[i] + (big if flag else j)

    compiled, offsets = T.compile(kernel, out_idx=-1), new.of([0, 2, 7], I64)
    assert compiled(offsets, 2, False, 0).tolist() == [[2, 3, 4, 5], [5, 6, 7, 8]]
    assert compiled(offsets, 2, True, 2**40).tolist() == [[2**40 + 2] * 4, [2**40 + 5] * 4]
    with pytest.raises(warpweld.UserError, match=r"an assertion fails: n % 2 == 0 and n > 0, and 'n' is 3"):
        compiled(offsets, 3, False, 0)
    with pytest.raises(warpweld.UserError, match="makes 'm' -1"):
        compiled(offsets[:0], 2, False, 0)


WRONG_ARGUMENTS = {
    "dtype": (lambda b: (b.to(F64), 1.0, 0), "b", "has dtype float64, but is declared as float32"),
    "unknown dtype": (lambda b: (b.to(torch.complex64), 1.0, 0), "b", "has a dtype that kernels cannot take"),
    "axes": (lambda b: (b[0], 1.0, 0), "b", "has shape (6,), but is declared with shape (m, n)"),
    "two sizes": (
        lambda b: (b[:3], 1.0, 0),
        "b",
        "has shape (3, 6), but is declared with shape (m, n), and 'm' is 4 by axis 0 of 'a'",
    ),
    "strides": (
        lambda b: (b.T.contiguous().T, 1.0, 0),
        "b",
        "has strides (1, 4), but is declared with strides (6, 1)",
    ),
    "meta": (lambda b: (b.to("meta"), 1.0, 0), "b", "is a tensor without memory"),
    "list": (lambda b: (b.tolist(), 1.0, 0), "b", "must be a tensor"),
    "text": (lambda b: (b, "1", 0), "scale", "is declared as float32, but is of type str"),
    "real": (lambda b: (b, 1.0, 0.5), "shift", "is declared as int8, but is of type float"),
    "range": (lambda b: (b, 1.0, 200), "shift", "is 200, which int8 cannot hold"),
}


@pytest.mark.parametrize(("spoil", "name", "message"), WRONG_ARGUMENTS.values(), ids=WRONG_ARGUMENTS)
def test_a_wrong_argument_is_reported_at_its_declaration(new, spoil, name, message):
    kernel, a = T.compile(scaled_sum, out_idx=-1), new.normal(4, 6)
    kernel(a, a, 1.0, 0)
    pattern = rf"(?s)^{re.escape(__file__)}:\d+: argument '{name}' {re.escape(message)}.*\n    {name}: T\."
    with counted(launches=0), pytest.raises(warpweld.UserError, match=pattern):
        kernel(a, *spoil(a))


def test_a_wrong_number_of_arguments_names_the_outputs(new):
    a = new.normal(4, 6)
    with pytest.raises(
        warpweld.UserError, match=r"takes 4 arguments \(a, b, scale, shift\), but is given 5.*returns c"
    ):
        T.compile(scaled_sum, out_idx=-1)(a, a, 1.0, 0, a)


@pytest.mark.gpu
def test_a_tensor_on_another_device_is_refused(new):
    x = new.normal(8)
    with pytest.raises(warpweld.UserError, match="'y' is on the CPU, but 'x' is on GPU 0"):
        add_one()(x, x.cpu())
    with pytest.raises(warpweld.UserError, match="WARPWELD_DEVICE=emulator"):
        add_one()(x.cpu(), x.cpu())


def test_a_grid_too_large_for_a_gpu_is_refused(new):
    @T.prim_func
    def kernel(x: T.Tensor((1,), "int32"), blocks: T.int32):
        with T.Kernel(blocks, blocks):
            x[0] = 1

    with pytest.raises(
        warpweld.UserError, match=rf"{re.escape(__file__)}:\d+: the grid has 4294967296 blocks"
    ):
        T.compile(kernel)(new.of([0], I32), 1 << 16)


def test_jit_makes_one_kernel_for_each_set_of_values():
    @T.jit(out_idx=[0], target="cuda", pass_configs={T.PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: True})
    def filled(shape, value):
        @T.prim_func
        def kernel(y: T.Tensor(shape, "float32")):
            with T.Kernel(1):
                T.fill(y, value)

        return kernel

    assert filled([2], 0.0) is filled([2], 0.0)
    assert len({filled([2], value) for value in (0, 0.0, -0.0, False)}) == 4
    assert filled([2], 1.5)().tolist() == [1.5, 1.5]

    class Settings:
        pass

    settings, filled_as_set = (
        Settings(),
        T.jit(lambda settings: filled([2], settings.value).prim_func, out_idx=0),
    )
    for value in (1.5, 0.0):
        settings.value = value
        assert filled_as_set(settings)().tolist() == [value] * 2


# Other libraries


def check_arrays_of(library):
    kernel = T.compile(scaled_sum, out_idx=-1)
    a = library.arange(12, dtype="float32").reshape(3, 4)
    with counted(launches=2):
        c = kernel(a, a, 2.0, 1)
        T.compile(strided_copy)(c.T[:3], a[:, :3])
    assert isinstance(c, library.ndarray)
    assert c.ravel().tolist() == [3 * i + 1 for i in range(12)]
    assert a[:, :3].tolist() == c.T[:3].tolist()
    assert not restricted(add_one().get_kernel_source(a.ravel()[1:], a.ravel()[:-1]))


@pytest.mark.emulator
def test_numpy_arrays_run_in_the_emulator():
    check_arrays_of(np)
    x, y = np.zeros(4, "float32"), torch.zeros(4)
    x.flags.writeable = False
    add_one()(x, y)
    assert y.tolist() == [1] * 4
    with pytest.raises(warpweld.UserError, match="'y' is written by the kernel, but is read-only"):
        add_one()(y, x)
    with pytest.raises(warpweld.UserError, match="'x' has a negative stride"):
        add_one()(x[::-1], y)


@pytest.mark.gpu
def test_cupy_arrays_run_on_cupys_stream():
    cupy = pytest.importorskip("cupy")
    check_arrays_of(cupy)
    kernel, x = add_one(), cupy.zeros(8, "float32")
    kernel(x, x)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Device().synchronize()
        stream.begin_capture()
        kernel(x, x)
        graph = stream.end_capture()
        graph.launch()
        graph.launch()
        assert x.tolist() == [3] * 8


# Threads, streams and graphs


def test_threads_may_share_a_kernel_from_its_first_call(new):
    kernel = T.compile(scaled_sum, out_idx=-1)
    tensors = [new.whole(2, 8 + i, offset=i % 2) for i in range(24)]
    with counted(launches=24), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda a: kernel(a, a, 2.0, a.shape[1]), tensors))
    for a, c in zip(tensors, results, strict=True):
        assert_same(c, 3 * a + a.shape[1])


@pytest.mark.gpu
def test_a_kernel_runs_on_the_current_stream_and_can_be_captured_at_its_first_call(new):
    @T.prim_func
    def kernel(x: T.Tensor((64,), "float32"), y: T.Tensor((64,), "float32")):
        with T.Kernel(64) as i:
            y[i] = x[i] * 41

    compiled, x, graph = T.compile(kernel, out_idx=1), new.whole(64), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = compiled(x)
    x.fill_(2)
    graph.replay()
    assert (y == 82).all()

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10_000_000)
        assert (compiled(x.fill_(3)) == 123).all()
