"""A seeded slice of the search among tile kernels."""

from types import SimpleNamespace

import pytest

import random_tiles
from tile_harness import thorough

# How many always run, and how many in all.
COUNTS = {"tiles": (3, 40), "tilelang": (2, 30), "arithmetic": (2, 10), "roles": (2, 20)}
CASES = [
    f"{kind} {seed}" if seed < quick else thorough(f"{kind} {seed}")
    for kind, (quick, count) in COUNTS.items()
    for seed in range(count)
]


@pytest.mark.parametrize("case", CASES)
def test_a_random_program(case, device):
    _, failures = random_tiles.run(case, SimpleNamespace(device=device))
    assert not failures, failures[0]
