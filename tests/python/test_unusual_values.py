"""Graphs whose values are not all plain tensors: jagged ones, subclasses, undefined ones, and ATen's own bookkeeping."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

import warpweld
from harness import BF16, I64, assert_same, check, compile, counted

JAGGED = {
    "elementwise": lambda x, w: x.sin() * 2,
    "layers": lambda x, w: F.layer_norm(F.linear(x, w).relu(), (4,)),
}


@pytest.mark.parametrize(
    ("name", "backward", "dynamic"),
    [("elementwise", False, None), ("layers", True, True)],
)
def test_a_jagged_tensor_is_an_argument_and_a_result(new, name, backward, dynamic):
    def observe(fn, values, weight, offsets):
        values, weight = (each.clone().requires_grad_(backward) for each in (values, weight))
        x = torch.nested.nested_tensor_from_jagged(values, offsets)
        result = fn(x, weight)
        assert result.shape[1] == x.shape[1]
        gradients = torch.autograd.grad(result.values().sin().sum(), (values, weight)) if backward else ()
        return result.values(), *gradients

    fast = compile(JAGGED[name], dynamic)
    for offsets in ([0, 3, 8], [0, 2, 2, 11]):
        args = new.normal(offsets[-1], 8), new.normal(4, 8), new.of(offsets, I64)
        with counted():
            seen = observe(fast, *args)
        for got, want in zip(seen, observe(JAGGED[name], *args), strict=True):
            assert_same(got, want, tolerance=1e-3)


class Boxed(torch.Tensor):
    """Like a DTensor, it holds one tensor, so a graph takes as many with it as without."""

    @staticmethod
    def __new__(cls, content):
        layout = {"strides": content.stride(), "dtype": content.dtype, "device": content.device}
        return torch.Tensor._make_wrapper_subclass(cls, content.shape, **layout)

    def __init__(self, content):
        self.content = content

    def __repr__(self):
        return f"Boxed({self.content})"

    def __tensor_flatten__(self):
        return ["content"], None

    @staticmethod
    def __tensor_unflatten__(parts, *unused):
        return Boxed(parts["content"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = pytree.tree_map_only(Boxed, lambda x: x.content, (args, kwargs or {}))
        return pytree.tree_map_only(torch.Tensor, Boxed, op(*args, **kwargs))


@pytest.mark.parametrize("is_argument", [True, False])
def test_a_subclass_around_one_tensor_is_an_argument_or_a_result(new, is_argument):
    x = new.whole(5)
    fast = compile(lambda x: (x if is_argument else Boxed(x + 0)) * 2)
    with counted(launches=1):
        result = fast(Boxed(x) if is_argument else x)
    assert type(result) is Boxed and torch.equal(result.content, x * 2)


def test_a_result_that_was_not_asked_for_stays_undefined(new):
    weights = new.normal(48, 16), new.normal(48), new.normal(16, 16), new.normal(16)

    def fn(x):
        y, attention = torch._native_multi_head_attention(x, x, x, 16, 2, *weights, None, False)
        return y + 1, attention

    x = new.normal(2, 5, 16)
    with counted(launches=1, fallbacks=1):
        got, attention = compile(fn)(x)
    assert_same(got, fn(x)[0])
    assert attention is None


@pytest.mark.parametrize("trains", [False, True])
def test_an_lstm_that_dynamo_is_allowed_to_trace(new, trains):
    lstm, x = nn.LSTM(4, 5, device=new.device), new.normal(2, 3, 4)

    def observe(run):
        y = run(x)
        return y, *(torch.autograd.grad(y.sum(), [*lstm.parameters()]) if trains else ())

    def fn(x):
        return lstm(x)[0] + 1

    with torch._dynamo.config.patch(allow_rnn=True), torch.set_grad_enabled(trains), counted(fallbacks=None):
        for got, want in zip(observe(compile(fn)), observe(fn), strict=True):
            assert_same(got, want, tolerance=1e-2)  # cuDNN uses TF32.


def test_a_saved_workspace_may_have_another_size_than_was_traced(new):
    def fn(table, ids, starts):
        return F.embedding_bag(ids, table * 2, starts, scale_grad_by_freq=True, mode="sum") + 1

    args = new.normal(9, 4, dtype=BF16), new.of([1, 2, 3, 4], I64), new.of([0, 2, 4], I64)
    check(fn, *args, backward=True, fallbacks=2)


@pytest.mark.parametrize("backward", [False, True])
def test_an_operator_with_effects_passes_its_token_on(new, capfd, backward):
    def fn(x):
        torch.ops.aten._print("once")
        return x.sin()

    check(fn, new.normal(5), backward=backward, fallbacks=None)
    assert capfd.readouterr().out == "once\n" * 2


def test_an_undefined_result_that_a_kernel_reads_is_named(new):
    with torch.library._scoped_library("unusual", "DEF") as library:
        library.define("pair(Tensor x) -> (Tensor, Tensor)")
        library.impl("pair", lambda x: (x + 1, None), "CompositeExplicitAutograd")
        torch.library.register_fake("unusual::pair", lambda x: (x + 1, x + 1), lib=library)
        with pytest.raises(
            warpweld.UserError, match="returned None where its fake implementation gave a tensor"
        ):
            compile(lambda x: torch.ops.unusual.pair(x)[1] * 2)(new.normal(3))
