"""Attention reads only the keys that count, where they lie: lengths in tensors, page tables and 8-bit caches."""

import math

import pytest
import torch
import torch.nn.functional as F

import warpweld
from attention_harness import LIMITS, attention_plans, relative_error
from harness import ARCHITECTURES, BF16, F16, I32, I64, compile, counted, name_of
from warpweld._testing import overrides

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def attend(q, k, v, seen=None):
    """In eager it is the reference, in float64."""
    if not torch.compiler.is_compiling():
        q, k, v = q.double(), k.double(), v.double()
    return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)


def below(lengths, k):
    return torch.arange(k.shape[2], device=k.device) < lengths[:, None, None, None]


def by_length(q, k, v, lengths):
    return attend(q, k, v, below(lengths, k))


def paged(q, keys, values, pages, lengths):
    k, v = (x[pages].flatten(1, 2).transpose(1, 2).to(q.dtype) for x in (keys, values))
    return by_length(q, k, v, lengths)


def check_reads(fn, args, spoilt=None, *, uses, launches=True, compiled=None):
    """`spoilt` are the same arguments with garbage where nothing may be read. A NaN value would show: 0 x NaN is NaN."""
    __tracebackhide__ = True
    if compiled is None:
        plans = attention_plans(fn, *args)
        assert plans
        assert all(phrase in plans[0] for phrase in uses), plans
    with counted(launches):
        got = (compiled or compile(fn))(*spoilt or args)
    assert relative_error(got, fn(*args)) < LIMITS[got.dtype]
    return got


def plan_with(teams, fn, args, target=None):
    with overrides(device=target):
        plans = warpweld.explain(fn, *args).kernels[-1].plans
    return next(i for i, plan in enumerate(plans) if ("teams" in plan) == teams)


def cache(new, batch, keys, size=32, *, heads=4, key_heads=2, queries=1, dtype=F16):
    shapes = (heads, queries), (key_heads, keys), (key_heads, keys)
    return [new.normal(batch, *shape, size, dtype=dtype) for shape in shapes]


def with_nan(q, k, v, seen, last):
    hidden = ~seen.any(2, keepdim=True).mT
    return q, k.masked_fill(hidden, math.nan), v.masked_fill(hidden, math.nan), last


def page_pool(new, lengths, page, per_sequence, size=32, dtype=F16, stored=None):
    """The arguments of `paged`, and the same with NaN in each unused place and no page past a sequence's end."""
    batch = len(lengths)
    q, lengths = new.normal(batch, 4, 1, size, dtype=dtype), new.of(lengths, I64)
    pool = [new.normal(batch * per_sequence, page, 2, size).to(stored or dtype) for _ in "kv"]
    pages = new.normal(batch * per_sequence).argsort().view(batch, per_sequence)
    is_used = torch.arange(per_sequence * page, device=q.device).view(-1, page) < lengths[:, None, None]
    is_free = torch.empty_like(is_used.flatten(0, 1)).index_put_((pages,), ~is_used)[..., None, None]
    spoilt = [x.float().masked_fill(is_free, math.nan).to(x.dtype) for x in pool]
    is_listed = is_used.any(2).index_fill(1, new.of([0], I64), True)
    return (q, *pool, pages, lengths), (q, *spoilt, pages.masked_fill(~is_listed, 1 << 40), lengths)


@pytest.mark.parametrize("in_teams", [True, False], ids=["teams", "shares"])
@pytest.mark.parametrize("target", [slow(None), slow("sm_86"), "few"])
def test_each_sequence_is_read_up_to_its_length(new, target, in_teams):
    q, k, v = cache(new, 6, 520)
    lengths = new.of([300, 0, 1, 520, 17, 16], I32)
    with overrides(device=target, plan=plan_with(in_teams, by_length, (q, k, v, lengths), target)):
        spoilt = with_nan(q, k, v, below(lengths, k), lengths)
        got = check_reads(
            by_length, (q, k, v, lengths), spoilt, uses=["decoding", "key ranges"], launches=3 - in_teams
        )
    assert not got[1].any()


def test_a_boolean_mask_is_read_from_its_first_key_to_its_last(new):
    """As a batch that is padded on the left has it in a static cache, here with three tokens at a time."""
    q, k, v = cache(new, 2, 512, 40, queries=3, dtype=BF16)
    key, query = torch.arange(512, device=q.device), torch.arange(3, device=q.device)[:, None]
    seen = (key >= new.of([37, 0], I64).view(2, 1, 1, 1)) & (key <= 150 + query) & (key % 7 != query)
    check_reads(attend, (q, k, v, seen), with_nan(q, k, v, seen, seen), uses=["decoding", "key ranges"])


@pytest.mark.parametrize("target", [None, slow("sm_86")])
def test_many_queries_skip_the_tiles_that_they_do_not_see(new, target):
    def fn(q, k, v, positions):
        return attend(q, k, v, torch.arange(k.shape[2], device=q.device) <= positions[:, None])

    q, k, v = cache(new, 1, 1024, heads=1, key_heads=1, queries=150)
    positions = torch.arange(100, 250, device=q.device)
    spoilt = v.clone()
    spoilt[:, :, 512:] = math.nan
    with overrides(device=target):
        check_reads(fn, (q, k, v, positions), (q, k, spoilt, positions), uses=["tiles", "key ranges"])


@pytest.mark.parametrize(
    ("page", "size", "dtype", "stored"),
    [
        (16, 64, BF16, None),
        (5, 48, BF16, E4M3),
        slow(1, 24, F16, None),
        slow(16, 128, F16, E5M2),
        slow(32, 256, BF16, E5M2),
        slow(8, 256, F16, None),
    ],
    ids=name_of,
)
@pytest.mark.parametrize("in_teams", [True, False], ids=["teams", "shares"])
def test_pages_are_read_where_they_lie(new, page, size, dtype, stored, in_teams):
    args, spoilt = page_pool(new, [75, 0, 160, 3], page, 160 // page, size, dtype, stored)
    with overrides(plan=plan_with(in_teams, paged, args)):
        check_reads(
            paged, args, spoilt, uses=["gathered cache", "8-bit" if stored else ""], launches=3 - in_teams
        )


def test_a_page_out_of_range_is_an_error_and_a_negative_one_counts_from_the_end(new):
    (q, keys, values, pages, lengths), _ = page_pool(new, [75, 0, 160, 3], 16, 10, 64, BF16)
    if q.is_cuda:
        pytest.skip("an assertion would end the GPU's context")
    compiled = compile(paged)
    check_reads(paged, (q, keys, values, pages - len(keys), lengths), uses=(), compiled=compiled)
    pages[2, 9] = len(keys)
    with pytest.raises(IndexError):
        compiled(q, keys, values, pages, lengths)


@pytest.mark.parametrize("target", [None, slow("sm_80")])
def test_an_8_bit_cache_is_scaled_and_rounded_as_in_eager(new, target):
    def fn(q, k, v, key_scale, value_scales):
        return attend(q, k.to(q.dtype) * key_scale, (v.float() * value_scales).to(q.dtype))

    q, k, v = cache(new, 2, 70, heads=10, key_heads=1, queries=2)
    args = q, (k * 50).to(E4M3), v.to(E5M2), new.of(0.0213), new.normal(2, 1, 70, 1).exp()
    with overrides(device=target):
        check_reads(fn, args, uses=["8-bit cache"])


def test_a_token_is_written_and_then_attended_to(new):
    def step(q, keys, values, pages, lengths, token):
        where = pages.gather(1, lengths[:, None] // 16)[:, 0], lengths % 16
        keys[where], values[where] = token.to(E4M3), (token * 2).to(E4M3)
        return paged(q, keys, values, pages, lengths + 1)

    args, spoilt = page_pool(new, [31, 0, 16], 16, 2, stored=E4M3)
    token = new.normal(3, 2, 32)
    check_reads(step, (*args, token), (*spoilt[:3], *args[3:], token), uses=["gathered cache", "8-bit"])


def test_one_program_serves_any_batch_and_capacity(new):
    compiled = compile(paged, dynamic=True)
    for lengths, per_sequence in ([40, 7, 33], 5), ([n * 7 % 48 for n in range(70)], 3):
        with overrides(device="few"):
            check_reads(paged, *page_pool(new, lengths, 16, per_sequence), uses=(), compiled=compiled)


def test_hidden_scores_never_show_and_a_blind_query_is_nan_as_written_out(new):
    def fn(q, k, v, seen):
        return (q @ k.mT / 8).masked_fill(~seen, -math.inf).softmax(-1) @ v

    q, k, v = cache(new, 2, 512, heads=1, key_heads=1)
    seen = (new.normal(2, 1, 1, 512) > 0) & below(new.of([90, 0], I64), k)
    garbage = new.of([math.nan, math.inf, -math.inf, 6e4]).repeat(128)[:, None].to(k.dtype)
    assert "decoding" in attention_plans(fn, q, k, v, seen)[0]
    got = compile(fn)(q, torch.where(seen.mT, k, garbage), v, seen)
    assert relative_error(got, fn(q.double(), k.double(), v.double(), seen)) < LIMITS[F16]
    assert got[1].isnan().all()


def test_layers_share_the_ranges_of_their_mask(new):
    def fn(q, k, v, lengths):
        return by_length(by_length(q, k, v, lengths), v, k, lengths)

    q, k, v = (x.to("meta") for x in cache(new, 2, 512))
    kernels = warpweld.explain(fn, q, k, v, torch.empty(2, dtype=I64, device="meta")).kernels
    assert [kernel.scheduler for kernel in kernels] == ["reduction", "attention", "attention"]


@pytest.mark.host
@pytest.mark.parametrize(
    ("keys", "queries", "trains"), [(128, 1, False), slow(512, 512, False), slow(2048, 1, True)]
)
def test_short_sequences_and_training_are_not_worth_ranges(new, keys, queries, trains):
    args = [x.to("meta") for x in (*cache(new, 2, keys, queries=queries), new.of([1, 2], I64))]
    plans = attention_plans(by_length, *args, backward=trains)
    assert plans
    assert not any("key ranges" in plan or "decoding" in plan for plan in plans)


@pytest.mark.host
@pytest.mark.parametrize("stored", [BF16, slow(E4M3)], ids=name_of)
@pytest.mark.parametrize("arch", [each if each == "sm_90" else slow(each) for each in ARCHITECTURES])
def test_a_serving_sized_cache_takes_one_wave_without_spills(arch, stored):
    shapes = (32, 32, 1, 128), (8192, 16, 8, 128), (8192, 16, 8, 128), (32, 256), (32,)
    args = [
        torch.empty(shape, dtype=dtype, device="meta")
        for shape, dtype in zip(shapes, (BF16, stored, stored, I64, I64), strict=True)
    ]
    _, decoding, merge = warpweld.explain(paged, *args, arch=arch).kernels
    assert decoding.plan == decoding.plans[0]
    assert not decoding.spill_bytes + decoding.stack_bytes + merge.stack_bytes
    assert 82 <= decoding.blocks <= 2 * 170


@pytest.mark.host
@pytest.mark.parametrize(
    ("batch", "keys", "lengths", "team"),
    [
        (1, 4096, 1, 64),
        (8, 1024, 8, None),
        (32, 1024, 32, 8),
        (32, 8192, 1, 8),
        (32, 2048, 32, None),
        (1, 65536, 1, None),
    ],
)
def test_teams_merge_their_own_results_unless_one_could_be_left_with_a_long_sequence(
    batch, keys, lengths, team
):
    q, k = (torch.empty(batch, *shape, 64, dtype=BF16, device="meta") for shape in ((32, 1), (8, keys)))
    args = q, k, k.clone(), torch.empty(lengths, dtype=I64, device="meta")
    last = warpweld.explain(by_length, *args, arch="sm_90").kernels[-1]
    assert last.name == ("attention_decoding" if team else "attention_merge")
    assert (f"teams of {team} warps" if team else "stages, key ranges") in last.plan


@pytest.mark.host
@pytest.mark.parametrize(
    "fn", [by_length, lambda q, k, v, lengths: attend(q, k, v)], ids=["ranges", "splits"]
)
def test_a_merge_starts_while_its_predecessor_runs(fn):
    q, k = (torch.empty(1, 8, length, 64, dtype=BF16, device="meta") for length in (1, 32768))
    *_, merge = warpweld.explain(
        lambda q, *rest: fn(q.relu(), *rest), q, k, k.clone(), torch.empty(1, dtype=I64, device="meta")
    ).kernels
    assert merge.name == "attention_merge"
    assert "griddepcontrol.wait" in merge.ptx
    assert "ld.global.nc" not in merge.ptx
