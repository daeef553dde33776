"""Fusing attention moves reads and changes what is saved, and no program may notice."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import warpweld
from attention_harness import attention_plans, operands
from harness import check, compile, kernels_of, name_of

thorough = pytest.mark.thorough


def weights_of(q, k):
    return (q @ k.mT * 0.2).softmax(-1)


@pytest.mark.parametrize(
    "write",
    [
        nn.LeakyReLU(inplace=True),
        lambda k: F.batch_norm(k[0, 0] * 2, k[0, 0, 0], k[0, 0, 1], training=True)[:1] + k,
        pytest.param(lambda k: F.dropout(k, 1.0, True, True), marks=thorough),
        pytest.param(
            lambda k: F.embedding(torch.arange(16, device=k.device), k[0, 0], None, 1.0), marks=thorough
        ),
        pytest.param(nn.ELU(inplace=True), marks=thorough),
        pytest.param(nn.ReLU6(inplace=True), marks=thorough),
        pytest.param(nn.Hardswish(inplace=True), marks=thorough),
    ],
)
def test_no_read_is_moved_past_a_write(new, write):
    def fn(q, k):
        return weights_of(q, k) @ write(k)

    check(fn, *operands(new, 16, size=8, heads=1)[:2], tolerance=2e-2, fallbacks=None)


def test_heads_are_repeated_before_a_write_to_their_source(new):
    def fn(q, k, v):
        repeated = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        written = F.leaky_relu(v, 0.1, True)
        return F.scaled_dot_product_attention(q, *repeated) + written

    check(fn, *operands(new, 16, size=8, key_heads=1), tolerance=2e-2)


@thorough
def test_harmless_operators_may_lie_between_the_products(new):
    def fn(q, k, v, table):
        scores = q @ k.mT
        places = torch.arange(q.shape[2], device=q.device)
        bias = F.embedding((places[:, None] - places).abs(), table).permute(2, 0, 1)
        return (scores + bias).softmax(-1) @ F.leaky_relu(v, 0.1, False)

    q, k, v = operands(new, 16, size=8)
    assert attention_plans(fn, q, k, v, new.normal(16, 2, dtype=q.dtype))


def written_out(q, k, v):
    return weights_of(q, k) @ v


def on_three_axes(q, k, v):
    return F.scaled_dot_product_attention(q[0], k[0], v[0])


@pytest.mark.parametrize(
    ("attention", "wrap"),
    [
        (written_out, warpweld.jit),
        pytest.param(written_out, compile, marks=thorough),
        pytest.param(on_three_axes, compile, marks=thorough),
        pytest.param(on_three_axes, warpweld.jit, marks=thorough),
    ],
    ids=name_of,
)
def test_the_result_may_be_updated_in_training(new, attention, wrap):
    def updated(attention):
        return lambda q, k, v: attention(q, k, v).mul_(3).add_(q[0])

    for compiled in (wrap(updated(attention)), updated(wrap(attention))):
        args = operands(new, 16, size=8)
        check(updated(attention), *args, compiled=compiled, backward=True, tolerance=5e-2)


def test_a_result_that_stays_in_the_graph_is_not_copied(new):
    def fn(q, k, v, weight):
        return written_out(q, k, v).view(32, 8) @ weight

    q, k, v = operands(new, 16, size=8)
    kernels = kernels_of(fn, q, k, v, new.normal(8, 8, dtype=q.dtype), backward=True)
    assert {kernel.scheduler for kernel in kernels} - {"matmul"} == {"attention"}


def hooks_before(q, k, v):
    weights = weights_of(q, k)
    weights.register_hook(torch.neg)
    return weights @ v


def hooks_after(q, k, v):
    out = (weights := weights_of(q, k)) @ v
    weights.register_hook(torch.neg)
    return out


def hooks_repeated_keys(q, k, v):
    k, v = (x[:, :1].repeat_interleave(2, 1) for x in (k, v))
    out = F.scaled_dot_product_attention(q, k, v)
    k.register_hook(torch.neg)
    return out


def asks_for_a_gradient(q, k, v):
    out = (weights := weights_of(q, k)) @ v
    return out + torch.autograd.grad(out.sum(), weights, retain_graph=True)[0][..., :1]


@pytest.mark.parametrize(
    "fn",
    [
        hooks_after,
        *(
            pytest.param(fn, marks=thorough)
            for fn in (hooks_before, hooks_repeated_keys, asks_for_a_gradient)
        ),
    ],
    ids=name_of,
)
def test_jit_keeps_the_gradients_that_a_function_looks_at(new, fn):
    check(fn, *operands(new, 16, size=8), compiled=warpweld.jit(fn), backward=True, tolerance=5e-2)
