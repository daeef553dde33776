"""What a tile kernel's Python means."""

import math

import pytest
import torch
import torch.nn.functional as F

import warpweld.tile.language as T
from harness import BF16, F16, F64, I32, I64, assert_same, counted, run_python
from warpweld import tile


def run(function, *args, out_idx=-1):
    with counted(launches=1):
        return tile.compile(function, out_idx=out_idx)(*args)


def Vector(size, dtype="float32"):
    return T.Tensor((size,), dtype)


def test_arithmetic_follows_python(new):
    @T.prim_func
    def kernel(a: Vector(64, "int32"), b: Vector(64, "int32"), y: T.Tensor((12, 64), "float32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                p, q = a[i], b[i]
                results = [p // q, p % q, p / q, T.truncdiv(p, q), T.truncmod(p, q), T.ceildiv(p, 4)]
                results += [
                    (p << 2) >> 1,
                    p & q | 1,
                    -(p**2),
                    abs(p) + min(p, q, 0),
                    -3 < p <= q,
                    p in (1, 2),
                ]
                for row, result in enumerate(results):
                    y[row, i] = result

    p, q = new.integers(-9, 9, 64, dtype=I32), new.integers(0, 4, 64, dtype=I32) * 2 - 3
    wanted = [p // q, p % q, p / q, p.div(q, rounding_mode="trunc"), p.fmod(q), (p / 4).ceil(), (p << 2) >> 1]
    wanted += [
        p & q | 1,
        -(p**2),
        p.abs() + p.minimum(q).clamp(max=0),
        (p > -3) & (p <= q),
        (p == 1) | (p == 2),
    ]
    assert_same(run(kernel, p, q), torch.stack([each.float() for each in wanted]))


def test_functions_are_pytorchs(new):
    names = [
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log10",
        "log1p",
        "sqrt",
        "rsqrt",
        "tanh",
        "sigmoid",
        "erf",
        "atan",
        "floor",
        "ceil",
        "trunc",
        "round",
        "abs",
    ]

    @T.prim_func
    def kernel(x: Vector(32), y: T.Tensor((len(names), 32), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                for row, name in enumerate(names):
                    y[row, i] = getattr(T, name)(x[i])

    x = new.normal(32).abs() + 0.1
    assert_same(run(kernel, x), torch.stack([getattr(torch, name)(x) for name in names]))


def test_casts_and_limits(new):
    @T.prim_func
    def kernel(x: Vector(32), y: T.Tensor((9, 32), T.float64)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                y[0, i] = x[i].astype("float16")
                y[1, i] = T.Cast(torch.bfloat16, x[i])
                y[2, i] = T.cast(x[i] * 9, T.int32)
                y[3, i] = T.float64(x[i]) * 0.1 + T.float32(0.1)
                y[4, i] = T.reinterpret(x[i], "int32")
                y[5, i] = T.clamp(x[i], -0.5, 0.5)
                y[6, i] = T.if_then_else(T.isfinite(x[i]), T.max_value("float16"), 0)
                y[7, i] = T.min_value(T.int64)
                y[8, i] = -T.infinity(x.dtype)

    x = new.normal(32)
    wanted = [
        x.half(),
        x.bfloat16(),
        (x * 9).int(),
        x.double() * 0.1 + new.of(0.1),
        x.view(I32),
        x.clamp(-0.5, 0.5),
    ]
    wanted += [torch.full_like(x, each) for each in (65504, -(2**63), -math.inf)]
    assert_same(run(kernel, x), torch.stack([each.double() for each in wanted]), exact=True)


def test_a_value_is_what_it_was_where_it_was_computed(new):
    def swap(buffer, i, j):
        held = buffer[i]
        buffer[i] = buffer[j]
        buffer[j] = held

    @T.prim_func
    def kernel(x: Vector(4), y: Vector(4)):
        with T.Kernel(1, threads=1):
            first = x[0]
            swap(x, 0, 1)
            x[2], x[3] = x[3], x[2]
            count = T.alloc_var("float32", init=5)
            before = count
            count[0] += 1
            y[0], y[1], y[2], y[-1] = first, before, count, x[0]

    x = new.of([1, 2, 3, 4])
    assert run(kernel, x).tolist() == [1, 5, 6, 2]
    assert x.tolist() == [2, 1, 4, 3]


def test_what_holds_a_changing_name_keeps_its_value(new):
    @T.prim_func
    def kernel(x: Vector(8), y: T.Tensor((4, 6), "float32")):
        with T.Kernel(1):
            at, previous = 0, -1
            counts = [T.alloc_var("int32") for _ in range(2)]

            def earlier():
                return previous

            for i in range(4):
                held, window, place = [at, {"count": counts[1]}], x[at : at + 2], y[at, 3]
                at = at + 1
                counts[1] += 2
                y[i, 0], y[i, 1], y[i, 2] = held[0], held[1]["count"], window[0]
                T.fill(place, 7)
                y[i, 4], y[i, 5] = earlier(), at**-1
                previous = i

    x = new.normal(8)
    assert_same(run(kernel, x), new.of([[i, 2 * i, x[i], 7, i - 1, 1 / (i + 1)] for i in range(4)]))


def test_names_keep_their_meaning_across_loops_and_branches(new):
    def body(n):
        steps, peak, value = 0, 0, n
        while value != 1 and steps < 50:
            if value % 2:
                value, kind = 3 * value + 1, 1
            else:
                value, kind = value // 2, 2
            peak = max(peak, value * kind)
            steps += 1
        a, b, total = 0, 1, 0
        for k in range(n, 0, -2):
            if k == 5:
                continue
            if k == 2:
                break
            a, b = b, a + b
            total += a
        return steps, peak, total

    traced = T.macro(body)

    @T.prim_func
    def kernel(y: T.Tensor((32, 3), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            y[t, 0], y[t, 1], y[t, 2] = traced(t + 1)

    assert run(kernel).tolist() == [list(body(n)) for n in range(1, 33)]


def test_return_and_continue_skip_what_follows(new):
    @T.macro
    def sign(value):
        if value < 0:
            return -1
        if value > 0:
            return 1.5
        return 0

    @T.prim_func
    def kernel(x: T.Tensor((3, 40), "int32"), y: T.Tensor((3, 40), "float32")):
        with T.Kernel(3, threads=32) as row:
            if row == 1:
                return
            for i in T.Parallel(40):
                if i % 4 == 0:
                    continue
                y[row, i] = sign(x[row, i])

    x, y = new.integers(-1, 2, 3, 40, dtype=I32), new.normal(3, 40)
    wanted = torch.where(x > 0, 1.5, x.float())
    wanted[1], wanted[:, ::4] = y[1], y[:, ::4]
    run(kernel, x, y, out_idx=None)
    assert_same(y, wanted)


def test_only_the_chosen_operand_is_evaluated(new):
    @T.prim_func
    def kernel(counts: Vector(2, "int32"), y: Vector(64)):
        with T.Kernel(1, threads=64):
            small = T.alloc_shared((8,), "float32")
            T.fill(small, 2)
            for i in T.Parallel(64):
                y[i] = small[i * 1000] if i < 1 or (i < 1 and small[i * 1000] > 0) else 3
                if i < 10 and T.atomic_add(counts[0], 1, return_prev=True) >= 0:
                    T.atomic_add(counts[1], 2)

    counts = new.of([0, 0], I32)
    assert run(kernel, counts).tolist() == [2] + [3] * 63
    assert counts.tolist() == [10, 20]


def test_python_decides_what_it_can(new):
    weights, mode = {"left": 0.25, "middle": 0.5, "right": 0.25}, "blur"

    @T.prim_func
    def kernel(x: Vector(50), y: Vector(50)):
        with T.Kernel(1):

            def tap(i, shift):
                return x[i + shift]

            for i in T.Parallel(len(x)):
                if mode == "blur":
                    y[i] = sum(
                        w * tap(i, shift) for shift, w in zip(range(-1, 2), weights.values(), strict=True)
                    )
                else:
                    y[i] = undefined

    x = new.normal(50)
    assert_same(
        run(kernel, x), F.conv1d(x[None].double(), new.of([[[0.25, 0.5, 0.25]]], F64), padding=1)[0].float()
    )


def test_macros_take_buffers_regions_and_references(new):
    @T.macro
    def bump(target: T.Ref, by=1):
        target += by

    @T.macro
    def double_row(row: T.SharedBuffer([16], "float32"), out):
        for j in T.Parallel(16):
            out[j] = row[j] * 2

    @T.prim_func
    def kernel(x: T.Tensor((4, 16), "float32"), y: T.Tensor((4, 17), "float32")):
        with T.Kernel(4, threads=32) as (r,):
            double_row(x[r, :], y[r, 1:])
            total = T.alloc_var(T.float32)
            bump(total)
            bump(total, by=r)
            y[r, 0] = total

    x = new.normal(4, 16)
    assert_same(run(kernel, x), torch.cat([new.of([[1], [2], [3], [4]]), x * 2], 1))


def test_conditions_may_be_whole_buffers(new):
    @T.prim_func
    def kernel(mask: T.Tensor((32, 3), "bool"), y: T.Tensor((32, 2), "bool")):
        with T.Kernel(1, threads=32):
            t, mine = T.get_thread_binding(), T.alloc_local((3,), "bool")
            T.copy(mask[t, :], mine)
            y[t, 0], y[t, 1] = T.all_of(mine), T.any_of(mask[t, 1:], t == 0)

    mask = new.integers(0, 2, 32, 3).bool()
    assert_same(
        run(kernel, mask), torch.stack([mask.all(1), mask[:, 1:].any(1) | (new.of(range(32)) == 0)], 1)
    )


def test_slices_are_regions(new):
    @T.prim_func
    def kernel(x: T.Tensor((2, 8, 3, 16), "float16"), y: T.Tensor((2, 10, 16), "float32")):
        with T.Kernel(2) as b:
            tile = T.alloc_shared([8, 16], x.dtype)
            T.copy(x[b, :, 1, :], tile)
            y[b, :2] = -1
            y[b, 2:6, ...] = tile[4:]
            T.copy(tile[0:4, :], y[b, 6, 0])

    x = new.normal(2, 8, 3, 16, dtype=F16)
    wanted = torch.cat([x.new_full((2, 2, 16), -1), x[:, 4:, 1], x[:, :4, 1]], 1)
    assert_same(run(kernel, x), wanted.float())


def test_a_slice_may_start_before_its_tensor(new):
    @T.prim_func
    def kernel(x: Vector(T.symbolic("n")), y: Vector(T.symbolic("n"))):
        with T.Kernel(1):
            T.copy(x[-1:3], y[0:4])
            T.copy(x[-2:], y[4:6])

    assert run(kernel, new.of([1, 2, 3, 4, 5, 6])).tolist() == [0, 1, 2, 3, 5, 6]


def test_serial_loops_of_every_kind(new):
    @T.prim_func
    def kernel(x: T.Tensor((64, 8), "int64"), y: Vector(64, "int64")):
        with T.Kernel(1, threads=(16, 4)):
            tx, ty, _ = T.get_thread_bindings()
            t = ty * T.get_thread_extent(0) + tx
            held = T.alloc_local((8,), "int64")
            for k in T.vectorized(8):
                held[k] = x[t, k]
            total = T.int64(0)
            for i, j in T.grid(2, 4):
                total = total * 3 + held[i * 4 + j]
            for k in T.unroll(1, 8, 3):
                total -= held[k]
            for k in T.serial(x[t, 0]):
                total += k
            y[t] = total

    x = new.integers(0, 9, 64, 8)
    horner = (x * new.of([3**k for k in range(7, -1, -1)], I64)).sum(1)
    assert_same(run(kernel, x), horner - x[:, 1::3].sum(1) + x[:, 0] * (x[:, 0] - 1) // 2)


def test_a_persistent_loop_visits_each_point_once(new):
    @T.prim_func
    def kernel(visits: T.Tensor((5, 7), "int32")):
        with T.Kernel(4, threads=32) as block:
            for i, j in T.Persistent([5, 7], 4, block, group_size=3):
                T.atomic_add(visits[i, j], 1)

    visits = torch.zeros(5, 7, dtype=I32, device=new.device)
    run(kernel, visits, out_idx=None)
    assert (visits == 1).all()


def test_warps_exchange_values(new):
    @T.prim_func
    def kernel(x: Vector(64), y: T.Tensor((3, 64), "float32")):
        with T.Kernel(1, threads=64):
            t = T.get_warp_idx() * 32 + T.get_lane_idx()
            neighbour = T.shfl_xor(x[t], 1)
            y[0, t], y[1, t] = T.warp_reduce_sum(x[t]), T.warp_reduce_max(x[t])
            y[2, t] = neighbour if t % 2 else 0

    x = new.whole(2, 32)
    wanted = [
        x.sum(1, True).expand(2, 32),
        x.amax(1, True).expand(2, 32),
        F.pad(x.view(32, 2)[:, :1], (1, 0)),
    ]
    assert_same(run(kernel, x.flatten()), torch.stack([each.flatten() for each in wanted]))


def test_kernels_of_one_function_run_in_order(new):
    n = T.dyn["n"]

    @T.prim_func
    def normalize(x: Vector(n), total: Vector(1), y: Vector(T.dyn["n"])):
        blocks = T.ceildiv(n, 64)
        with T.Kernel(1):
            total[0] = 0
        with T.Kernel(blocks, threads=64) as b:
            for i in T.Parallel(64):
                T.atomic_add(total[0], x[b * 64 + i])
        with T.Kernel(blocks, threads=64) as b:
            for i in T.Parallel(64):
                y[b * 64 + i] = x[b * 64 + i] / total[0]

    x = new.whole(150)
    with counted(launches=3):
        total, y = tile.compile(normalize, out_idx=[1, 2])(x)
    assert total.item() == x.sum().item()
    assert_same(y, x / x.sum())


def test_print_shows_values_and_keeps_its_message_as_text(new, capfd):
    @T.prim_func
    def kernel(x: Vector(2)):
        with T.Kernel(1, threads=32):
            T.print(x[1] * 2, msg='100%s "sure"\\')
            T.print(x, msg="whole")

    run(kernel, new.of([1.25, 3.5]), out_idx=None)
    if new.device == "cuda":
        torch.cuda.synchronize()
    printed = capfd.readouterr().out
    assert all(each in printed for each in ('100%s "sure"\\', "7", "whole", "1.25", "3.5"))


def test_names_that_cuda_reserves_are_harmless(new):
    @T.prim_func
    def main(double: Vector(8), größe: T.int32, threadIdx: Vector(8)):
        with T.Kernel(1) as _:
            for auto in T.Parallel(8):
                new = double[auto] + größe
                threadIdx[auto] = new * new

    x = new.normal(8)
    assert_same(run(main, x, 2), (x + 2) * (x + 2))


def test_a_function_may_take_its_tensors_directly(new):
    @tile.jit
    def affine(x, bias, scale: T.float32, block=32):
        m, n = T.dynamic("m"), T.const("n")
        if bias is not None:
            bias: T.Tensor[[n], x.dtype]
        x: T.Tensor((m, n), x.dtype)
        y, sums = T.empty((m, n), x.dtype), T.empty(m, dtype="float32")
        with T.Kernel(m, threads=block) as r:
            row, total = T.alloc_fragment((n,), "float32"), T.alloc_fragment((1,), "float32")
            for j in T.Parallel(n):
                row[j] = x[r, j] * scale + (0 if bias is None else bias[j])
            T.reduce_sum(row, total, dim=0)
            T.copy(row, y[r, :])
            sums[r] = total[0]
        return sums, y

    for x, bias in [(new.whole(3, 40), new.whole(40)), (new.whole(2, 24, dtype=BF16), None)]:
        wanted = x * 2 + (0 if bias is None else bias)
        with counted(launches=1):
            sums, y = affine(x, bias, scale=2.0)
        assert_same(y, wanted)
        assert_same(sums, wanted.float().sum(1))

    first = affine.compile(new.whole(3, 40), new.whole(40), 2.0)
    assert affine.compile(new.whole(9, 40), new.whole(40), 3.0) is first
    assert affine.compile(new.whole(3, 48), new.whole(48), 2.0) is not first


@pytest.mark.host
def test_a_kernel_on_the_command_line_with_postponed_annotations_needs_no_dynamo():
    result = run_python("""
        from __future__ import annotations
        import sys, torch
        from warpweld import tile as T

        @T.jit(out_idx=1)
        def twice(n, dtype):
            @T.prim_func
            def kernel(x: T.Tensor((n,), dtype), y: T.Tensor((n,), dtype)):
                with T.Kernel(2) as i:
                    y[i] = x[i] * 2
            return kernel

        print(twice(2, T.int64)(torch.tensor([3, 4])).tolist(), "torch._dynamo" in sys.modules)
    """)
    assert result.stdout == "[6, 8] False\n", result.stderr
