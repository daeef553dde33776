"""What is fused has been shown to be attention, and the search for it disturbs no other program."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import warpweld
from attention_harness import attention_plans, check_attention, operands
from harness import F16, check, check_calls, compile, name_of

aten, thorough = torch.ops.aten, pytest.mark.thorough


def slow(*values):
    return pytest.param(*values, marks=thorough)


def written_out(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


@thorough
def test_the_scale_is_the_programs_own(new):
    def fn(q, k, v, bias):
        return (
            ((q @ k.mT).div(2.5) + bias).softmax(-1) @ v,
            ((q @ k.mT + bias) * -0.3).softmax(-1) @ v,
            torch.sub(bias, q @ k.mT, alpha=0.4).softmax(-1) @ v,
            F.scaled_dot_product_attention(q, k, v, scale=0.9, is_causal=True),
        )

    args = *operands(new, 20, 37, 16), new.normal(20, 37, dtype=F16)
    check_attention(fn, *args)
    assert len(attention_plans(fn, *args)) == 4


@thorough
def test_scales_that_are_tensors_get_their_gradients(new):
    def fn(q, k, v, overall, per_head):
        return (q @ k.mT / overall * per_head).softmax(-1) @ v

    scales = new.of(3.0, F16), new.of([0.5, -1, 1.5], F16).view(3, 1, 1)
    check_attention(fn, *operands(new, 12, 21, 16, batch=2, heads=3), *scales, backward=True, slack=5)


def test_only_a_softmax_over_the_keys_is_fused(new):
    def fn(q, k, v):
        return [F.dropout((q @ k.mT / 4).softmax(axis), 0.3, False) @ v for axis in (0, 1, -2, 3)]

    args = operands(new, 16, size=16, batch=2)
    check(fn, *args, tolerance=3e-2)
    assert len(attention_plans(fn, *args)) == 1


def softmax_with_its_own_mask(q, k, v):
    return torch.masked.softmax(q @ k.mT / 4, -1, mask=q @ v.mT > -3) @ v


def einsum_that_broadcasts_the_keys(q, k, v):
    return torch.einsum("bhid,bhjd->bhij", q / 4, k[..., :1]).softmax(-1) @ v


def einsum_that_broadcasts_the_values(q, k, v):
    return torch.einsum("bhij,bhjd->bhid", (q @ k.mT / 4).softmax(-1), v[:, :, :1])


def einsum_that_sums_nothing(q, k, v):
    return torch.einsum("...,...->...", q, k).softmax(-1) @ v


def einsum_with_a_late_ellipsis(q, k, v):
    return torch.einsum("h...id,h...jd->h...ij", q[0] / 4, k.expand(2, -1, -1, -1)).softmax(-1) @ v


def scale_from_data(q, k, v):
    return (q @ k.mT * q[0, 0, 0, 0].sigmoid().item()).softmax(-1) @ v


@pytest.mark.parametrize(
    "fn",
    [
        softmax_with_its_own_mask,
        einsum_that_broadcasts_the_keys,
        slow(einsum_that_broadcasts_the_values),
        einsum_that_sums_nothing,
        slow(einsum_with_a_late_ellipsis),
        slow(scale_from_data),
    ],
    ids=name_of,
)
def test_a_familiar_name_is_not_enough(new, fn):
    args = operands(new, 16, size=16)
    check(fn, *args, tolerance=3e-2, fallbacks=None)
    assert not attention_plans(fn, *args)


def test_arguments_may_be_given_by_keyword(new):
    def fn(q, k, v):
        weights = torch.softmax(input=torch.matmul(input=q, other=k.mT) / 4, axis=-1)
        return torch.dropout(input=torch.clone(input=weights), p=0.5, train=False).matmul(other=v)

    check_attention(fn, *operands(new, 16, size=16, batch=2))


def under_vmap(q, k, v):
    return torch.vmap(written_out)(q, k, v)


def beside_what_vmap_maps(q, k, v):
    return torch.vmap(lambda x: x * written_out(q, k, v))(q[0, 0, 0, :2])


def under_grad(q, k, v):
    return torch.func.grad(lambda q: written_out(q, k, v).sum())(q)


def in_forward_mode(q, k, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(written_out(forward_ad.make_dual(q, v), k, v)).tangent


@pytest.mark.parametrize(
    ("fn", "backward"),
    [
        (under_vmap, False),
        slow(beside_what_vmap_maps, True),
        slow(under_grad, False),
        slow(in_forward_mode, False),
    ],
    ids=name_of,
)
def test_function_transforms_keep_the_products_and_the_softmax(new, fn, backward):
    check(fn, *operands(new, 16, size=16), backward=backward, tolerance=5e-2, strides=False, fallbacks=None)


def test_attention_after_a_transform_is_fused(new):
    def fn(q, k, v):
        return written_out(torch.vmap(torch.neg)(q), k, v)

    assert attention_plans(fn, *operands(new, 16, size=16, batch=2))


def test_sizes_may_depend_on_data(new):
    def fn(x, k, v, chosen):
        rows = x[chosen]
        repeated = rows[:, :1, None].expand(-1, 1, 2, -1, -1).flatten(1, 2)
        return written_out(rows[:, 0, 0], k, v), F.scaled_dot_product_attention(rows, repeated, repeated)

    x, k, v = (new.normal(*shape, dtype=F16) for shape in ((4, 2, 5, 16), (9, 16), (9, 16)))
    calls = [(x, k, v, new.of(chosen, torch.bool)) for chosen in ([1, 0, 1, 1], [0, 1, 0, 0])]
    check_calls(fn, calls, tolerance=3e-2, strides=False, launches=None, fallbacks=None)


@pytest.mark.parametrize("heads", [slow((8, 4, 2)), (6, 2, 3)], ids=name_of)
def test_keys_and_values_may_have_different_numbers_of_heads(new, heads):
    fn = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    check_attention(fn, *(new.normal(1, count, 9, 16, dtype=F16) for count in heads))


def test_the_math_back_end_is_not_fused(new):
    """People choose it for its float32 weights."""

    def chooses(*qkv):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(*qkv)

    args = operands(new, 16, size=16)
    check(chooses, *args, tolerance=2e-3)
    assert not attention_plans(chooses, *args)
    with sdpa_kernel(SDPBackend.MATH):
        assert not attention_plans(F.scaled_dot_product_attention, *args)


@pytest.mark.gpu
def test_repeated_heads_suit_a_back_end_that_takes_no_groups(new):
    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))

    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        check_attention(attention, *operands(new, 16, size=16, heads=4, key_heads=2))


def saving(op):
    return lambda context, other, *args, **kwargs: other is op


def saving_all(context, op, *args, **kwargs):
    return CheckpointPolicy.PREFER_SAVE


@pytest.mark.parametrize(
    ("attention", "policy", "is_saved"),
    [
        (F.scaled_dot_product_attention, saving(aten._scaled_dot_product_flash_attention.default), True),
        (F.scaled_dot_product_attention, saving(aten.mm.default), False),
        slow(F.scaled_dot_product_attention, saving(aten._scaled_dot_product_cudnn_attention.default), True),
        slow(F.scaled_dot_product_attention, saving_all, True),
        (written_out, saving(aten.bmm.default), True),
        slow(written_out, saving(aten.mm.default), False),
        slow(flex_attention, saving(torch.ops.higher_order.flex_attention), True),
        slow(flex_attention, saving(aten.mm.default), False),
    ],
)
def test_a_selective_checkpoint_saves_the_attention_that_its_policy_names(
    new, trains_anywhere, attention, policy, is_saved
):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)

    def fn(*qkv):
        return checkpoint(lambda *qkv: attention(*qkv).sin(), *qkv, use_reentrant=False, context_fn=contexts)

    args = operands(new, 16, size=16)
    kernels = warpweld.explain(fn, *args, backward=True).kernels
    assert [each.name for each in kernels].count("attention_forward") == (1 if is_saved else 2)
    check_attention(
        fn,
        *args,
        compiled=compile(fn),
        reference=lambda *qkv: written_out(*qkv).sin(),
        backward=True,
        slack=2,
    )


def test_a_graph_with_written_out_attention_is_cached_under_its_own_scores(new):
    def scaled_by(scale):
        return lambda q, k, v: (q @ k.mT * scale).softmax(-1) @ v

    counts, args = torch._dynamo.utils.counters["aot_autograd"], operands(new, 16, size=16, batch=2)
    for scale in (0.25, 1 / math.pi):
        check_attention(scaled_by(scale), *args, compiled=compile(scaled_by(scale)), launches=1)
    before = counts["autograd_cache_hit"]
    check_attention(scaled_by(0.25), *args, compiled=compile(scaled_by(0.25)), launches=1)
    assert counts["autograd_cache_hit"] == before + 1
