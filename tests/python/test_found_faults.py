"""Faults that the searches of hunt.py, or a reading of the code, have found here."""

import pytest
import torch
import torch.nn.functional as F

from harness import check, check_calls

MASKED_LOOKUPS = {
    "padded": lambda table, i: F.pad(table[i - 1000, 0], (3, 3)),
    "joined": lambda table, i: torch.cat([table[i - 1000], table]).amax(0),
    "counted": lambda table, i: F.pad(table[torch.arange(5, device=i.device) * 2], (0, 0, 40, 40)),
}


@pytest.mark.parametrize("fn", MASKED_LOOKUPS.values(), ids=MASKED_LOOKUPS)
def test_a_lookup_reads_nothing_where_its_result_is_not_used(new, fn):
    check(fn, new.normal(9, 8), new.integers(1000, 1009, 13), exact=True)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_changing_float_that_one_operator_needs_as_a_constant_is_not_stale(new, dynamic):
    def fn(x, limit):
        return (x * limit).clamp(max=limit)

    check_calls(fn, [(new.normal(40) * 3, limit) for limit in (0.5, 0.25, 0.125, 0.75)], dynamic=dynamic)
