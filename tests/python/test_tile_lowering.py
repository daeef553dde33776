"""Layouts, reductions and barriers of tile kernels. The emulator fails any kernel that has a race."""

import pytest
import torch

import warpweld
from tile_harness import assert_equal, build, thorough, whole_numbers
from warpweld import tile as T

REDUCTIONS = {
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
    "absmax": lambda x, dim: x.abs().amax(dim),
    "abssum": lambda x, dim: x.abs().sum(dim),
}


@pytest.mark.parametrize(
    ("shape", "axis", "threads", "name", "dtype", "allocate"),
    [
        ((1, 1000), 1, 128, "sum", "float16", "fragment"),
        ((7, 33), 0, 96, "max", "int32", "shared"),
        ((3, 10, 12), 1, 50, "abssum", "float32", "fragment"),
        thorough((32, 256), 1, 128, "min", "bfloat16", "fragment"),
        thorough((256, 8), 0, 256, "absmax", "float64", "fragment"),
        thorough((5, 1), 1, 32, "sum", "int64", "shared"),
        thorough((4, 768), 1, 384, "max", "int8", "fragment"),
        thorough((2, 3), 0, 1, "min", "int16", "fragment"),
        thorough((2, 40000), 1, 64, "sum", "float32", "fragment"),
    ],
    ids=str,
)
def test_a_reduction_goes_along_any_axis_and_is_used_again(
    device, shape, axis, threads, name, dtype, allocate
):
    rest = shape[:axis] + shape[axis + 1 :]
    alloc, reduce = getattr(T, f"alloc_{allocate}"), getattr(T, f"reduce_{name}")

    @T.prim_func
    def kernel(X: T.Tensor(shape, dtype), Y: T.Tensor(shape, dtype)):
        with T.Kernel(1, threads=threads):
            x, total = alloc(shape, dtype), alloc(rest, dtype)
            T.copy(X, x)
            reduce(x, total, dim=axis)
            for point in T.Parallel(*shape):
                x[point] -= total[point[:axis] + point[axis + 1 :]]
            T.copy(x, Y)

    x = whole_numbers(device, *shape, dtype=dtype) - torch.tensor(4 if name == "max" else 0).to(
        getattr(torch, dtype)
    )
    assert_equal(build(kernel)(x), x - REDUCTIONS[name](x, axis).unsqueeze(axis))


def test_row_statistics_stay_in_registers(device):
    @T.prim_func
    def kernel(
        X: T.Tensor((10, 256), "float16"), W: T.Tensor((256,), "float16"), Y: T.Tensor((10, 256), "float16")
    ):
        with T.Kernel(3) as bx:
            x, w = T.alloc_fragment((4, 256), "float32"), T.alloc_fragment((256,), "float32")
            top = T.alloc_fragment((4,), "float32")
            T.copy(W, w)
            T.copy(X[bx * 4, 0], x)
            T.reduce_max(x, top)
            for i in T.Parallel(4):
                top[i] *= 2
            for i in T.Parallel(4):
                shift = top[i]
                for j in T.Parallel(256):
                    Y[bx * 4 + i, j] = (x[i, j] - shift) * w[j]

    x, w = whole_numbers(device, 10, 256, dtype="float16"), whole_numbers(device, 256, dtype="float16")
    compiled = build(kernel)
    assert_equal(compiled(x, w), (x - 2 * x.amax(1, keepdim=True)) * w)
    ptx = compiled.get_binaries(x, w)[0].ptx
    assert ".shared" not in ptx
    assert ".local" not in ptx
    assert "st.global.v4" in ptx


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
@pytest.mark.parametrize("size", [(72, 40), thorough((33, 65))])
def test_a_transpose(device, allocate, size):
    m, n = T.symbolic("m"), T.symbolic("n")

    @T.prim_func
    def kernel(X: T.Tensor((m, n), "float32"), Y: T.Tensor((n, m), "float32")):
        with T.Kernel(T.ceildiv(n, 32), T.ceildiv(m, 32)) as (bx, by):
            tile, both = allocate((32, 32), "float32"), allocate((32, 32), "float32")
            T.copy(X[by * 32, bx * 32], tile)
            for i, j in T.Parallel(32, 32):
                both[i, j] = tile[j, i] + 0 * tile[i, j]
            T.copy(both, Y[bx * 32, by * 32])

    x = torch.randn(size, device=device)
    assert_equal(build(kernel)(x), x.T)


def test_fragments_are_read_by_single_elements_and_in_serial_loops(device):
    @T.prim_func
    def kernel(
        X: T.Tensor((6, 40), "float32"), Order: T.Tensor((40,), "int32"), Y: T.Tensor((40,), "float32")
    ):
        with T.Kernel(1, threads=64):
            x, y = T.alloc_fragment((6, 40), "float32"), T.alloc_fragment((40,), "float32")
            total, weights = T.alloc_fragment((1,), "float32"), T.alloc_fragment((6,), "float32")
            T.copy(X, x)
            T.reduce_sum(x, weights, dim=1)
            T.clear(y)
            for k in T.serial(6):
                for j in T.Parallel(40):
                    y[j] += x[k, j] * weights[k]
            T.reduce_max(y, total, dim=0)
            total[0] += x[5, 39]
            for j in T.Parallel(40):
                Y[j] = y[Order[j]] - total[0]

    x, order = whole_numbers(device, 6, 40), torch.randperm(40, device=device)
    y = (x * x.sum(1, keepdim=True)).sum(0)
    assert_equal(build(kernel)(x, order.int()), y[order] - y.max() - x[5, 39])


@pytest.mark.parametrize(("axis", "reverse"), [(1, False), thorough(0, True)])
def test_a_cumulative_sum(device, axis, reverse):
    @T.prim_func
    def kernel(X: T.Tensor((5, 70), "float32"), Y: T.Tensor((5, 70), "float32")):
        with T.Kernel(1):
            x = T.alloc_fragment((5, 70), "float32")
            T.copy(X, x)
            T.cumsum(x, dim=axis, reverse=reverse)
            T.copy(x, Y)

    x = whole_numbers(device, 5, 70)
    assert_equal(build(kernel)(x), x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis))


def test_barriers_separate_threads_that_talk_through_memory(device):
    @T.prim_func
    def kernel(
        X: T.Tensor((128,), "float32"), Tickets: T.Tensor((1,), "int32"), Y: T.Tensor((2, 128), "float32")
    ):
        with T.Kernel(2):
            tx = T.get_thread_binding()
            s = T.alloc_shared((128,), "float32")
            row = T.atomic_add(Tickets[0], 1, return_prev=True)
            s[tx] = X[tx]
            width = T.alloc_var("int32", 64)
            while width > 0:
                if tx < width:
                    s[tx] += s[tx + width]
                width //= 2
            Y[row, tx] = s[0] + tx
            mirrored = Y[row, 127 - tx]
            Y[row, tx] = mirrored
            Y[row, 0] += 1

    x, tickets = whole_numbers(device, 128), torch.zeros(1, dtype=torch.int32, device=device)
    wanted = x.sum() + torch.arange(127, -1, -1, device=device) + torch.eye(128, device=device)[0]
    assert_equal(build(kernel)(x, tickets), wanted.expand(2, 128))
    assert tickets.item() == 2


def test_a_thread_that_keeps_to_its_own_elements_needs_no_barrier(device):
    @T.prim_func
    def kernel(X: T.Tensor((2, 1024), "float32"), Y: T.Tensor((2, 1024), "float32")):
        with T.Kernel(2, threads=64) as bx:
            tx = T.get_thread_binding()
            for k in T.serial(4):
                for v in T.vectorized(4):
                    X[bx, k * 256 + tx * 4 + v] *= 2
            for k in T.serial(16):
                for i in T.Parallel(64):
                    Y[bx, k * 64 + i] = T.round(X[bx, k * 64 + i] / 3)

    x = whole_numbers(device, 2, 1024)
    compiled, wanted = build(kernel), (x * 2 / 3).round()
    assert_equal(compiled(x), wanted)
    assert compiled.get_kernel_source(x).count("__syncthreads") == 1


def test_threads_load_vectors_into_their_own_arrays(device):
    @T.prim_func
    def kernel(
        A: T.Tensor((6, 200), "float16"), X: T.Tensor((200,), "float16"), Y: T.Tensor((6,), "float32")
    ):
        with T.Kernel(2, threads=(16, 4)) as bx:
            tk, tn = T.get_thread_bindings()[:2]
            a, x = T.alloc_local((8,), "float16"), T.alloc_local((8,), "float16")
            own, sums = T.alloc_local((1,), "float32"), T.alloc_shared((4,), "float32")
            T.clear(own)
            T.clear(sums)
            for k in T.serial(tk * 8, 200, 128):
                T.copy(X[k : k + 8], x)
                for v in T.vectorized(8):
                    a[v] = A[bx * 4 + tn, k + v]
                for v in T.serial(8):
                    own[0] += a[v] * x[v]
            T.atomic_add(sums[tn], own[0])
            Y[bx * 4 + tn] = sums[tn]

    a, x = whole_numbers(device, 6, 200, dtype="float16"), whole_numbers(device, 200, dtype="float16")
    compiled = build(kernel)
    assert_equal(compiled(a, x), (a * x).float().sum(1))
    assert compiled.get_kernel_source(a, x).count("load<8") == 2


def test_widened_accesses_keep_their_order_and_their_conditions(device):
    n = T.symbolic("n")

    @T.prim_func
    def kernel(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32"), Z: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 512)) as bx:
            for i in T.Parallel(512):
                at = bx * 512 + i
                if X[at] > 0:
                    Y[at] = X[at] + X[at + 4]
                Z[at] += Y[at]

    x = whole_numbers(device, 1001)
    for overlap in (False, True):
        y = torch.ones_like(x)
        z = y if overlap else torch.ones_like(x)
        build(kernel, out_idx=None)(x, y, z)
        wanted = torch.where(x > 0, x + torch.nn.functional.pad(x[4:], (0, 4)), 1)
        assert_equal(z, wanted + (wanted if overlap else 1))


def test_loops_whose_extents_are_data(device):
    @T.prim_func
    def kernel(
        X: T.Tensor((4, 50), "float32"), Lengths: T.Tensor((4,), "int64"), Y: T.Tensor((4, 64), "float32")
    ):
        with T.Kernel(4, threads=32) as b:
            x, head = T.alloc_fragment((64,), "float32"), T.alloc_shared((64,), "float32")
            length = Lengths[b]
            T.fill(x, 9)
            for i in T.Parallel(length):
                x[i] = X[b, i]
            for i in T.Parallel(T.min(length, 5)):
                x[i] *= 2
            T.copy(X[b, 0:length], head)
            for i in T.serial(length - 1, 0, -3):
                head[i] += 1
            for i in T.Parallel(64):
                Y[b, i] = x[i] + head[i]

    x, lengths = whole_numbers(device, 4, 50), [0, 3, 50, -2]
    wanted = torch.full((4, 64), 9.0, device=device)
    for b, length in enumerate(lengths[:3]):
        wanted[b, :length] = 2 * x[b, :length]
        wanted[b, : min(length, 5)] += x[b, : min(length, 5)]
        wanted[b, list(range(length - 1, 0, -3))] += 1
    assert_equal(build(kernel)(x, torch.tensor(lengths, device=device)), wanted)


@pytest.mark.parametrize(
    ("factor", "dtype", "index"),
    [
        (1103515245, "int32", "int32"),
        (1664525, "int32", "int64"),
        thorough(6364136223846793005, "int64", "int64"),
    ],
)
def test_integers_wrap_even_where_they_look_like_indices(device, factor, dtype, index):
    @T.prim_func
    def kernel(X: T.Tensor((7,), index), seed: T.dtype(dtype), Y: T.Tensor((1024,), dtype)):
        with T.Kernel(8) as bx:
            for i in T.Parallel(128):
                mixed = (seed + bx * 128 + i) * factor + 1013904223
                Y[bx * 128 + i] = X[X[mixed % 7]] + (mixed >> 16) + (mixed < 0) + seed * seed // 3

    x, compiled = torch.randperm(7, device=device), build(kernel)
    for seed in torch.tensor([-700, 0, 100000], dtype=getattr(torch, dtype), device=device):
        mixed = (seed + torch.arange(1024, dtype=seed.dtype, device=device)) * factor + 1013904223
        wanted = x[x[mixed % 7]] + (mixed >> 16) + (mixed < 0) + seed * seed // 3
        assert_equal(compiled(x.to(getattr(torch, index)), seed.item()), wanted)


def test_a_step_that_is_an_argument_may_be_negative(device):
    @T.prim_func
    def kernel(Y: T.Tensor((1,), "int32"), begin: T.int32, end: T.int32, step: T.int32):
        with T.Kernel(1):
            for i in range(begin, end, step):
                Y[0] += i

    compiled = build(kernel, out_idx=None)
    for bounds in [(0, 10, 3), (10, 0, -1), (10, 0, -3), (0, 10, -1)]:
        y = torch.zeros(1, dtype=torch.int32, device=device)
        compiled(y, *bounds)
        assert y.item() == sum(range(*bounds))


def test_barriers_stand_in_a_branch_that_some_threads_skip(device):
    @T.prim_func
    def kernel(X: T.Tensor((400,), "float32"), Y: T.Tensor((128,), "float32")):
        with T.Kernel(1):
            s, own, tx = (
                T.alloc_shared((128,), "float32"),
                T.alloc_fragment((4,), "float32"),
                T.get_thread_binding(),
            )
            if tx < 100:
                T.copy(X[tx * 4 : tx * 4 + 4], own)
                s[tx] = own[3]
                for _ in T.serial(3):
                    neighbour = s[(tx + 1) % 100]
                    s[tx] = neighbour
                Y[tx] = s[99 - tx]
            else:
                Y[tx] = 0

    x = torch.randn(400, device=device)
    assert_equal(build(kernel)(x), torch.nn.functional.pad(x[3::4].roll(-3).flip(0), (0, 28)))


def test_atomics_and_variables_see_each_iteration_once_and_in_order(device):
    @T.prim_func
    def kernel(X: T.Tensor((8, 64), "int32"), Y: T.Tensor((3,), "int32")):
        with T.Kernel(1, threads=256):
            x, rows, own = (
                T.alloc_fragment((8, 64), "int32"),
                T.alloc_fragment((8,), "int32"),
                T.alloc_var("int32"),
            )
            T.clear(Y)
            T.copy(X, x)
            T.reduce_sum(x, rows)
            for i in T.Parallel(8):
                rows[i] *= 2
                own += rows[i]
            T.atomic_add(Y[0], own)
            for _ in T.Parallel(256):
                T.atomic_add(Y[1], 1)
            Y[2] = T.atomic_min(Y[1], 100, return_prev=True)

    x = whole_numbers(device, 8, 64, dtype="int32") + 1
    assert build(kernel)(x).tolist() == [2 * x.sum().item(), 100, 256]


@pytest.mark.parametrize(
    "dtype", ["float32", *map(thorough, ["bfloat16", "float16", "float64", "int16", "int64"])]
)
def test_atomics_of_each_kind(device, dtype):
    @T.prim_func
    def kernel(X: T.Tensor((96,), dtype), Y: T.Tensor((3, 3), dtype)):
        with T.Kernel(2, threads=32) as bx:
            sums = T.alloc_shared((3,), dtype)
            T.clear(sums)
            for i in T.Parallel(48):
                T.atomic_add(sums[i % 3], X[bx * 48 + i])
                T.atomic_max(Y[1, i % 3], X[bx * 48 + i])
                T.atomic_min(Y[2, i % 3], X[bx * 48 + i])
            T.atomic_add(Y[0, :], sums)

    x = whole_numbers(device, 32, 3, dtype=dtype)
    y = x.new_zeros(3, 3)
    build(kernel, out_idx=None)(x.flatten(), y)
    assert_equal(y, torch.stack([x.sum(0).to(x.dtype), x.amax(0), x.amin(0)]))


@pytest.mark.gpu
def test_offsets_past_32_bits(device):
    m, n = T.symbolic("m"), T.symbolic("n")

    @T.prim_func
    def kernel(X: T.Tensor((m, n), "uint8"), Y: T.Tensor((m, n), "uint8")):
        with T.Kernel(T.ceildiv(n, 256), T.ceildiv(m, 64)) as (bx, by):
            x = T.alloc_shared((64, 256), "uint8")
            T.copy(X[by * 64, bx * 256], x)
            for i, j in T.Parallel(64, 256):
                Y[by * 64 + i, bx * 256 + j] = x[i, j] + 1

    x = torch.randint(200, (70001, 65552), dtype=torch.uint8, device=device)
    assert torch.equal(build(kernel)(x), x + 1)


def test_tiles_that_are_not_used_together_share_memory(device):
    def kernel_with(keeps_first):
        @T.prim_func
        def kernel(X: T.Tensor((20000,), "float64"), Y: T.Tensor((20000,), "float64")):
            with T.Kernel(1, threads=256):
                first, second = T.alloc_shared((20000,), "float64"), T.alloc_shared((20000,), "float64")
                T.copy(X, first)
                T.copy(first, Y)
                T.copy(Y, second)
                for i in T.Parallel(20000):
                    Y[i] = second[19999 - i] + (first[i] if keeps_first else 0)

        return kernel

    x = whole_numbers(device, 20000, dtype="float64")
    assert_equal(build(kernel_with(False))(x), x.flip(0))
    with pytest.raises(
        warpweld.Error, match=r"test_tile_lowering.py:\d+: .* bytes of shared memory.*'first' takes 160000"
    ):
        build(kernel_with(True))(x)


@T.macro
def updates_one_element(X, total):
    for i, j in T.Parallel(8, 64):
        if j < 60:
            before = total[i]
            total[i] = before + X[i, j]


@T.macro
def leaves_a_tile(X, total):
    for i in T.Parallel(9):
        total[i] = X[0, i]


@T.macro
def stores_a_partial_result(X, total):
    own = T.alloc_var("float32")
    for j in T.Parallel(64):
        own += X[0, j]
    total[0] = own


@T.macro
def shuffles_iterations(X, total):
    for i in T.Parallel(8):
        total[i] = T.warp_reduce_sum(X[0, i])


@T.macro
def reduces_in_some_threads(X, total):
    if T.get_thread_binding() < 32:
        T.reduce_sum(X, total)


@T.macro
def copies_another_shape(X, total):
    T.copy(X[0, :], total)


@pytest.mark.host
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (updates_one_element, "layouts conflict: .*'j'.*'total'"),
        (leaves_a_tile, "index 8 is outside axis 0 of 'total'"),
        (stores_a_partial_result, "'own' was changed inside T.Parallel"),
        (shuffles_iterations, ".* cannot use a warp's shuffles"),
        (reduces_in_some_threads, ".* cannot depend on a thread index"),
        (copies_another_shape, "the shapes differ: 64 of 'X' cannot go to 8 of 'total'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_has_no_meaning_is_an_error_at_its_line(body, message):
    def define():
        @T.prim_func
        def kernel(X: T.Tensor((8, 64), "float32"), Y: T.Tensor((8,), "float32")):
            with T.Kernel(1):
                total = T.alloc_fragment((8,), "float32")
                body(X, total)
                T.copy(total, Y)

        return build(kernel).get_kernel_source()

    with pytest.raises(warpweld.Error, match=rf"test_tile_lowering.py:\d+: {message}"):
        define()
