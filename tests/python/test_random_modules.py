"""A seeded slice of the search over modules with symbolic sizes. hunt.py runs it by the thousand."""

import random

import pytest

from random_modules import draw, judge

SEEDS = (6, 18, 23, 46)


@pytest.mark.parametrize(
    "seed", [*SEEDS, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(100, 140))]
)
def test_random_modules_give_eagers_results_at_several_sizes(device, seed):
    module = draw(random.Random(f"module-{seed}"), device)
    outcomes, problems = judge(module, device)
    assert not problems, f"{outcomes[0]}:\n{module}"
    if seed in SEEDS:
        assert outcomes[0] == "right in kernels"
        assert "later calls in kernels" in outcomes
