"""A mask that replaces scores lets nothing of them through, in either pass."""

import math

import pytest
import torch
import torch.nn.functional as F

from attention_harness import (
    LIMITS,
    attention_plans,
    in_float64,
    operands,
    relative_error,
    results_and_gradients,
)
from harness import F16, F32, check_calls, compile, counted, kernels_of, name_of, twins

thorough = pytest.mark.thorough


def masked_by(fill):
    def attention(q, k, v, hidden):
        return (q @ k.mT / 4).masked_fill(hidden, fill).softmax(-1) @ v

    return attention


def from_the_diagonal(q, k, v):
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu()
    return masked_by(-math.inf)(q, k, v, hidden)


def padded(new):
    hidden = new.integers(0, 3, 1, 1, 1, 48) == 0
    return *operands(new, 5, 48, 16), hidden.expand(1, 1, 5, 48).clone()


@pytest.mark.parametrize("fill", [-math.inf, -1e4])
def test_garbage_in_hidden_keys_does_not_reach_the_result(new, fill):
    q, k, v, hidden = padded(new)
    keys = [k.masked_fill(hidden[:, :, :1].mT, garbage) for garbage in (0, 3e4, math.inf, math.nan)]
    check_calls(masked_by(fill), [(q, each, v, hidden) for each in keys], tolerance=3e-2)
    assert attention_plans(masked_by(fill), q, k, v, hidden)


@pytest.mark.parametrize("fill", [-math.inf, pytest.param(-1e4, marks=thorough)])
@pytest.mark.parametrize("spoilt", ["k", "v"])
def test_hidden_keys_get_no_gradient_whatever_is_nan(new, fill, spoilt):
    _, k, v, hidden = args = padded(new)
    unseen = hidden[:, :, :1].mT
    {"k": k, "v": v}[spoilt].masked_fill_(unseen, math.nan)
    with counted():
        seen = results_and_gradients(compile(masked_by(fill)), twins(args), backward=True)
    assert max(map(relative_error, seen, in_float64(masked_by(fill), args, backward=True))) < LIMITS[F16]
    assert not seen[2].masked_select(unseen).any()


def with_a_masked_bias(q, k, v, bias, hidden):
    return (q @ k.mT / 4 + bias.masked_fill(hidden, -math.inf)).softmax(-1).to(v.dtype) @ v


@pytest.mark.parametrize("dtype", [F16, F32], ids=name_of)
def test_a_mask_hides_the_garbage_in_a_bias(new, dtype):
    """In the operands' dtype the bias shares a tile with the mask. In another it is added apart."""
    q, k, v, hidden = padded(new)
    bias = new.normal(1, 1, 5, 48, dtype=dtype).masked_fill(hidden, math.nan)
    check_calls(with_a_masked_bias, [(q, k, v, bias, hidden)], tolerance=3e-2)
    assert attention_plans(with_a_masked_bias, q, k, v, bias, hidden)


@pytest.mark.host
def test_masks_that_are_added_pay_nothing_for_replacing(new):
    def fn(q, k, v, bias, hidden):
        masks = ~hidden, bias.masked_fill(hidden, -math.inf)
        causal = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return causal, *(F.scaled_dot_product_attention(q, k, v, mask) for mask in masks)

    q, k, v, hidden = padded(new)
    kernels = kernels_of(fn, q, k, v, new.normal(1, 1, 5, 48, dtype=F16), hidden)
    sources = [kernel.source for kernel in kernels if kernel.scheduler == "attention"]
    assert len(sources) == 3 and not any("_replace" in source for source in sources)


def from_the_diagonal_capped(q, k, v):
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu()
    return (q @ k.mT / 4).tanh().masked_fill(hidden, -math.inf).softmax(-1) @ v


@pytest.mark.parametrize(
    "attention", [from_the_diagonal, pytest.param(from_the_diagonal_capped, marks=thorough)], ids=name_of
)
def test_a_query_that_sees_nothing_gives_queries_and_keys_no_gradient(new, attention):
    """Its result is NaN. So is all of eager's gradient of the values, where the kernels leave that query out."""

    def fn(q, k, v):
        return attention(q, k, v).nan_to_num()

    args = operands(new, 6, size=8)
    with counted():
        *seen, of_values = results_and_gradients(compile(fn), twins(args), backward=True)
    assert max(map(relative_error, seen, in_float64(fn, args, backward=True))) < 2 * LIMITS[F16]
    assert of_values.isfinite().all()
