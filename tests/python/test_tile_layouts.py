"""A layout on a parameter says where its elements lie. On a tile it is a hint."""

import pytest
import torch

import warpweld
from tile_harness import assert_equal, build, on_both_gpus, product, whole_numbers
from warpweld import tile as T


def as_accumulators_lie(i, j):
    return [i // 8, j // 8, j % 2, 4 * (i % 8) + j % 8 // 2]


def arranged(x, forward):
    """What memory holds under a layout that fills it."""
    grid = torch.meshgrid(*(torch.arange(size, device=x.device) for size in x.shape), indexing="ij")
    place = forward(*grid)
    dense = x.new_zeros([int(index.max()) + 1 for index in place])
    return dense.index_put_(place, x).view(x.shape)


@pytest.mark.parametrize(
    "forward",
    [
        lambda i, j: [j, i],
        as_accumulators_lie,
        lambda i, j: [i, (j >> 2 ^ i & 3) * 4 + j % 4],
        lambda i, j: [15 - i, j],
    ],
    ids=["transposed", "accumulators", "swizzled", "reversed"],
)
def test_stores_and_atomics_go_where_the_layout_says(device, forward):
    @T.prim_func
    def kernel(A: T.Tensor((16, 32), "float32"), B: T.Tensor((16, 32), "float32")):
        with T.Kernel(1, threads=32):
            for i, j in T.Parallel(16, 32):
                B[i, j] = A[i, j]
            T.annotate_layout({B: T.Layout(B.shape, forward)})
            T.atomic_add(B[8:, :], A[:8, :])

    a = torch.arange(512.0, device=device).view(16, 32)
    assert_equal(build(kernel)(a), arranged(torch.cat([a[:8], a[8:] + a[:8]]), forward))


@on_both_gpus
def test_copies_products_and_reductions_find_the_elements(device, gpu):
    Square = T.Tensor((64, 64), "float16")

    @T.prim_func
    def kernel(A: Square, B: Square, Sums: T.Tensor((64,), "float32"), C: Square):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            T.annotate_layout({A: as_accumulators_lie, B: lambda i, j: j * 64 + i, C: as_accumulators_lie})
            T.annotate_layout({a: T.Layout(a.shape, lambda i, j: [j, i])})
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.gemm(a, B[k * 32 : k * 32 + 32, :], c)
            T.copy(c, C)
            T.reduce_sum(A, Sums, dim=1)

    a, b = whole_numbers(device, 2, 64, 64, dtype="float16")
    sums, c = build(kernel, gpu, out_idx=[2, 3])(arranged(a, as_accumulators_lie), b.t().contiguous())
    assert_equal(sums, a.sum(1))
    assert_equal(c, arranged(product(a, b), as_accumulators_lie))


def test_symbolic_sizes_are_guarded_at_their_edges_and_must_leave_room(device):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(A: T.Tensor((n, 8), "float32"), B: T.Tensor((n, 8), "float32")):
        with T.Kernel(T.ceildiv(n, 16), threads=32) as b:
            T.annotate_layout({A: lambda i, j: [j, i], B: as_accumulators_lie})
            for i, j in T.Parallel(16, 8):
                B[b * 16 + i, j] = A[b * 16 + i, j] + A[b * 16 + i + 1, j]

    compiled, a = build(kernel), torch.arange(192.0, device=device).view(24, 8)
    wanted = a + torch.cat([a[1:], torch.zeros_like(a[:1])])
    assert_equal(compiled(arranged(a, lambda i, j: [j, i])), arranged(wanted, as_accumulators_lie))
    with pytest.raises(warpweld.UserError, match=r"layout of 'B' .* larger than the tensor"):
        compiled(a[:20])


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (T.Layout((4, 8), lambda i, j: [j, i]), r"has the shape \(4, 4\), but its layout has \(4, 8\)"),
        (lambda i, j: i * 5 + j, "larger than the tensor"),
        (lambda i, j: [i - 1, j], "must start at 0"),
        (lambda i: i, "must take its 2 indices"),
        (lambda i, j: i * j, "use only"),
        (T.layout.make_swizzled_layout(None), "must be a T.Layout"),
    ],
)
def test_a_layout_that_cannot_hold_for_a_parameter_is_an_error(layout, message):
    with pytest.raises(warpweld.UserError, match=message):

        @T.prim_func
        def kernel(A: T.Tensor((4, 4), "float32")):
            with T.Kernel(1):
                T.annotate_layout({A: layout})


def test_a_parameter_whose_offsets_would_wrap_takes_no_layout():
    with pytest.raises(warpweld.UserError, match=r"under 2\^31 elements"):

        @T.prim_func
        def kernel(A: T.Tensor((1 << 16, 1 << 15), "int8")):
            with T.Kernel(1):
                T.annotate_layout({A: lambda i, j: [j, i]})
