"""Generated GEMMs whose groups' ends lie in device memory, as the experts of a mixture need them."""

import functools

import pytest
import torch
import torch.nn.functional as F

import warpweld
from benchmarks import special_products
from benchmarks.workload import Tensors
from harness import BF16, F32, I32, check, check_calls, compile, counted, kernels_of, observe, twins
from random_products import ExactProducts
from test_matmul import GENERATED, check_generated, meta, small
from warpweld._testing import overrides

thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


@pytest.mark.parametrize("plan", [0, 1, 2, 6])
def test_each_group_of_rows_meets_its_own_weights(new, plan):
    def fn(x, experts, ends, shares):
        gate, up = torch._grouped_mm(x, experts.mT, ends).chunk(2, -1)
        return gate.relu() * up * shares

    ends = new.of([0, 3, 3, 200, 333], I32)
    (kernel,) = check_generated(
        fn, small(new, 333, 136), small(new, 5, 144, 136), ends, small(new, 333, 1), plan=plan
    )
    assert kernel.name.startswith("grouped_matmul_pair")


@pytest.mark.parametrize("target", ["few", "sm_80"])
def test_groups_may_cut_k_and_see_nothing_of_their_neighbours(new, target):
    def fn(x, gradient, ends):
        return torch._grouped_mm(x.t(), gradient, ends)

    x, gradient = small(new, 240, 72), small(new, 240, 136)
    x[70], gradient[230:] = torch.nan, torch.inf
    (kernel,) = check_generated(fn, x, gradient, new.of([0, 70, 71, 71, 230], I32), target=target)
    assert kernel.name.startswith("grouped_matmul")


@pytest.mark.parametrize(("target", "plan"), [("few", 0), thorough("few", 3), thorough("sm_80", 0)])
def test_tokens_are_gathered_by_the_products_that_use_them(new, target, plan):
    def fn(x, tokens, experts, gradient, ends):
        gate, up = torch._grouped_mm(x[tokens], experts.mT, ends).chunk(2, -1)
        return (
            gate.relu() * up,
            torch._grouped_mm(gradient.t(), x[-tokens], ends),
            torch._grouped_mm(x[tokens // 2].t(), gradient, ends),
        )

    x, tokens, ends = small(new, 50, 136), new.integers(0, 50, 333), new.of([0, 3, 3, 200, 333], I32)
    args = x, tokens, small(new, 5, 144, 136), small(new, 333, 72), ends
    kernels = check_generated(fn, *args, target=target, plan=plan)
    assert sum(kernel.name.startswith("gather_grouped_matmul") for kernel in kernels) == 3
    assert all(kernel.scheduler == "matmul" or kernel.bytes_moved < x.nbytes for kernel in kernels)


def check_plan_with(words, fn, *args):
    with overrides(device="few"):
        plans = warpweld.explain(fn, *args, options=GENERATED).kernels[-1].plans
    check_generated(fn, *args, plan=next(rank for rank, plan in enumerate(plans) if words in plan))


def test_a_cluster_takes_the_odd_last_rows_of_a_group_side_by_side(new):
    args = small(new, 700, 72), small(new, 3, 72, 520), new.of([300, 320, 700], I32)
    check_plan_with("multicast", torch._grouped_mm, *args)


def test_many_short_tiles_are_each_dealt_once(new):
    ends = (torch.arange(1, 81, device=new.device) * 8).int()
    args = small(new, 640, 128), small(new, 640, 64), ends
    (kernel,) = check_generated(lambda g, x, ends: torch._grouped_mm(g.t(), x, ends), *args)
    assert ".deals = true" in kernel.source


def test_a_cluster_gathers_nothing_for_a_tile_below_the_last_row(new):
    def fn(x, tokens, gradient, ends):
        return torch._grouped_mm(x[tokens].t(), gradient, ends)

    tokens, ends = new.integers(3, 5, 1024), new.of([520, 1024], I32)
    check_plan_with("multicast", fn, small(new, 5, 384), tokens, small(new, 1024, 512), ends)


@pytest.mark.parametrize("cuts_k", [False, thorough(True)])
def test_a_deferred_epilogue_is_finished_where_a_group_has_few_rows(new, cuts_k):
    def fn(x, tokens, other, ends):
        return torch._grouped_mm(*((other.t(), x[tokens]) if cuts_k else (x[tokens], other.mT)), ends)

    x, tokens = small(new, 50, 256 if cuts_k else 640), new.integers(0, 50, 2400)
    other = small(new, 2400, 384) if cuts_k else small(new, 4, 256, 640)
    check_plan_with("deferred", fn, x, tokens, other, new.of([1160, 1160, 1200, 2400], I32))


@pytest.mark.parametrize(
    ("target", "is_coarse"), [("few", False), thorough("few", True), thorough("sm_120", False)]
)
def test_each_group_of_float8_has_its_own_scales(new, target, is_coarse):
    def fn(x, tokens, experts, of_x, of_experts, ends):
        def product(*args):
            return torch._scaled_grouped_mm(*args, ends, out_dtype=BF16, use_fast_accum=is_coarse)

        gate, up = product(x[tokens], experts.mT, of_x[tokens], of_experts).chunk(2, -1)
        return gate.relu() * up, product(experts, x.t(), of_experts, of_x)

    x, experts = (small(new, *shape).to(torch.float8_e4m3fn) for shape in [(208, 272), (4, 96, 272)])
    scales = (2 ** new.integers(-2, 3, *shape, dtype=F32) for shape in [(208,), (4, 96)])
    args = x, new.integers(0, 208, 208), experts, *scales, new.of([16, 16, 160, 208], I32)
    kernels = check_generated(fn, *args, target=target)
    assert any(kernel.name.startswith("gather_grouped_matmul_pair") for kernel in kernels)


@pytest.mark.parametrize("is_coarse", [False, thorough(True)])
def test_groups_of_float8_may_cut_k_anywhere_or_be_a_plain_batch(new, is_coarse):
    def fn(a, b, of_a, of_b, ends):
        product = functools.partial(torch._scaled_grouped_mm, out_dtype=BF16, use_fast_accum=is_coarse)
        batches = a.view(4, 32, 160), b.view(4, 48, 160).mT
        return product(a, b.t(), of_a.flatten(), of_b.flatten(), ends), product(*batches, of_a, of_b)

    a, b = (small(new, rows, 640).to(torch.float8_e4m3fn) for rows in (32, 48))
    a[:, 620:] = torch.nan
    scales = (2 ** new.integers(-2, 3, 4, rows, dtype=F32) for rows in (32, 48))
    check_generated(fn, a, b, *scales, new.of([144, 144, 291, 619], I32))


def test_a_layer_of_experts_stores_no_sorted_tokens_and_needs_no_atomics_for_their_gradient():
    args = [each.requires_grad_() for each in special_products.expert_inputs(Tensors("meta"), 8192)]
    kernels = warpweld.explain(special_products.experts, *args, backward=True, arch="sm_90").kernels
    large = [kernel for kernel in kernels if kernel.bytes_moved > 64 << 20]
    assert [kernel.scheduler for kernel in large].count("matmul") == 6 and len(large) == 9
    assert not any("scatter_sum" in kernel.source or kernel.spill_bytes for kernel in large)


@pytest.mark.thorough
def test_a_layer_of_experts_takes_any_number_of_tokens(new):
    weights = new.normal(16, 64, 32, dtype=BF16) / 6, new.normal(16, 32, 32, dtype=BF16) / 6
    compiled = compile(special_products.experts, True)
    for tokens in (24, 40):
        args = new.normal(tokens, 32, dtype=BF16), *weights, new.normal(tokens, 16)
        with ExactProducts():
            want = observe(special_products.experts, twins(args), backward=True)
        with counted():
            got = observe(compiled, twins(args), backward=True)
        assert all((got[name] - want[name]).norm() <= 0.02 * want[name].norm() for name in want)


@pytest.mark.parametrize(("places", "dynamic"), [(20, False), (200, False), thorough(20, True)])
def test_scatters_by_the_order_of_a_sort_are_lookups(new, places, dynamic):
    def fn(x, keys, rows):
        order = keys.argsort(stable=True)
        picked = x[order // 3] * rows
        unsorted = torch.empty_like(rows).index_copy(0, order, picked)
        near_misses = x.index_add(0, order // 4, picked), x.index_add(0, order[: len(x)] // 3, x)
        return x.index_add(0, order // 3, picked), unsorted, *near_misses

    args = new.normal(places, 24), new.integers(0, 4, 3 * places), new.normal(3 * places, 24)
    check(fn, *args, backward=True, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, thorough(True)])
def test_the_gradients_of_a_weighted_sum_of_unsorted_rows_share_their_loads(new, dynamic):
    def fn(rows, keys, shares):
        unsorted = torch.empty_like(rows).index_copy(0, keys.argsort(stable=True), rows)
        return (unsorted.view(*shares.shape, -1) * shares[..., None]).sum(1)

    args = new.normal(60, 64), new.integers(0, 4, 60), new.normal(20, 3)
    check(fn, *args, backward=True, dynamic=dynamic)
    (sums,) = [
        each
        for each in kernels_of(fn, *args, backward=True)
        if each.backward and each.scheduler == "reduction"
    ]
    assert sums.source.count("checked<") == 1


def test_groups_may_cut_the_columns_or_be_a_plain_batch(new):
    experts = small(new, 3, 24, 40)
    check_generated(torch._grouped_mm, experts, small(new, 56, 40).t(), new.of([8, 8, 56], I32))
    check_generated(torch._grouped_mm, experts, small(new, 3, 40, 16))


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_expert_without_tokens_has_a_gradient_of_zero(new, dynamic):
    def fn(x, experts, counts):
        return F.silu(torch._grouped_mm(x * 0.25, experts.mT, counts.cumsum(0, dtype=I32)))

    calls = [
        (new.normal(sum(counts), 32, dtype=BF16), new.normal(4, 16, 32, dtype=BF16), new.of(counts, I32))
        for counts in ([8, 8, 16, 16], [0, 40, 0, 8], [24 if dynamic else 48, 0, 0, 0])
    ]
    with overrides(device="few"):
        check_calls(fn, calls, compiled=compile(fn, dynamic), backward=True)
        x, experts, counts = calls[0]
        report = warpweld.explain(fn, x.requires_grad_(), experts.requires_grad_(), counts, backward=True)
    assert not report.library_calls


@pytest.mark.parametrize("target", ["few", "sm_80"])
@pytest.mark.parametrize("ends", [[40, 8, 64], [-5, 1 << 30, 7], [-(1 << 31), (1 << 31) - 1, 0]])
def test_wild_ends_touch_nothing_outside_the_tensors(new, target, ends):
    """The emulator checks each access. The rows after the last group are zeros."""

    def fn(x, experts, ends):
        return torch._grouped_mm(x, experts, ends), torch._grouped_mm(x.t(), x, ends)

    with overrides(device=target), counted(launches=2):
        results = compile(fn, **GENERATED)(small(new, 80, 32), small(new, 3, 32, 16), new.of(ends, I32))
    assert all(each.isfinite().all() for each in results)


def test_each_call_deals_all_its_tiles_whatever_the_ends(new):
    def fn(x, tokens, experts, ends):
        return torch._grouped_mm(x[tokens], experts, ends)

    args = small(new, 50, 64), new.integers(0, 50, 704), small(new, 3, 64, 264)
    rows, experts = args[0][args[1]].float(), args[2].float()
    with overrides(device="few"):
        report = warpweld.explain(fn, *args, new.of([0, 0, 0], I32), options=GENERATED)
        assert ".deals = true" in report.kernels[-1].source
        compiled = compile(fn, **GENERATED)
        for ends, clamped in ([400, 8, 640], [400, 400, 640]), ([-5, 1 << 30, 7], [0, 704, 704]):
            wanted = rows.new_zeros(704, 264)
            for expert, begin, end in zip(experts, [0, *clamped], clamped, strict=False):
                wanted[begin:end] = rows[begin:end] @ expert
            assert torch.equal(compiled(*args, new.of(ends, I32)), wanted.to(BF16))


def test_experts_are_generated_by_default_only_with_wgmma():
    args = meta(65536, 2048), meta(128, 1536, 2048), meta(128, 2048, 768), meta(128, dtype=I32)
    report = warpweld.explain(special_products.sorted_experts, *args, arch="sm_90")
    assert len(report.kernels) == 2 and not report.library_calls
    assert not any(kernel.spill_bytes for kernel in report.kernels)
    assert len(warpweld.explain(special_products.sorted_experts, *args, arch="sm_80").library_calls) == 2
