"""The entry point that `torch.compile(backend="warpweld")` finds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch import fx

from warpweld import compat
from warpweld.compat import aot, artifacts, collector
from warpweld.errors import Error
from warpweld.frontend import effects, faults, placement, portable
from warpweld.frontend.routes import Traced, compile_module, compile_with_lists
from warpweld.options import Options


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    _pause.register()
    traced: list[Traced] = []
    try:
        chosen = Options.parse(options, mode)
        try:
            route = _compile(module, example_inputs, chosen, traced.append)
        except Exception as error:
            faults.account_for(error, module, example_inputs, chosen)
            route = placement.counted(module)
    except Error as error:
        if artifacts.is_compiling_ahead():
            raise
        route = _raising(error)
    return portable.offer(route, next(iter(traced), None), module)


_pause = collector.Pause(compile_graph)
_pause.register()


def _compile(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options, on_traced: Callable[[Traced], None]
) -> Callable[..., Any]:
    if reason := effects.reason_for_eager(module):
        return effects.in_eager(module, reason, options)
    if reason := placement.reason_for_aten(compat.example_tensors(module)):
        return placement.in_aten(module, reason, options)
    if compat.would_drop_a_scalar_update(module):
        return placement.in_aten(
            module, "PyTorch would lose its update of a float64 scalar on the CPU", options
        )
    if aot.would_drop_an_update_of_a_pending_argument(module):
        return placement.in_aten(module, "PyTorch would lose its update of a collective's result", options)
    if any(isinstance(each, list | tuple | dict) for each in inputs):
        return compile_with_lists(module, inputs, options)
    return compile_module(module, inputs, options, on_traced)


def _raising(error: Error) -> Callable[..., NoReturn]:
    """Dynamo would wrap an error of the backend in one of its own. One from the call reaches the user as it is."""

    def fail(*args: Any) -> NoReturn:
        raise error

    return fail
