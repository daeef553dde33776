"""Choices that the compiler otherwise makes itself, for tests and benchmarks."""

from collections.abc import Iterator
from contextlib import contextmanager

from warpweld.options import Overrides, overrides_in_force


@contextmanager
def overrides(
    *,
    device: str | None = None,
    plan: int | None = None,
    wide_offsets: bool = False,
    broken_scheduler: str = "",
) -> Iterator[None]:
    """Holds for the graphs that are traced inside the block, for as long as they live.

    `device` is what to plan for and to emulate, such as "sm_80" or "tiny". Each step that has a plan at the
    index `plan` takes it. `wide_offsets` makes all offsets 64 bits wide. The kernels of `broken_scheduler`
    do not compile.
    """
    token = overrides_in_force.set(Overrides(device, plan, wide_offsets, broken_scheduler))
    try:
        yield
    finally:
        overrides_in_force.reset(token)
