"""Random programs against eager. A failure prints the program, shrunk, as Python that can be pasted.

hunt.py runs the same programs by the thousand.
"""

import hypothesis
import pytest
from hypothesis import strategies as st

from program_steps import KINDS
from random_programs import draw, judge


def budget(config, examples):
    """The same programs each time, but for a thorough run."""
    thorough = config.getoption("thorough")
    settings = hypothesis.settings(
        max_examples=examples * (10 if thorough else 1),
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    return settings if thorough else lambda test: hypothesis.seed(0)(settings(test))


@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    ("kind", "dynamic"),
    [*((kind, False) for kind in KINDS), ("moves", True), ("updates", True), ("parts", True)],
)
def test_random_programs_give_eagers_results(pytestconfig, device, kind, dynamic):
    outcomes = []

    @budget(pytestconfig, 4 if dynamic or kind in ("gradients", "long") else 12)
    @hypothesis.given(st.randoms(use_true_random=False))
    def holds(random):
        trial = draw(random, kind, dynamic, device)
        hypothesis.note(str(trial))
        outcome, problems = judge(trial, device)
        outcomes.append(outcome)
        assert outcome != "failed", problems

    holds()
    assert outcomes.count("right in kernels") > len(outcomes) / 2, outcomes
