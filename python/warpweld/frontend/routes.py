"""The way from a call to its forward pass: straight to the executable, through AOTAutograd's wrapper, or to ATen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import fx

from warpweld import compat
from warpweld.compat import aot
from warpweld.errors import AssumptionError, CompilerFault, OverlapError, UserError
from warpweld.frontend import effects, lost_writes, placement
from warpweld.frontend.bodies import Body, bodies_in
from warpweld.frontend.passes import Pass, sharing_storage, trace_passes
from warpweld.frontend.translate import home_device
from warpweld.options import Options
from warpweld.trace import Trace

Route = Callable[..., Any]

_FEWEST_ANTICIPATED_STEPS = 50

_MISPLACED = "an argument lies elsewhere in its storage, or is shared otherwise, than its trace assumes"


@dataclass(frozen=True)
class Entrance:
    """What the traced call's arguments say about the way to a forward pass."""

    needs_wrapper: bool
    merged: list[int]  # The arguments that AOTAutograd has taken together, since they share a storage.
    sharing: list[Any]  # How those lie in it.
    viewed: list[int]  # The arguments that must start their storage.


@dataclass(frozen=True)
class Traced:
    wrapper: Route
    forward: Pass
    entrance: Entrance

    def route(self, module: Route) -> Route:
        """`module` serves the calls that the passes cannot."""
        self.forward.resilient.has_alternative = True
        return _first_that_compiles(self._routes(), module, self.forward.options)

    def _routes(self) -> list[Route]:
        """The quickest first."""
        forward = self.forward
        if forward.convention.written or forward.translation.assumes_offsets:
            return [_guarding_overlap(self.wrapper, self.entrance)]
        if self.entrance.needs_wrapper:
            return [self.wrapper]
        is_bare = forward.translation.is_bare and not forward.options.cudagraphs
        bare = [cast(Route, forward.translation.executable)] if is_bare else []
        return [*bare, lambda *args: forward.run(list(args))]


def compile_module(
    module: torch.nn.Module,
    inputs: Sequence[Any],
    options: Options,
    on_traced: Callable[[Traced], None] = lambda traced: None,
) -> Route:
    wrapper, passes = trace_passes(module, inputs, options, is_cached=True, on_pass=_anticipate)
    if options.strict:
        _refuse_fallbacks(passes)
    forward = passes[0]
    if reason := _reason_to_distrust(forward, inputs):
        return placement.in_aten(module, reason, options)
    traced = Traced(wrapper, forward, _entrance(module, inputs, forward))
    on_traced(traced)
    route = traced.route(module)
    spares_zeros = passes[-1].may_spare_zeros and not _has_subclasses(module, inputs)
    return aot.leaving_gradients_absent(route) if spares_zeros else route


def _is_worth_anticipating(graph: Trace) -> bool:
    return len(graph.steps) >= _FEWEST_ANTICIPATED_STEPS and home_device(graph).type == "cuda"


def _anticipate(compiled: Pass) -> None:
    """Has its graphs' kernels compile side by side, while PyTorch goes on to the next pass and the guards. An island's
    sizes are unknown."""
    bodies = [body for body in bodies_in(compiled.trace) if isinstance(body, Body)]
    graphs: list[Pass | Body] = [compiled, *bodies]
    for graph in graphs:
        translation = graph.resilient.translation
        if translation.executable is not None and _is_worth_anticipating(graph.trace):
            translation.executable.anticipate(translation.hints)


def compile_with_lists(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Route:
    """For the graphs of compiled autograd, which take lists of tensors and empty them."""

    def compile_flat(flat: torch.nn.Module, flat_inputs: Sequence[Any]) -> Route:
        wrapper, passes = trace_passes(flat, flat_inputs, options)
        if options.strict:
            _refuse_fallbacks(passes)
        return wrapper

    return aot.with_lists_flattened(module, inputs, compile_flat)


def _reason_to_distrust(forward: Pass, inputs: Sequence[Any]) -> str | None:
    convention = forward.convention
    if convention.views_arguments and convention.arguments < len(inputs) and sharing_storage(inputs):
        return "PyTorch would take a returned view of overlapping arguments from their whole storage"
    if reason := effects.reason_to_distrust(forward.trace, convention.written):
        return reason
    return lost_writes.reason_to_distrust(forward.trace, convention.written)


def _first_that_compiles(routes: Sequence[Route], module: Route, options: Options) -> Route:
    """Takes the next route from the time that one lets a fault through, and at last the module itself.

    That also serves each call that a route refuses, which it does before anything has run.
    """
    routes = [*routes, placement.counted(module)]
    route = routes[0]

    def run(*args: Any) -> Any:
        nonlocal route
        if compat.is_in_forward_mode():  # Dynamo does not guard on it, and kernels would drop the tangents.
            return placement.in_aten(module, "it is differentiated in forward mode", options)(*args)
        taken = route
        try:
            return taken(*args)
        except (AssumptionError, OverlapError) as refusal:
            if taken is routes[-1]:  # It comes from something that the module calls.
                raise
            reason = _MISPLACED if isinstance(refusal, OverlapError) else str(refusal)
            instead = placement.in_aten(module, reason, options)
        except CompilerFault:
            route, instead = routes[routes.index(taken) + 1], run
        return instead(*args)

    return run


def _refuse_fallbacks(passes: Sequence[Pass]) -> None:
    bodies = [body.resilient for each in passes for body in bodies_in(each.trace)]
    for resilient in (*(each.resilient for each in passes), *bodies):
        for step, reason in resilient.translation.fallbacks:
            place = f" at {step.location}" if step.location else ""
            raise UserError(f"the option 'strict' is set, but {step.op}{place} would run in ATen: {reason}.")


def _needs_no_wrapper(forward: Pass, inputs: Sequence[Any]) -> bool:
    """Callers guard on grad mode, autocast and `requires_grad`, so what holds now holds in every call."""
    records = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs)
    calls_pytorch = bool(forward.translation.externals or forward.translation.other_calls)
    needs_modes_off = records or (calls_pytorch and aot.is_autocast_enabled())
    return (
        forward.convention.only_calls and forward.convention.arguments == len(inputs) and not needs_modes_off
    )


def _sharing(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """Which tensors share a storage, and how they lie in it."""
    first_user: dict[int, int] = {}
    storages = [tensor.untyped_storage() for tensor in tensors]
    return [
        (
            first_user.setdefault(id(storage), i),
            storage.nbytes(),
            tensor.storage_offset(),
            compat.base_layout(tensor),
        )
        for i, (tensor, storage) in enumerate(zip(tensors, storages, strict=True))
    ]


def _has_subclasses(module: torch.nn.Module, inputs: Sequence[Any]) -> bool:
    return aot.unwraps([*inputs, *compat.example_tensors(module)])


def _entrance(module: torch.nn.Module, inputs: Sequence[Any], forward: Pass) -> Entrance:
    needs_wrapper = (
        _has_subclasses(module, inputs) or not _needs_no_wrapper(forward, inputs) or aot.is_bucket_of_ddp()
    )
    if not forward.convention.written and not forward.translation.assumes_offsets:
        return Entrance(needs_wrapper, [], [], [])

    merged = sharing_storage(inputs) if forward.convention.arguments != len(inputs) else []
    with compat.unset_fake_temporarily():
        sharing = _sharing([inputs[i] for i in merged])

    # With dynamic sizes, PyTorch makes a returned view of an argument again at the offset of the graph's result.
    # If that views the argument's new value, it counts from 0.
    rebuilds_views = forward.convention.views_new_values and any(map(compat.is_symbolic, inputs))
    is_one_to_one = forward.convention.arguments == len(inputs)
    candidates = forward.convention.written if is_one_to_one else range(len(inputs))
    viewed = [i for i in candidates if rebuilds_views and not merged and compat.is_plain_tensor(inputs[i])]
    return Entrance(needs_wrapper, merged, sharing, viewed)


def _guarding_overlap(wrapper: Route, entrance: Entrance) -> Route:
    """PyTorch does not guard on how arguments overlap, though a graph that writes to one depends on it.

    The executable checks the tensors that it sees. This is for what only AOTAutograd's wrapper relies on.
    """
    merged, viewed = entrance.merged, entrance.viewed

    def run(*args: Any) -> Any:
        is_as_traced = not merged or _sharing([args[i] for i in merged]) == entrance.sharing
        if not is_as_traced or any(args[i].storage_offset() for i in viewed):
            raise OverlapError(_MISPLACED)
        return wrapper(*args)

    return run if merged or viewed else wrapper
