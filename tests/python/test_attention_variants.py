"""Attention that is written out by hand, and FlexAttention."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import warpweld
from attention_harness import attention_plans, check_attention, operands
from harness import BF16, F16, F32, check, compile, counted, name_of


def distances(scores):
    queries, keys = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
    return queries[:, None] - keys


def written_out(change):
    def attention(q, k, v, *others):
        return torch.softmax(change(q @ k.transpose(-2, -1) * 0.2, *others), dim=-1) @ v

    return attention


def soft_cap(scores):
    return 2 * torch.tanh(scores / 2)


def alibi(scores):
    slopes = torch.exp2(-2.0 - torch.arange(scores.shape[1], device=scores.device))
    return scores - slopes[:, None, None].to(scores.dtype) * distances(scores).abs()


def two_sided_window(scores):
    return scores.masked_fill(distances(scores).abs() > 50, -math.inf)


def lower_triangle(scores):
    scores.masked_fill_(torch.ones(scores.shape[-2:], device=scores.device).tril() == 0, -math.inf)
    return scores


def added_triangle(scores):
    scores += torch.full(scores.shape[-2:], -math.inf, dtype=scores.dtype, device=scores.device).triu(1)
    return scores


def many_operators(scores):
    return torch.where(scores > 0, torch.sigmoid(scores) * 3, F.leaky_relu(scores).clamp(min=-30))


@pytest.mark.parametrize(
    ("change", "uses"),
    [
        (soft_cap, "inline scores"),
        (alibi, "inline scores"),
        (many_operators, "inline scores"),
        (two_sided_window, "band"),
        (lower_triangle, "band"),
        (added_triangle, "band"),
    ],
    ids=name_of,
)
def test_changes_to_the_scores_are_fused(new, change, uses):
    check_attention(written_out(change), *operands(new, 200), backward=True, uses=uses)


@pytest.mark.thorough
def test_every_operator_that_is_recognised_trains(new):
    def change(x):
        low, one = x.tanh(), torch.ones((), dtype=x.dtype, device=x.device)
        high = low + 2
        parts = [
            *(
                1 - low,
                low / high,
                -low,
                low.abs(),
                high**low,
                low.square(),
                high.sqrt(),
                high.rsqrt(),
                high.reciprocal(),
            ),
            *(
                low.exp(),
                low.exp2(),
                low.expm1(),
                high.log(),
                high.log2(),
                high.log1p(),
                low.sin(),
                low.cos(),
                low.erf(),
            ),
            *(F.relu(x), F.softplus(x), F.silu(x), F.gelu(x), x.clip(-1, 1), x.clamp_min(0), x.clamp_max(0)),
            *(torch.max(x, one), torch.minimum(x, one), x.masked_fill(~(x >= 9) & (x <= -9) | (x == 99), 0)),
        ]
        return sum(parts) / len(parts)

    check_attention(written_out(change), *operands(new, 40), backward=True, slack=2)


def test_written_out_attention_serves_many_lengths(new):
    def attention(q, k, v):
        return two_sided_window(alibi(q @ k.mT / math.sqrt(q.shape[-1]))).softmax(-1) @ v

    compiled = compile(attention, dynamic=True)
    for length in (70, 131):
        check_attention(
            attention, *operands(new, length, heads=3), compiled=compiled, backward=True, launches=4
        )  # One launch copies the result.


def test_a_bias_and_a_temperature_get_their_gradients(new):
    attention = written_out(lambda scores, temperature, bias: scores * temperature + bias)
    check_attention(
        attention,
        *operands(new, 70, 90),
        new.normal(2, 1, 1, dtype=F16),
        new.normal(70, 90, dtype=F16),
        backward=True,
        slack=3,
    )


def test_a_bias_in_float32_keeps_its_precision(new):
    def attention(q, k, v, bias):
        return F.softmax(q @ k.mT / 4 + bias, -1).to(v.dtype) @ v

    check_attention(
        attention, *operands(new, 70, 90), 1000 + new.normal(70, 90, dtype=F32), uses="inline scores"
    )


def test_einsum_on_three_axes(new):
    def attention(q, k, v):
        weights = (torch.einsum("b i d, b j d -> b i j", q, k) * 0.2).softmax(dim=-1)
        return torch.einsum("b i j, b j d -> b i d", F.dropout(weights, 0.5, training=False), v)

    check_attention(
        attention, *(new.normal(3, length, 24, dtype=BF16) for length in (50, 70, 70)), backward=True
    )


@pytest.mark.thorough
@pytest.mark.parametrize("beta", [0, 0.5])
def test_baddbmm_and_a_softmax_cast_like_its_scores(new, beta):
    def attention(q, k, v, bias):
        scores = torch.baddbmm(bias if beta else bias * math.nan, q, k.mT, beta=beta, alpha=0.2)
        return torch.bmm(scores.softmax(-1).type_as(scores), v)

    args = [new.normal(2, 24, size, dtype=F16) for size in (8, 8, 8, 24)]
    check_attention(attention, *args, backward=bool(beta))


def test_a_query_that_sees_nothing_gives_nan_as_softmax_does(new):
    hidden = new.integers(0, 4, 20, 90) == 0
    hidden[3] = True
    (out,) = check_attention(
        written_out(lambda scores, hidden: scores.masked_fill(hidden, -math.inf)),
        *operands(new, 20, 90),
        hidden,
    )
    assert out[:, :, 3].isnan().all()


def returns_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def over_queries(q, k, v):
    return (q @ k.mT).softmax(-2) @ v


def centres_scores(q, k, v):
    scores = q @ k.mT
    return (scores * scores.mean(-1, keepdim=True)).softmax(-1) @ v


def changes_its_queries(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    q.zero_()
    return weights @ v


@pytest.mark.parametrize(
    "fn", [returns_weights, over_queries, centres_scores, changes_its_queries], ids=name_of
)
def test_what_only_looks_like_attention_is_left_as_it_is(new, fn):
    args = operands(new, 20, size=8)
    assert not attention_plans(fn, *args)
    check(fn, *args, tolerance=2e-2)


def as_transformers_writes_it(q, k, v):
    k, v = (x[:, :, None].expand(1, 2, 2, *x.shape[2:]).reshape(q.shape) for x in (k, v))
    scores = torch.matmul(q, k.transpose(2, 3)) * 0.2
    weights = F.softmax(lower_triangle(scores), dim=-1, dtype=torch.promote_types(q.dtype, F32))
    return torch.matmul(F.dropout(weights.to(q.dtype), 0.1, training=False), v)


@pytest.mark.parametrize(
    "wrap", [pytest.param(compile, marks=pytest.mark.thorough), warpweld.jit], ids=["compile", "jit"]
)
def test_written_out_attention_reads_repeated_heads_as_groups(new, wrap):
    fn, args = as_transformers_writes_it, operands(new, 40, size=8, heads=4, key_heads=2)
    check_attention(fn, *args, compiled=wrap(fn), backward=True, launches=4)  # One copies the result.


def weights_without_gradient(q, k, v):
    with torch.no_grad():
        weights = (q @ k.mT).softmax(-1)
    return weights @ v + q + k


def in_a_checkpoint(q, k, v):
    return checkpoint(written_out(soft_cap), q, k, v, use_reentrant=False)


@pytest.mark.parametrize("fn", [returns_weights, weights_without_gradient, in_a_checkpoint], ids=name_of)
@pytest.mark.thorough
def test_jit_keeps_the_meaning_of_attention_that_it_cannot_replace(new, fn):
    check_attention(fn, *operands(new, 20, size=8), compiled=warpweld.jit(fn), backward=True, slack=4)


def dense(score_mod=None, mask_mod=None):
    """What flex_attention means, for functions that also work on whole tensors."""

    def attention(q, k, v, *captures):
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        positions = torch.meshgrid(
            [torch.arange(size, device=q.device) for size in scores.shape], indexing="ij"
        )
        scores = score_mod(scores, *positions, *captures) if score_mod else scores
        scores = scores.masked_fill(~mask_mod(*positions), -math.inf) if mask_mod else scores
        return scores.softmax(-1).nan_to_num() @ v

    return attention


def window(batch, head, query, key):
    return (query >= key) & (query - key < 270)


def capped(score, batch, head, query, key):
    return soft_cap(score)


@pytest.mark.usefixtures("trains_anywhere")
@pytest.mark.parametrize(
    ("block_size", "uses"),
    [(128, "listed blocks"), pytest.param(64, "listed blocks", marks=pytest.mark.thorough), (32, "band")],
)
def test_flex_attention_skips_empty_blocks(new, block_size, uses):
    blocks = create_block_mask(window, None, None, 520, 520, new.device, block_size)

    def attention(q, k, v):
        return flex_attention(q, k, v, capped, blocks, enable_gqa=True)

    args = operands(new, 520, size=16, key_heads=1)
    check_attention(attention, *args, backward=True, reference=dense(capped, window), uses=uses)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_jit_fuses_flex_attention(new):
    args = operands(new, 20)
    check_attention(
        flex_attention, *args, compiled=warpweld.jit(flex_attention), reference=dense(), launches=1
    )


def test_unfused_flex_attention_gives_a_captured_view_its_gradient(new, trains_anywhere):
    def score_mod(score, b, h, query, key, gains):
        return torch.where(seen[key], score * gains[h] + offsets[key], 0)[None].sum(0)

    def attention(q, k, v, gains):
        view = gains.flatten()
        return flex_attention(q, k, v, lambda *each: score_mod(*each, view))

    q, k, v = operands(new, 20, size=16)
    gains = new.normal(1, q.shape[1], dtype=q.dtype).requires_grad_()
    seen, offsets = new.normal(k.shape[2]) > 0, new.normal(k.shape[2])
    (got,) = torch.autograd.grad(compile(attention)(q.requires_grad_(), k, v, gains).sum(), gains)
    scores = torch.where(seen, (q @ k.mT).double() / 4 * gains.double().view(-1, 1, 1) + offsets, 0)
    (wanted,) = torch.autograd.grad((scores.softmax(-1) @ v.double()).sum(), gains)
    torch.testing.assert_close(got, wanted, rtol=0.02, atol=0.05)


def test_a_maximum_of_negated_integers_in_a_score_mod_keeps_the_minus(new):
    """ptxas 13.0 loses it where it fuses two maxima."""

    def score_mod(score, b, h, query, key, ranks):
        return score + torch.maximum(torch.maximum(ranks[query], -ranks[key]), ranks[h]) / 4

    def attention(q, k, v, ranks):
        return flex_attention(q, k, v, lambda *each: score_mod(*each, ranks))

    args = *operands(new, 20, size=8), new.integers(-9, 9, 20, dtype=torch.int32)
    (kernel,) = warpweld.explain(attention, *args).kernels
    assert kernel.source.count("opaque(maximum(") >= 2
    check_attention(attention, *args, reference=dense(score_mod), compiled=compile(attention), launches=1)


def test_flex_attention_serves_many_lengths(new):
    compiled = compile(lambda q, k, v, blocks: flex_attention(q, k, v, capped, blocks), dynamic=True)
    for length in (140, 400):
        call = functools.partial(
            compiled, blocks=create_block_mask(window, None, None, length, length, new.device)
        )
        check_attention(dense(capped, window), *operands(new, length), compiled=call, launches=1)


def test_a_mask_reads_tensors_and_differs_between_batches(new):
    documents = new.integers(0, 100, 2, 300).eq(0).cumsum(1)
    documents[1, 128:256] = -1

    def same_document(batch, head, query, key):
        return (documents[batch, query] == documents[batch, key]) & (documents[batch, query] >= 0)

    blocks = create_block_mask(same_document, 2, None, 300, 300, new.device)
    args = operands(new, 300, batch=2)
    check_attention(
        lambda *qkv: flex_attention(*qkv, block_mask=blocks),
        *args,
        reference=dense(None, same_document),
        launches=1,
    )


@pytest.mark.usefixtures("trains_anywhere")
def test_a_learned_bias_of_distances_gets_its_gradient(new):
    def biased(score, batch, head, query, key, table):
        return score + table[head, query - key + 89]

    def attention(q, k, v, table):
        return flex_attention(q, k, v, lambda *arguments: biased(*arguments, table))

    check_attention(
        attention,
        *operands(new, 70, 90),
        new.normal(2, 160),
        backward=True,
        reference=dense(biased),
        fallbacks=None,
    )


@pytest.mark.usefixtures("trains_anywhere")
def test_the_log_sum_exp_has_a_gradient(new):
    def attention(q, k, v):
        out, more = flex_attention(q, k, v, return_aux=AuxRequest(lse=True))
        return out, more.lse

    def reference(q, k, v):
        return dense()(q, k, v), (q @ k.mT / math.sqrt(32)).logsumexp(-1)

    check_attention(attention, *operands(new, 70, 90), backward=True, reference=reference)


def test_the_log_sum_exp_has_the_accuracy_of_float32_with_narrow_values(new):
    """These leave room to total the weights by the product, but only once they are rounded."""
    q, k, v = operands(new, 20, size=16, dtype=BF16)
    with counted():
        _, more = compile(flex_attention)(q, k, v, return_aux=AuxRequest(lse=True))
    assert (more.lse - (q.double() @ k.double().mT / 4).logsumexp(-1)).abs().max() < 1e-5


@pytest.mark.thorough
@pytest.mark.usefixtures("trains_anywhere")
def test_scores_may_grow_huge_just_past_the_last_tile(new):
    def causal(batch, head, query, key):
        return query >= key

    def steep(score, batch, head, query, key):
        return score + (query - key) * 0.75

    blocks = create_block_mask(causal, None, None, 129, 129, new.device)
    args = operands(new, 129, size=16, heads=1)
    check_attention(
        lambda *qkv: flex_attention(*qkv, steep, blocks),
        *args,
        backward=True,
        reference=dense(steep, causal),
        slack=2,
    )


def slopes_of(heads):
    return lambda score, b, h, query, key: score + (key - query) * torch.exp2(-((h + 1) * 8.0 / heads))


def arithmetic_on(n):
    def score_mod(score, b, h, query, key):
        score = torch.mul(score, other=n) / math.sqrt(n) + key % n + n // (h + 1) + (key - query).clamp(-n, n)
        return torch.where((key - query).abs() < n, score, -math.inf)

    return score_mod


@pytest.mark.parametrize(
    "make", [slopes_of, pytest.param(arithmetic_on, marks=pytest.mark.thorough)], ids=name_of
)
def test_a_score_mod_may_capture_an_integer_that_changes(new, make):
    compiled, args = compile(flex_attention), operands(new, 20, size=8)
    for number in (2, 3, 5):
        call = functools.partial(compiled, score_mod=make(number))
        check_attention(dense(make(number)), *args, compiled=call, launches=1)


@pytest.mark.emulator
def test_an_index_from_a_tensor_is_checked(new):
    def bucketed(score, batch, head, query, key, buckets, table):
        return score + table[buckets[key]]

    def attention(q, k, v, buckets, table):
        return flex_attention(q, k, v, lambda *arguments: bucketed(*arguments, buckets, table))

    args = *operands(new, 70, 90), new.integers(-5, 5, 90), new.normal(5)
    check_attention(attention, *args, reference=dense(bucketed))
    args[3][77] = 5
    with pytest.raises(IndexError):
        compile(attention)(*args)


@pytest.mark.gpu
def test_the_greatest_scores_are_left_to_pytorch(new):
    def attention(q, k, v):
        return flex_attention(q, k, v, return_aux=AuxRequest(max_scores=True))[1].max_scores

    args = operands(new, 20)
    assert any("max_scores" in each.reason for each in warpweld.explain(attention, *args).fallbacks)
    with counted(launches=None, fallbacks=True):
        torch.testing.assert_close(compile(attention)(*args), attention(*args))


@pytest.mark.thorough
@pytest.mark.usefixtures("trains_anywhere")
@pytest.mark.filterwarnings("ignore::warpweld.FaultWarning")
def test_a_backward_pass_in_aten_follows_the_lists_of_blocks(new, break_backward):
    def causal(batch, head, query, key):
        return key <= query

    break_backward()
    blocks = create_block_mask(causal, None, None, 150, 150, new.device, 64)
    fast = compile(lambda *qkv: flex_attention(*qkv, capped, blocks))
    args = operands(new, 150, size=16, heads=1)
    check_attention(dense(capped, causal), *args, backward=True, compiled=fast, launches=1, fallbacks=True)
