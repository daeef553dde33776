"""Calls of tile kernels as data, so that the core makes them without Python."""

import itertools
import json
import struct
from collections.abc import Iterator
from typing import Any

from warpweld import _core
from warpweld.errors import UserError
from warpweld.frontend.calls import Call, Passed
from warpweld.tile import tracing
from warpweld.tile.buffers import Argument
from warpweld.tile.launcher import Launcher


class TileCalls:
    def __init__(self) -> None:
        self._numbers: dict[Launcher, int] = {}

    @property
    def kernels(self) -> list[str]:
        return [_core.encode_tile_kernel(kernel.definition) for kernel in self._numbers]

    def encode(self, call: Call) -> dict[str, Any]:
        """Of `run_tile`, or of `run_tile_` as functionalization wraps it."""
        if writes := not isinstance(call.args[0], str):
            key, integers, reals = (call.kwargs[name] for name in ("kernel", "integers", "reals"))
            operands = len(call.kwargs["read"]) + len(call.kwargs["_all_bases"])
        else:
            key, given, integers, reals = call.args
            operands = len(given)
        kernel = tracing.kernel_of(key)
        tensors = [each for each in kernel.prim_func.parameters if isinstance(each, Argument)]
        if call.reads or any(not isinstance(each, int | float) for each in reals):
            raise _refusal(kernel, "an argument is one that only Python can work with")

        def integer(number: Any) -> Any:
            if not isinstance(number, Passed):
                return number
            return json.loads(_core.encode_expression(_core.tile.symbol(number.position - operands, None)))

        numbers = {
            "i": ({"integer": integer(each)} for each in integers),
            "r": ({"real_bits": struct.unpack("q", struct.pack("d", each))[0]} for each in reals),
        }
        use = {
            "kernel": self._numbers.setdefault(kernel, len(self._numbers)),
            "scalars": [next(numbers[kind]) for kind in kernel.kinds if kind != "t"],
        }
        workspaces = [len(tensors) + i for i in range(len(kernel.prim_func.workspaces))]
        if writes:
            views = map(integer, call.kwargs["views"])
            return use | {"outputs": workspaces} | _in_place(kernel, tensors, call.kwargs, views)
        return use | {
            "outputs": [tensors.index(each) for each in kernel.outputs] + workspaces,
            "tensors": [{"operand": each.position} for each in given],
        }


def in_core(call: Call) -> _core.ExternalCall | None:
    """It shares its variants with the kernel's calls outside the graph."""
    try:
        use = TileCalls().encode(call)
    except (UserError, KeyError):  # A graph that was compiled ahead may be loaded before its kernel is made.
        return None
    writes = "written" in use
    kernel = tracing.kernel_of(call.kwargs["kernel"] if writes else call.args[0])
    return (kernel.without_outputs if writes else kernel).as_external_call(json.dumps(use))


def _refusal(kernel: Launcher, reason: str) -> UserError:
    return UserError(f"a call of the tile kernel '{kernel.prim_func.name}' cannot be saved: {reason}.")


def _in_place(
    kernel: Launcher, declared: list[Argument], kwargs: dict[str, Any], views: Iterator[Any]
) -> dict[str, Any]:
    if any(name.endswith(("_storage_offset", "_slice_dim")) for name in kwargs):
        raise _refusal(kernel, "it writes tensors that overlap, and are no views of one")
    bases = kwargs["_all_bases"]
    written = [bases[kwargs[f"_written_{i}_base_index"]] for i in range(kwargs["_written_length"])]
    read, places = iter(kwargs["read"]), kwargs["places"]

    def tensor_at(place: int) -> dict[str, Any]:
        if place == tracing.READ:
            return {"operand": next(read).position}
        if (rank := next(views)) == tracing.WHOLE:
            return {"operand": written[place].position}
        offset = next(views)
        shape, strides = (list(itertools.islice(views, rank)) for _ in range(2))
        return {
            "operand": written[place].position,
            "window": {"shape": shape, "strides": strides, "offset": offset},
        }

    given = [*map(tensor_at, places), *({"operand": each.position} for each in written[max(places) + 1 :])]
    order = [*(each for each in kernel.inputs if isinstance(each, Argument)), *kernel.outputs]
    copied = kwargs.get("_only_clone_these_bases", range(len(bases)))
    return {
        "tensors": [given[order.index(each)] for each in declared],
        "written": [
            {"operand": base.position, "is_copied": i in copied, "result": 1 + i}
            for i, base in enumerate(bases)
        ],
    }
