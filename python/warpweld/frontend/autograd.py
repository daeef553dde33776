"""Takes a module through AOTAutograd, which hands back its forward and backward passes as graphs of ATen operators."""

from __future__ import annotations

import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, cast

import torch
from torch import fx

import warpweld
from warpweld import progress
from warpweld.attention import fusing_attention
from warpweld.errors import OverlapError, UserError, notify_once
from warpweld.frontend import (
    compat,
    cudagraphs,
    faults,
    lost_writes,
    placement,
    saved_layouts,
    saving,
    seeds,
    trace,
)
from warpweld.frontend.assemble import Translation
from warpweld.frontend.compat import aot
from warpweld.frontend.compat.aot import Convention
from warpweld.frontend.decompositions import decompositions
from warpweld.frontend.translate import home_device
from warpweld.lowering.table import COMPOSITES
from warpweld.options import Options

# Hears of the passes that AOTAutograd compiles, or finds in its cache.
_passes: ContextVar[list[Pass]] = ContextVar("passes")


class Pass(aot.OutputCode):
    """One graph, compiled. AOTAutograd's cache keeps its trace, which is quick to translate again."""

    def __init__(self, graph: trace.Trace, convention: Convention, options: Options) -> None:
        super().__init__()
        self.trace, self.convention, self.options = graph, convention, options
        self._boxed_call = True
        self._time_taken_ns = 0  # Newer releases do arithmetic on it when they find the pass in their cache.

    @property
    def is_backward(self) -> bool:
        return self.convention.kind == "backward"

    @property
    def translation(self) -> Translation:
        return self.resilient.translation

    def __call__(self, inputs: Any) -> Any:
        return self.run(inputs)

    def post_compile(self, *unused: Any) -> None:
        self.resilient = faults.Resilient(self.trace, self.convention, self.options)
        self.run = self._replayed() if self.options.cudagraphs else self.resilient.__call__
        _passes.get([]).append(self)

    def _replayed(self) -> cudagraphs.Run:
        home, run = home_device(self.trace), self.resilient
        if home.type != "cuda":
            return run
        if obstacle := cudagraphs.obstacle(self.trace, home):
            notify_once(f"a graph runs without CUDA graphs, because {obstacle}.")
            return run
        # A backward pass waits one call longer, until the forward pass is replayed and its results stay put.
        warmups = 2 if self.is_backward else 1
        return cudagraphs.Replayer(
            run, home, self.convention.written, self.convention.visible, warmups, bool(self.trace.known)
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("resilient", "run")}

    def prepare_for_serialization(self) -> None:
        pass

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        pass


def _prepare_joint(joint: fx.GraphModule) -> None:
    seeds.keep_seeds(joint)
    saving.mask_by_arguments(joint.graph)


def trace_passes(
    module: torch.nn.Module, inputs: Sequence[Any], options: Options, cache_tag: str | None = None
) -> tuple[Callable[..., Any], list[Pass]]:
    """Returns AOTAutograd's callable, and the forward pass with the backward pass if there is one."""

    def compile_pass(convention: Convention, graph: fx.GraphModule, examples: Sequence[Any]) -> Pass:
        traced = trace.read(graph, examples)
        seeds.merge_seeds(traced)
        compiled = Pass(traced, convention, options)
        compiled.post_compile()
        return compiled

    passes: list[Pass] = []
    token = _passes.set(passes)
    try:
        with (
            progress.showing("tracing"),
            compat.replaced_composites(COMPOSITES),
            fusing_attention(module, options.overrides.device),
        ):
            compiled = aot.compile_passes(
                module,
                inputs,
                compile_pass=compile_pass,
                decompositions=decompositions(),
                partition=aot.partitioner(_prepare_joint, saving.choose_saved, saved_layouts.choose),
                cache_tag=cache_tag,
            )
    finally:
        _passes.reset(token)
    return compiled, sorted(passes, key=lambda each: each.is_backward)


def compile_module(module: torch.nn.Module, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    compiled, passes = trace_passes(module, inputs, options, _cache_tag(module, inputs, options))
    if options.strict:
        _refuse_fallbacks(passes)
    forward = passes[0]
    if reason := lost_writes.reason_to_distrust(forward.trace, forward.convention.written):
        return placement.in_aten(module, reason, options)
    if (
        forward.convention.views_arguments
        and forward.convention.arguments < len(inputs)
        and _sharing_storage(inputs)
    ):
        reason = "PyTorch would take a returned view of overlapping arguments from their whole storage"
        return placement.in_aten(module, reason, options)
    routes: list[Callable[..., Any]] = [compiled]
    if forward.convention.written or forward.translation.assumes_offsets:
        routes = [_guarding_overlap(compiled, module, inputs, forward)]
    elif _needs_no_wrapper(forward, inputs) and not aot.is_bucket_of_ddp():
        routes = [lambda *args: forward.run(list(args))]
        if forward.translation.is_bare and not options.cudagraphs:
            routes = [cast(Callable[..., Any], forward.translation.executable), *routes]
    return faults.first_that_compiles(*routes, placement.counted(module))


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(warpweld.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _cache_tag(module: torch.nn.Module, inputs: Sequence[Any], options: Options) -> str | None:
    """What PyTorch's cache key lacks. It has nothing of the backend, and nothing of how inputs share memory."""
    if not isinstance(module, fx.GraphModule) or _sharing_storage(inputs) or aot.is_bucket_of_ddp():
        return None
    if any(aot.is_foreign(node.target) or aot.is_changing_float(node) for node in module.graph.nodes):
        return None
    return f"warpweld {_source_digest()} {options}"


def _sharing_storage(inputs: Sequence[Any]) -> list[int]:
    storages = {i: each.untyped_storage() for i, each in enumerate(inputs) if compat.is_plain_tensor(each)}
    users = Counter(map(id, storages.values()))
    return [i for i, storage in storages.items() if users[id(storage)] > 1]


def _refuse_fallbacks(passes: Sequence[Pass]) -> None:
    for each in passes:
        for step, reason in each.translation.fallbacks:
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


def _guarding_overlap(
    compiled: Callable[..., Any], module: torch.nn.Module, inputs: Sequence[Any], forward: Pass
) -> Callable[..., Any]:
    """PyTorch does not guard on how arguments overlap, though a graph that writes to one depends on it."""
    merged = _sharing_storage(inputs) if forward.convention.arguments != len(inputs) else []
    with compat.unset_fake_temporarily():
        traced = _sharing([inputs[i] for i in merged])

    def run(*args: Any) -> Any:
        try:
            if not merged or _sharing([args[i] for i in merged]) == traced:
                return compiled(*args)
        except OverlapError:
            pass
        reason = "an argument lies elsewhere in its storage, or is shared otherwise, than its trace assumes"
        return placement.in_aten(module, reason, forward.options)(*args)

    return run
