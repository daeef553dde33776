"""Random spellings of attention against eager. A failure prints the program. hunt.py runs thousands."""

import pytest

import random_caches
from random_attention import SPELLINGS, judge


@pytest.mark.filterwarnings("ignore:return_lse is deprecated")
@pytest.mark.parametrize(
    "problem", [n if n in (1, 3, 6, 8) else pytest.param(n, marks=pytest.mark.thorough) for n in range(24)]
)
def test_random_spellings_give_eagers_results(device, problem):
    verdicts = [judge(problem * SPELLINGS + n, device) for n in range(3)]
    assert not [failure for _, failures in verdicts for failure in failures]


@pytest.mark.parametrize(
    "seed", [n if n < 2 else pytest.param(n, marks=pytest.mark.thorough) for n in range(30)]
)
def test_random_caches_give_eagers_results(device, seed):
    assert not random_caches.judge(seed, device)[1]
