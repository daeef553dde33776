"""Kinds of fault that users of fusion compilers have met. Each docstring says what goes wrong if its test fails."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness import BF16, F16, F32, F64, check_calls, compile

# Layout and aliasing


def test_misaligned_after_aligned(new):
    """A kernel vectorised for aligned pointers is reused on views at odd storage offsets."""

    def fn(x, y):
        return x * y, (x.float() + y).sum(1), x[:, 1:] - y[:, :-1]

    def at(offset):
        return new.normal(4200, dtype=F16)[offset : offset + 4096].view(16, 256)

    check_calls(fn, [(at(0), at(0)), (at(1), at(0)), (at(0), at(3)), (at(2), at(4)), (at(8), at(8))])


def test_shift_rows_in_place(new):
    """A protective copy is fused away, so a kernel reads elements that it has already overwritten."""

    def fn(history, newest):
        history[1:] = history[:-1].clone()
        history[0] = newest
        return history[-1] - newest

    check_calls(fn, [(new.normal(rows, 200), new.normal(200)) for rows in (240, 3)], exact=True)


def test_read_before_update(new):
    """A read of an argument is moved past an in-place update of that argument."""

    def fn(saved, live, step):
        peak = live.amax(0)
        saved[:] = live[:]
        live.sub_(step)
        return peak, live - saved

    check_calls(fn, [(new.normal(37, 50), new.normal(37, 50), new.normal(50)) for _ in range(2)], exact=True)


def test_overlapping_arguments(new):
    """A write through one argument is not seen through another that shares its memory."""

    def fn(written, read):
        written.neg_()
        return torch.maximum(written, read)

    def windows(first, second, dtype):
        base = new.normal(3000, dtype=dtype)
        return base[first : first + 2000], base[second : second + 2000]

    # Dynamo does not guard on how arguments overlap, so the overlap changes only with the dtype.
    check_calls(
        fn, [windows(0, 701, F32), windows(0, 701, F32), windows(903, 2, F16), windows(0, 0, F64)], exact=True
    )


def test_empty_axes(new):
    """A size of zero crashes scheduling, or an empty reduction does not give its identity."""

    def fn(x):
        y = x * 3
        return y, y.sum(0), y.sum(1), y.prod(1), y.mean(), (y > 0).all(1), y.softmax(1)

    check_calls(fn, [(new.normal(*shape),) for shape in ((7, 0), (0, 7), (0, 0), (1, 0))], launches=None)


def test_expanded_arguments(new):
    """An axis of stride zero or size one is indexed, or reduced, as though it were dense."""

    def fn(x, y):
        return x.cos() * y, x.sum(0), x.mean(1)

    stored = ((24, 40), (1, 40), (24, 1), (1, 1))
    calls = [(new.normal(*s).expand(24, 40), new.normal(24, 40)) for s in stored]
    check_calls(fn, [*calls, (new.normal(1, 40), new.normal(24, 1))])


def test_output_strides(new):
    """An output holds the right values in a layout other than the one that eager gives."""

    def fn(x, bias):
        y = x + bias[:, None, None]
        pitched = torch.empty_strided((6, 7), (16, 1), device=x.device).copy_(y[0, 0])
        return y, y.contiguous(), y.transpose(1, 3).abs(), pitched

    layouts = (
        new.normal(3, 6, 7, 5).permute(0, 3, 1, 2),
        new.normal(3, 5, 6, 7),
        new.normal(14, 6, 5, 3)[::2].permute(3, 2, 1, 0),
    )
    check_calls(fn, [(x, new.normal(5)) for x in layouts], exact=True)


# Special values


def test_nonfinite_min_max_clamp(new):
    """A minimum, maximum or clamp drops a NaN, or turns an infinity into a finite number."""

    def fn(a, b):
        pairwise = torch.maximum(a, b), torch.minimum(a, b), a.clamp(min=b)
        bounded = a.clamp(min=0.5), a.clamp(max=0.5), a.clamp(-1, 1), a.relu()
        return *pairwise, *bounded, a.amax(1), a.amin(1), b.amax(0)

    def pair(dtype):
        a, b = new.normal(6, 131, dtype=dtype), new.normal(6, 131, dtype=dtype)
        a[0, 0] = a[1, 130] = b[2, 64] = b[0, 0] = nan
        a[3], a[4], a[5, 7], b[5, 9] = -inf, inf, inf, -inf
        return a, b

    check_calls(fn, [pair(F32), pair(F16), pair(BF16)], exact=True)


def test_negative_zero(new):
    """The sign of a zero is lost or invented, and with it the sign of a later infinity."""

    def fn(x):
        return x.signbit(), -x, x.abs(), x + 0.0, torch.copysign(x + 8, x), (-x).reciprocal()

    values = [0.0, -0.0, 4.0, -0.5, -0.0] * 13
    check_calls(fn, [(new.of(values, dtype),) for dtype in (F32, F64, BF16)], exact=True)


def test_softmax_nonfinite_rows(new):
    """Softmax gives NaN on a partly masked row, or numbers on a row where eager gives NaN."""

    def fn(x):
        return x.softmax(1), x.log_softmax(1), x.logsumexp(1)

    def logits(length):
        x = new.normal(7, length)
        x[0, :-3] = x[1, 2:] = x[2, ::2] = x[3] = -inf
        x[4, length // 2], x[5, -1] = inf, nan
        return x

    check_calls(fn, [(logits(11),), (logits(6007),)])


def test_argmax_ties_and_nan(new):
    """An index reduction does not pick the first of equal extremes, or passes over a NaN."""

    def fn(x):
        return x.argmax(1), x.argmin(1), x.argmax(0), *x.min(1)

    def scores(length):
        x = new.integers(1, 5, 8, length, dtype=F32)
        x[0], x[1] = -inf, inf
        x[2, length // 2] = x[2, -1] = x[3, 0] = nan
        return x

    check_calls(fn, [(scores(19),), (scores(5003),)], exact=True)


def test_argmax_of_permuted(new):
    """An index reduction reports a position in memory instead of a position in the tensor."""

    def fn(x, y):
        z = x + y
        return z.argmax(), z.transpose(0, 2).argmin(), *z.max(1)

    orders = ((2, 0, 1), (1, 0, 2), (0, 1, 2))
    check_calls(
        fn, [(new.normal(12, 12, 12).permute(order), new.normal(12, 1, 12)) for order in orders], exact=True
    )


# Integers, promotion and rounding


def test_integer_division_signs(new):
    """Floor division or remainder of negative integers follows C and rounds towards zero."""

    def fn(a, b):
        by_tensor = a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b)
        return *by_tensor, a // 4, a % 4, a // -3, a % -3

    def operands(dtype, limit):
        return new.integers(-limit, limit, 97, 1, dtype=dtype), new.of([-7, -2, -1, 1, 3, 8], dtype)

    check_calls(fn, [operands(torch.int8, 100), operands(torch.int32, 2**30), operands(torch.int64, 2**60)])


def test_narrow_integers_wrap(new):
    """An 8- or 16-bit intermediate stays wide in a register and does not wrap."""

    def fn(a, b):
        return (a + b).int(), (a * b).float(), -a < b, (a - b).abs().sum(1), (a + a).amax(0)

    def full_range(dtype):
        return new.integers(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, 9, 150, dtype=dtype)

    check_calls(
        fn, [(full_range(t), full_range(t)) for t in (torch.uint8, torch.int8, torch.int16)], exact=True
    )


def test_boolean_arithmetic(new):
    """Booleans are computed as bytes, so True + True is 2 or 0 and 256 becomes False."""

    def fn(a, b, counts):
        pointwise = (a + b).int(), (a * b).float(), (~a).long(), counts.bool(), (counts * 0.125).bool()
        return *pointwise, a.sum(1), a.sum(1, dtype=torch.bool), a.any(1), a.all(1)

    a, b = (new.integers(0, 2, 4, 512, dtype=torch.bool) for _ in range(2))
    a[0], a[1] = True, False
    check_calls(fn, [(a, b, new.of([0, 1, 2, 256, -256, 65536], torch.int32))], exact=True)


def test_scalar_promotion(new):
    """A Python number or a 0-d tensor is promoted as though it had dimensions."""

    def fn(x, n, real, whole):
        compared = x == 0.7, x > 0.7, x <= 0.7
        return *compared, x * real, n + whole, n * real, n / 2, n + x, real * whole, real.mean(0)

    def arguments(dtype):
        x = new.normal(70, dtype=dtype)
        x[::3] = 0.7
        return x, new.integers(0, 100, 70, dtype=torch.uint8), new.of(1.3, F64), new.of(9, torch.int64)

    check_calls(fn, [arguments(BF16), arguments(F16), arguments(F32)])


def test_explicit_casts_round(new):
    """A cast to 16 bits and back is dropped, or does not round as eager does."""

    def fn(x):
        coarse, half = x.to(BF16).float(), x.to(F16).float()
        return coarse, half, x - coarse, half.isinf(), coarse.amax()

    edges = new.of([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 65519.0, 65520.0, -1e5, 3e-6, 1e-9])
    check_calls(fn, [(torch.cat((new.normal(995) * 30, edges)),)], exact=True)


def test_variance_with_large_mean(new):
    """Variance is taken as the mean square less the squared mean, and cancels to noise."""

    def fn(x):
        return x.var(1), x.std(0), x.var(), F.layer_norm(x, x.shape[1:])

    check_calls(fn, [(new.normal(*shape) + 1000,) for shape in ((40, 1031), (700, 48))], tolerance=2e-3)


# Indexing


def test_reshape_after_permute(new):
    """Index arithmetic is simplified wrongly across reshapes whose factors do not line up."""

    def fn(x):
        regrouped = x.permute(2, 0, 1).reshape(15, 28).t().reshape(35, 12)
        repeated = x[:, :, None].expand(6, 10, 3, 7).reshape(60, 7, 3).transpose(0, 1).reshape(-1, 4)
        return regrouped + 1, regrouped.amax(1), repeated - 1

    check_calls(fn, [(new.normal(6, 10, 7),), (new.normal(7, 10, 6).permute(2, 1, 0),)], exact=True)


def test_cat_of_uneven_pieces(new):
    """Concatenation mishandles an empty piece, mixed dtypes or a boundary inside a vector."""

    def fn(past, a, b):
        joined = torch.cat((past, a, b.exp(), a[:, :0]), -2)
        return joined, F.pad(joined + 1, (1, 2)), joined.sum(1)

    pasts = (new.normal(0), new.normal(2, 1, 13), new.normal(2, 9, 13))
    check_calls(fn, [(past, new.normal(2, 3, 13, dtype=F16), new.normal(2, 5, 13)) for past in pasts])


def test_assignment_to_stepped_slice(new):
    """Writing to a slice with a step, or its gradient, touches the wrong elements."""

    def fn(x, patch):
        y = x.sin()
        y[:, 2:-3:3] = patch
        return y.sum(1), y[1::2, -9::4] * 2

    check_calls(fn, [(new.normal(7, width), new.normal(7, 6)) for width in (23, 21)], backward=True)


def test_negative_indices(new):
    """A negative entry of an index tensor is not counted from the end of its axis."""

    def fn(table, rows, columns):
        marked = table.index_put((rows,), table.new_full((), 5.0))
        return table[rows] + 1, table[:, columns] + 1, table[rows, columns], marked

    def arguments(rows, dtype):
        indices = new.of([-1, -rows, 2, -3], dtype), new.of([-21, 20, -1, 0], dtype)
        return new.normal(rows, 21), *indices

    check_calls(
        fn, [arguments(10, torch.int64), arguments(33, torch.int64), arguments(33, torch.int32)], exact=True
    )


@pytest.mark.emulator  # On a GPU the assertion ends the process's use of it: see test_interface.py.
def test_index_out_of_range(new):
    """An index past the end of its axis reads other memory and no error is reported."""

    def fn(table, rows):
        return table[rows] + 1

    table, fast = new.normal(16, 8)[:10], compile(fn)
    check_calls(fn, [(table, new.of([0, 9, 3], torch.int64))], compiled=fast, exact=True)
    with pytest.raises(IndexError):
        fast(table, new.of([0, 10, 3], torch.int64))


def test_duplicate_scatter_indices(new):
    """Updates to the same element are lost, or idle threads add updates of their own."""

    def fn(base, index, updates):
        spread = index[:, None].expand_as(updates)
        return (
            base.index_add(0, index, updates + 1),
            base.scatter_add(0, spread, updates.cos()),
            base.index_put((index,), updates, accumulate=True),
            base.long().index_add(0, index, torch.ones_like(spread)),
        )

    def arguments(bins, count, width):
        return new.normal(bins, width), new.integers(0, bins, count), new.normal(count, width) + 1

    check_calls(fn, [arguments(11, 700, 5), arguments(1, 37, 1), arguments(90, 50, 33)])


def test_cross_entropy_ignore_index(new):
    """An ignored target is used as an index, counted in the mean or given a gradient."""

    def fn(logits, target):
        in_range = F.cross_entropy(logits, target.clamp(min=0), ignore_index=0, reduction="sum")
        return F.cross_entropy(logits, target), F.cross_entropy(logits, target, reduction="none"), in_range

    def arguments(ignore_every):
        target = new.integers(0, 203, 30)
        target[::ignore_every] = -100
        return new.normal(30, 203), target

    check_calls(fn, [arguments(3), arguments(29), arguments(1)], backward=True)


def test_cumsum_across_blocks(new):
    """A scan with a fused producer loses its carry between blocks or counts in too narrow a type."""

    def fn(x, bias):
        return (x + bias).cumsum(1), (x > 0).cumsum(1), x.cumsum(2)

    shapes = ((2, 259, 24), (1, 20011, 1), (3, 2, 1100))
    check_calls(fn, [(new.normal(*shape), new.normal(shape[2])) for shape in shapes])


# Reuse of compiled code


def test_sizes_change_between_calls(new):
    """A kernel is reused for sizes that break its vector width, launch grid or baked-in counts."""

    def fn(x, bias):
        y = x + bias
        return y.softmax(1), y.mean(0), y / x.shape[1]

    shapes = ((16, 128), (16, 127), (3, 9001), (1500, 6), (64, 64), (1, 40), (40, 1), (16, 128))
    check_calls(fn, [(new.normal(*shape), new.normal(shape[1])) for shape in shapes], dynamic=True)


def test_python_scalars_change(new):
    """A Python number from an earlier call stays baked into the kernel."""

    def fn(x, gain, bound, offset):
        return (x * gain).clamp(-bound, bound), x + offset

    scalars = ((0.5, 1.0, 2), (1.5, 0.25, 3), (-2.0, 0.75, 7), (1.0, 0.75, 0), (0.5, 1.0, -4))
    check_calls(fn, [(new.normal(9, 33), *values) for values in scalars])


def test_stacked_norms_backward(new):
    """Row and column reductions fused in a norm's backward leave part of a gradient unwritten."""

    def fn(x, table):
        weight, bias, gain, shift = table.unbind(0)
        hidden = x + F.layer_norm(x, x.shape[-1:], weight, bias)
        return F.rms_norm(hidden, x.shape[-1:], gain, 1e-6) + shift

    check_calls(
        fn,
        [(new.normal(*s), new.normal(4, s[-1])) for s in ((3, 67, 96), (1, 5, 1030), (1, 1, 33))],
        backward=True,
    )


# Attention


def test_attention_fully_masked_rows(new):
    """A query that may see no key, or none in the first tile, gives NaN."""

    def fn(q, k, v, visible):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible)

    def arguments(dtype):
        visible = new.integers(0, 4, 2, 1, 20, 150) > 0
        visible[0, :, 3] = visible[1, :, 15:] = visible[0, :, 7, :140] = False
        return *(new.normal(2, 2, length, 32, dtype=dtype) for length in (20, 150, 150)), visible

    with sdpa_kernel(SDPBackend.MATH):  # cuDNN does not give such a query zeros.
        check_calls(fn, [arguments(F16), arguments(BF16)])


def test_attention_grouped_heads_odd_sizes(new):
    """A group count or head size that is no power of two picks the wrong keys or the wrong scale."""

    def fn(q, k, v):
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    def arguments(queries, heads, shared_heads, size):
        k, v = (new.normal(2, 75, shared_heads, size, dtype=F16) for _ in range(2))
        return new.normal(2, queries, heads, size, dtype=F16), k, v

    # On a GPU, eager's result for an odd head size is a slice of a padded one.
    calls = [arguments(1, 6, 2, 64), arguments(9, 10, 2, 40), arguments(5, 7, 1, 19)]
    check_calls(fn, calls, dynamic=False, strides=False)


def test_attention_causal_unequal_lengths(new):
    """A causal mask is anchored at the wrong corner when queries and keys differ in number."""

    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def arguments(queries, keys):
        return tuple(new.normal(1, 2, length, 32, dtype=F16) for length in (queries, keys, keys))

    check_calls(
        fn, [arguments(35, 140), arguments(140, 35), arguments(65, 65)], backward=True, tolerance=2e-2
    )
