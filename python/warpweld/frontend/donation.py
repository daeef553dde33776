"""A backward pass may store over a huge saved tensor that nothing else holds, as the gradient of logits does."""

import dataclasses
import functools
import sys
from typing import Any

import torch

from warpweld import compat
from warpweld.compat import aot
from warpweld.frontend.faults import Resilient
from warpweld.options import Options
from warpweld.trace import Trace

LEAST_DONATED_BYTES = 256 << 20  # It takes a second translation, so it must save much.


def _holders(tensors: list[Any], place: int) -> tuple[int, ...]:
    return sys.getrefcount(tensors[place]), *compat.use_counts(tensors[place])


@functools.cache
def _holders_of_a_lone_tensor() -> tuple[int, ...]:
    return _holders([torch.empty(1, device="cpu")], 0)


def _is_given_up(arguments: list[Any], place: int) -> bool:
    """Not under `retain_graph`, nor if the program or a hook has kept the tensor or a view of it."""
    if not compat.is_plain_tensor(arguments[place]) or not arguments[place].untyped_storage().resizable():
        return False
    return _holders(arguments, place) == _holders_of_a_lone_tensor()


class Donating:
    def __init__(self, plain: Resilient, trace: Trace, convention: aot.Convention, options: Options) -> None:
        self._saved = [step.target for step in trace.arguments if aot.is_saved_result(step.name)]
        self._huge: list[int] | None = None  # As of the first call, so that later ones look at few.
        self._plain = plain
        self._donating = functools.cache(
            lambda places: Resilient(trace, dataclasses.replace(convention, donated=places), options)
        )

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if self._huge is None:
            tensors = [place for place in self._saved if compat.is_plain_tensor(arguments[place])]
            self._huge = [place for place in tensors if arguments[place].nbytes >= LEAST_DONATED_BYTES]
        places = tuple(place for place in self._huge if _is_given_up(arguments, place))
        return (self._donating(places) if places else self._plain)(arguments)
