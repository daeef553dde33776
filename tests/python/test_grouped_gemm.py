"""Generated GEMMs whose groups' ends lie in device memory, as the experts of a mixture need them."""

import pytest
import torch
import torch.nn.functional as F

import warpweld
from benchmarks import special_products
from harness import BF16, I32, check_calls, compile, counted
from test_matmul import GENERATED, check_generated, meta, small
from warpweld._testing import overrides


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


def test_experts_are_generated_by_default_only_with_wgmma():
    args = meta(65536, 2048), meta(128, 1536, 2048), meta(128, 2048, 768), meta(128, dtype=I32)
    report = warpweld.explain(special_products.sorted_experts, *args, arch="sm_90")
    assert len(report.kernels) == 2 and not report.library_calls
    assert not any(kernel.spill_bytes for kernel in report.kernels)
    assert len(warpweld.explain(special_products.sorted_experts, *args, arch="sm_80").library_calls) == 2
