"""Results that a loss does not depend on."""

import pytest
import torch

from harness import assert_same, compile, counted, largest_allocation
from warpweld.frontend import absent_gradients


@pytest.fixture(autouse=True)
def small_counts_as_huge(monkeypatch):
    monkeypatch.setattr(absent_gradients, "LEAST_SPARED_BYTES", 1 << 12)


def spread(x, y):
    wide = (x[:, None] * y).sin()
    return wide.sum(), wide, y.cos(), (wide * 2).t(), x


USES = {
    "loss": lambda results: results[0],
    "wide": lambda results: results[1].square().sum(),
    "narrow": lambda results: results[2].sum() + results[0],
    "transposed": lambda results: results[3][1].sum() + results[4].sum(),
    "all": lambda results: sum(each.sum() for each in results),
}


@pytest.mark.parametrize("dynamic", [False, True])
def test_any_results_may_go_unused(new, dynamic):
    compiled = compile(spread, dynamic)
    for rows in (40, 56)[: 1 + dynamic]:
        leaves = new.normal(rows).requires_grad_(), new.normal(48).requires_grad_()
        with counted():
            results = compiled(*leaves)
            for use in USES.values():
                got = torch.autograd.grad(use(results), leaves, retain_graph=True)
                for own, wanted in zip(got, torch.autograd.grad(use(spread(*leaves)), leaves), strict=True):
                    assert_same(own, wanted, tolerance=1e-4)


def test_no_zeros_are_stored_for_a_huge_unused_result(new):
    x, y = new.normal(64).requires_grad_(), new.normal(64)
    loss, wide = compile(lambda x, y: spread(x, y)[:2])(x, y)
    assert 0 < largest_allocation(loss.backward) < wide.nbytes


def test_an_earlier_graph_of_another_backend_keeps_its_zeros(new):
    def step(first, second):
        passed, _ = first(x)
        return torch.autograd.grad(second(passed, y)[0].sum(), x)[0]

    def first(x):
        return x.exp(), x.sin()

    def second(x, y):
        return x.contiguous(), *spread(x, y)[:2]

    x, y = new.normal(64).requires_grad_(), new.normal(64)
    assert_same(step(torch.compile(first, backend="aot_eager"), compile(second)), step(first, second))


@pytest.mark.parametrize(
    "compiler", [torch.compile(backend="eager"), lambda graph: graph], ids=["traced", "as_is"]
)
@pytest.mark.parametrize("earlier_passes", [0, 1])
def test_compiled_autograd_gets_its_zeros(new, compiler, earlier_passes):
    x, y = new.normal(64).requires_grad_(), new.normal(64)
    loss = compile(lambda x, y: spread(x, y)[:2])(x, y)[0]
    for _ in range(earlier_passes):
        torch.autograd.grad(loss, x, retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(compiler):
        loss.backward()
    assert_same(x.grad, torch.autograd.grad(spread(x, y)[0], x)[0], tolerance=1e-4)
