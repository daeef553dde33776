"""Kernels without matrix products, as TileLang's users write them."""

import pytest
import torch
import torch.nn.functional as F

import warpweld.tile.language as T
from harness import BF16, F16, I8, I32, assert_same
from warpweld import tile as tilelang


def test_softmax_in_two_passes_over_a_long_row(new):
    @tilelang.jit(out_idx=[1])
    def softmax(M, N, width=256, dtype=T.float16):
        @T.prim_func
        def main(X: T.Tensor([M, N], dtype), Y: T.Tensor([M, N], dtype)):
            with T.Kernel(M, threads=128) as row:
                x = T.alloc_fragment([width], dtype)
                e = T.alloc_fragment([width], "float")
                peak = T.alloc_fragment([1], dtype)
                part = T.alloc_fragment([1], "float")
                lse = T.alloc_fragment([1], "float")
                T.fill(lse, -T.infinity("float"))
                for k in T.Pipelined(T.ceildiv(N, width)):
                    T.copy(X[row, k * width : (k + 1) * width], x)
                    T.reduce_max(x, peak, dim=0, clear=True)
                    for j in T.Parallel(width):
                        e[j] = T.if_then_else(k * width + j < N, T.exp(x[j] - peak[0].astype("float")), 0)
                    T.reduce_sum(e, part, dim=0)
                    lse[0] = peak[0] + T.log(T.exp(lse[0] - peak[0]) + part[0])
                for k in T.Pipelined(T.ceildiv(N, width)):
                    T.copy(X[row, k * width : (k + 1) * width], x)
                    for j in T.Parallel(width):
                        x[j] = T.exp(x[j] - lse[0])
                    T.copy(x, Y[row, k * width : (k + 1) * width])

        return main

    x = new.normal(3, 700, dtype=F16)
    assert_same(softmax(3, 700)(x), x.float().softmax(1).half())


@pytest.mark.parametrize(("rows", "columns"), [(4, 96), pytest.param(3, 1000, marks=pytest.mark.thorough)])
def test_layer_norm_through_shared_memory(new, rows, columns):
    M = T.symbolic("M")

    @T.prim_func
    def main(
        X: T.Buffer((M, columns), "bfloat16"),
        G: T.Buffer((columns,), "float"),
        Y: T.Buffer((M, columns), "bfloat16"),
        Mean: T.Buffer((M,), "float"),
    ):
        with T.Kernel(T.ceildiv(M, rows), threads=128) as bx:
            X_shared = T.alloc_shared((rows, columns), "bfloat16")
            X_local = T.alloc_fragment((rows, columns), "float")
            squares = T.alloc_fragment((rows, columns), "float")
            mean = T.alloc_fragment((rows,), "float")
            variance = T.alloc_fragment((rows, 1), "float")
            T.copy(X[bx * rows : (bx + 1) * rows, :], X_shared)
            T.copy(X_shared, X_local)
            T.reduce_sum(X_local, mean, dim=1)
            for i in T.Parallel(rows):
                mean[i] /= columns
            for i, j in T.Parallel(rows, columns):
                squares[i, j] = T.pow(X_local[i, j] - mean[i], 2)
            T.reduce_sum(squares, variance)
            for i, j in T.Parallel(rows, columns):
                X_shared[i, j] = (X_shared[i, j] - mean[i]) * T.rsqrt(variance[i, 0] / columns + 1e-5) * G[j]
            T.copy(X_shared, Y[bx * rows, 0])
            T.copy(mean, Mean[bx * rows])

    x, gain = new.normal(10, columns, dtype=BF16), new.normal(columns)
    y, mean = tilelang.compile(main, out_idx=[2, 3])(x, gain)
    assert_same(y, F.layer_norm(x.float(), (columns,), gain).bfloat16())
    assert_same(mean, x.float().mean(1))


def test_quantising_groups_of_a_row(new):
    @T.prim_func
    def main(X: T.Tensor((11, 256), "float"), Q: T.Tensor((11, 256), "int8"), S: T.Tensor((11, 2), "float")):
        with T.Kernel(T.ceildiv(11, 8), 2, threads=128) as (row, group):
            x = T.alloc_fragment((8, 128), "float")
            q = T.alloc_fragment((8, 128), "int8")
            scale = T.alloc_fragment((8,), "float")
            T.copy(X[row * 8 : (row + 1) * 8, group * 128 : (group + 1) * 128], x)
            T.reduce_absmax(x, scale, dim=1)
            for i in T.Parallel(8):
                scale[i] = T.max(scale[i], 1e-4) / 128
            for i, j in T.Parallel(8, 128):
                x[i, j] = T.clamp(T.round(x[i, j] / scale[i]), -127, 127)
            T.copy(x, q)
            for i in T.Parallel(8):
                S[row * 8 + i, group] = scale[i]
            T.copy(q, Q[row * 8, group * 128])

    x = new.normal(11, 2, 128)
    q, scale = tilelang.compile(main, out_idx=[1, 2])(x.view(11, 256))
    assert_same(scale, x.abs().amax(2) / 128)
    assert_same(q, (x / scale[..., None]).round().clamp(-127, 127).to(I8).view(11, 256))


def test_a_matrix_times_a_vector_with_threads_along_two_axes(new):
    @T.prim_func
    def main(x: T.Tensor((200,), "float16"), A: T.Tensor((10, 200), "float16"), y: T.Tensor((10,), "float")):
        with T.Kernel(T.ceildiv(10, 4), threads=(4, 16)) as bn:
            tn, tk = T.get_thread_binding(0), T.get_thread_binding(1)
            x_local, A_local = T.alloc_local((8,), "float16"), T.alloc_local((8,), "float16")
            sums, mine = T.alloc_shared((4,), "float"), T.alloc_local((1,), "float")
            if tk == 0:
                sums[tn] = 0
            T.clear(mine)
            for bk in T.serial(T.ceildiv(200, 128)):
                for k in T.vectorized(8):
                    x_local[k] = x[bk * 128 + tk * 8 + k]
                    A_local[k] = A[bn * 4 + tn, bk * 128 + tk * 8 + k]
                for k in T.serial(8):
                    mine[0] += x_local[k].astype("float") * A_local[k].astype("float")
            T.atomic_add(sums[tn], mine[0])
            y[bn * 4 + tn] = sums[tn]

    x, a = new.whole(200, dtype=F16), new.whole(10, 200, dtype=F16)
    assert_same(tilelang.compile(main, out_idx=-1)(x, a), a.float() @ x.float())


def test_every_thread_stages_the_same_vector(new):
    @T.prim_func
    def main(x: T.Tensor((64,), "float"), A: T.Tensor((128, 64), "float"), y: T.Tensor((128,), "float")):
        with T.Kernel(1):
            t = T.get_thread_binding()
            x_shared, A_shared = T.alloc_shared((16,), "float"), T.alloc_shared((128, 16), "float")
            total = T.alloc_var("float")
            for bk in T.serial(4):
                for k in T.serial(16):
                    x_shared[k] = x[bk * 16 + k]
                    A_shared[t, k] = A[t, bk * 16 + k]
                for k in T.serial(16):
                    total += x_shared[k] * A_shared[t, k]
            y[t] = total

    x, a = new.whole(64), new.whole(128, 64)
    assert_same(tilelang.compile(main, out_idx=-1)(x, a), a @ x)


def test_the_largest_few_of_each_row(new):
    @T.prim_func
    def main(
        X: T.Tensor((20, 48), "float"), Values: T.Tensor((20, 3), "float"), Places: T.Tensor((20, 3), "int32")
    ):
        with T.Kernel(T.ceildiv(20, 16), threads=64) as bx:
            x, peak = T.alloc_fragment((16, 48), "float"), T.alloc_fragment((16,), "float")
            candidates, place = T.alloc_fragment((16, 48), "int32"), T.alloc_fragment((16,), "int32")
            T.copy(X[bx * 16, 0], x)
            for k in T.serial(3):
                T.fill(candidates, -1)
                T.reduce_max(x, peak, dim=1)
                for i, j in T.Parallel(16, 48):
                    candidates[i, j] = T.if_then_else(peak[i] == x[i, j], j, candidates[i, j])
                T.reduce_max(candidates, place, dim=1)
                for i, j in T.Parallel(16, 48):
                    if j == place[i]:
                        x[i, j] = -T.infinity("float")
                for i in T.Parallel(16):
                    Values[bx * 16 + i, k] = peak[i]
                    Places[bx * 16 + i, k] = place[i]

    x = new.normal(20, 48)
    values, places = tilelang.compile(main, out_idx=[1, 2])(x)
    assert_same(values, x.topk(3).values)
    assert_same(places, x.topk(3).indices.int())


def test_a_transpose_and_a_stencil_through_shared_memory(new):
    @T.prim_func
    def main(X: T.Tensor((45, 70), "float"), Y: T.Tensor((70, 45), "float")):
        with T.Kernel(T.ceildiv(70, 32), T.ceildiv(45, 32), threads=256) as (bx, by):
            halo = T.alloc_shared((34, 34), "float")
            T.copy(X[by * 32 - 1, bx * 32 - 1], halo)
            for j, i in T.Parallel(32, 32):
                Y[bx * 32 + j, by * 32 + i] = (
                    halo[i, j + 1] + halo[i + 2, j + 1] - halo[i + 1, j] - halo[i + 1, j + 2]
                )

    x = new.whole(45, 70)
    padded = F.pad(x, (1, 1, 1, 1))
    wanted = padded[:-2, 1:-1] + padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]
    assert_same(tilelang.compile(main, out_idx=-1)(x), wanted.T.contiguous())


def test_a_histogram_and_its_running_sum(new):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n,), "int32"), Below: T.Tensor((20,), "int32")):
        with T.Kernel(T.ceildiv(n, 300), threads=96) as bx:
            bins = T.alloc_shared((20,), "int32")
            T.clear(bins)
            for i in T.Parallel(300):
                if bx * 300 + i < n:
                    T.atomic_add(bins[X[bx * 300 + i]], 1)
            T.cumsum(bins)
            T.atomic_add(Below, bins)

    x, below = new.integers(0, 20, 1000, dtype=I32), new.of([0] * 20, I32)
    tilelang.compile(main)(x, below)
    assert_same(below, x.bincount(minlength=20).cumsum(0).int())


def test_bags_of_rows_with_bounds_from_memory(new):
    bags, entries = T.dynamic("bags, entries")

    @T.prim_func
    def main(
        Table: T.Tensor((50, 72), "float16"),
        Ids: T.Tensor((entries,), "int64"),
        Starts: T.Tensor((bags + 1,), "int32"),
        Y: T.Tensor((bags, 72), "float"),
    ):
        with T.Kernel(bags, threads=32) as b:
            row, total = T.alloc_shared((72,), "float16"), T.alloc_fragment((72,), "float")
            T.clear(total)
            for k in T.Pipelined(Starts[b], Starts[b + 1], num_stages=2):
                T.copy(Table[Ids[k], :], row)
                for j in T.Parallel(72):
                    total[j] += row[j]
            T.copy(total, Y[b, :])

    table, ids, starts = new.whole(50, 72, dtype=F16), new.integers(0, 50, 12), new.of([0, 5, 5, 6, 12], I32)
    wanted = F.embedding_bag(ids, table.float(), starts[:-1].long(), mode="sum")
    assert_same(tilelang.compile(main, out_idx=-1)(table, ids, starts), wanted)


def test_a_bitonic_sort_and_a_tree_sum_need_no_barriers_by_hand(new):
    @T.prim_func
    def main(X: T.Tensor((128,), "float"), Y: T.Tensor((129,), "float")):
        with T.Kernel(1, threads=128):
            t = T.get_thread_binding()
            keys = T.alloc_shared((128,), "float")
            keys[t] = X[t]
            for level in range(1, 8):
                for step in range(level - 1, -1, -1):
                    other = t ^ (1 << step)
                    if other > t and (keys[t] > keys[other]) == ((t >> level) & 1 == 0):
                        keys[t], keys[other] = keys[other], keys[t]
            Y[t] = keys[t]
            half = 64
            while half > 0:
                if t < half:
                    keys[t] += keys[t + half]
                half //= 2
            Y[128] = keys[0]

    x = new.whole(128)
    assert_same(tilelang.compile(main, out_idx=-1)(x), torch.cat([x.sort().values, x.sum()[None]]))


def test_rotary_embedding_reads_a_fragment_at_another_index(new):
    @T.prim_func
    def main(X: T.Tensor((24, 2, 32), "float16"), Y: T.Tensor((24, 2, 32), "float16")):
        with T.Kernel(3, 2, threads=64) as (bx, h):
            x, y = T.alloc_fragment((8, 32), "float"), T.alloc_fragment((8, 32), "float")
            T.copy(X[bx * 8 : bx * 8 + 8, h, :], x)
            for i, j in T.Parallel(8, 16):
                angle = (bx * 8 + i) * T.pow(100.0, -j / 16)
                y[i, j] = x[i, j] * T.cos(angle) - x[i, j + 16] * T.sin(angle)
                y[i, j + 16] = x[i, j] * T.sin(angle) + x[i, j + 16] * T.cos(angle)
            T.copy(y, Y[bx * 8 : bx * 8 + 8, h, :])

    x = new.normal(24, 2, 32, dtype=F16)
    angle = new.of(range(24))[:, None, None] * 100 ** (-new.of(range(16)) / 16)
    a, b = x.float().chunk(2, -1)
    wanted = torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1)
    assert_same(tilelang.compile(main, out_idx=-1)(x), wanted.half())


def test_cross_entropy_with_a_label_from_memory(new):
    @T.prim_func
    def main(X: T.Tensor((6, 100), "float"), Labels: T.Tensor((6,), "int64"), Loss: T.Tensor((1,), "float")):
        with T.Kernel(6, threads=64) as row:
            x = T.alloc_fragment((1, 100), "float")
            peak, total = T.alloc_fragment((1,), "float"), T.alloc_fragment((1,), "float")
            T.copy(X[row, 0], x)
            picked = x[0, Labels[row]]
            T.reduce_max(x, peak, dim=1)
            for i, j in T.Parallel(1, 100):
                x[i, j] = T.exp(x[i, j] - peak[i])
            T.reduce_sum(x, total, dim=1)
            T.atomic_add(Loss[0], T.log(total[0]) + peak[0] - picked)

    x, labels, loss = new.normal(6, 100), new.integers(0, 100, 6), new.of([0])
    tilelang.compile(main)(x, labels, loss)
    assert_same(loss[0], F.cross_entropy(x, labels, reduction="sum"))


def test_a_recurrence_along_rows_and_a_reduction_of_three_axes(new):
    @T.prim_func
    def main(
        X: T.Tensor((5, 12, 20), "float"),
        States: T.Tensor((5, 12, 20), "float"),
        Low: T.Tensor((5, 20), "float"),
    ):
        with T.Kernel(1, threads=64):
            x, state = T.alloc_fragment((5, 12, 20), "float"), T.alloc_fragment((5, 20), "float")
            low = T.alloc_shared((5, 20), "float")
            T.copy(X, x)
            T.clear(state)
            for t in T.serial(12):
                for i, j in T.Parallel(5, 20):
                    state[i, j] = state[i, j] * 0.5 + x[i, t, j]
                T.copy(state, States[:, t, :])
            T.reduce_min(x, low, dim=1)
            T.copy(low, Low)

    x = new.whole(5, 12, 20)
    states, low = tilelang.compile(main, out_idx=[1, 2])(x)
    weights = 2 ** new.of(range(12))[:, None]
    assert_same(states, (x * weights).cumsum(1) / weights)
    assert_same(low, x.amin(1))
