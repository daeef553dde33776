"""Casts to and from 8-bit floats."""

from math import inf, nan

import pytest
import torch

from harness import U8, assert_same, check
from warpweld.lowering.own_operators import ops

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
EDGES = [
    0,
    2**-17,
    2**-16,
    2**-10,
    3 * 2**-10,
    1.0625,
    1.125,
    17,
    448,
    464,
    465,
    57344,
    61439,
    61440,
    1e9,
    inf,
    nan,
]


def bounded(x, dtype=E4M3):
    """Only newer releases of eager saturate, so the reference does it itself."""
    return x.float().clamp(-448, 448) if dtype == E4M3 and not torch.compiler.is_compiling() else x


@pytest.fixture
def edges(new):
    return new.of([*EDGES, *(-each for each in EDGES)])


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_casts_fuse_with_their_scales_and_are_exact(new, dtype):
    def fn(x, codes, scale):
        return bounded(x * scale, dtype).to(dtype).t().view(U8), codes.view(dtype).float() * scale

    every_half = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(torch.float16).float()
    x = every_half.nan_to_num(0, inf, -inf).view(256, 256).to(new.device)
    check(fn, x, new.of(list(range(256)), U8), new.of(0.75), exact=True, launches=2)


def test_e4m3_saturates_and_e5m2_overflows_from_any_dtype(edges):
    def fn(x):
        whole = x.nan_to_num().clamp(-7e4, 7e4).int()
        sources = x, x.half(), x.bfloat16(), x.double() * (1 + 2**-40), x > 1, whole, x.to(E5M2)
        return [bounded(each, dtype).to(dtype).float() for each in sources for dtype in (E4M3, E5M2)]

    check(fn, edges, exact=True, fallbacks=None)


def test_an_assignment_to_e4m3_saturates(new, edges):
    def fn(x, codes):
        cache = codes.view(E4M3).clone()
        cache[1] = bounded(x)
        return cache.float(), torch.empty_like(x, dtype=E4M3).copy_(bounded(x * 2)).float()

    check(fn, edges, new.whole(3, len(edges), dtype=U8), exact=True, fallbacks=None)


def test_a_cast_that_is_left_to_aten_saturates_too(edges):
    assert_same(ops.encode(edges, E4M3).view(E4M3).float(), bounded(edges).to(E4M3).float(), exact=True)
