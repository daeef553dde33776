"""Takes a module through AOTAutograd, which hands back its forward and backward passes as graphs of ATen operators."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import fx

import warpweld
from warpweld import compat, progress, trace
from warpweld.attention import drop_copies_of_results, fusing_attention
from warpweld.attention.result_layout import store_results_as_copied
from warpweld.compat import aot, artifacts
from warpweld.compat.aot import Convention
from warpweld.errors import StrideError
from warpweld.frontend import (
    cudagraphs,
    effects,
    faults,
    known_bins,
    masks,
    pairs,
    permutations,
    placement,
    quantised_factors,
    region_masks,
    saved_layouts,
    saving,
    seeds,
)
from warpweld.frontend.absent_gradients import AbsentGradients
from warpweld.frontend.assemble import Translation, interpreted
from warpweld.frontend.bodies import bodies_in, compile_bodies
from warpweld.frontend.decompositions import decompositions
from warpweld.frontend.donation import Donating
from warpweld.frontend.inlining import inline_graphs
from warpweld.frontend.islands import outline_islands, sparing_empty_tensors
from warpweld.frontend.translate import home_device
from warpweld.lowering.table import COMPOSITES, CORRECTIONS
from warpweld.options import Options

# Hears of the passes that AOTAutograd compiles, or finds in its cache.
_listener: ContextVar[Callable[[Pass], None]] = ContextVar("listener", default=lambda compiled: None)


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
        for body in bodies_in(self.trace):
            _ = body.resilient  # Translated now, under the switches that it was traced with.
        self.run: cudagraphs.Run = self.resilient.__call__
        if self.options.cudagraphs:
            self.run = self._replayed()
        elif self.is_backward:
            self.run = Donating(self.resilient, self.trace, self.convention, self.options)
        self.run = sparing_empty_tensors(self.run, self.trace, self.convention, self.options)
        if self.is_backward:
            self.run = _outside_autocast(self._taking_any_gradients(self._taking_any_strides(self.run)))
            self.run = AbsentGradients(self.run, self.trace, self._variant)
        _listener.get()(self)

    @property
    def may_spare_zeros(self) -> bool:
        return isinstance(self.run, AbsentGradients) and self.run.may_spare and not self.options.cudagraphs

    def _variant(self, graph: trace.Trace) -> cudagraphs.Run:
        variant = Pass(graph, self.convention, self.options)
        variant.post_compile()
        return variant.run

    def _replayed(self) -> cudagraphs.Run:
        home, run = home_device(self.trace), self.resilient
        return cudagraphs.Replayer(run, self.trace, self.convention, home) if home.type == "cuda" else run

    def _taking_any_strides(self, run: cudagraphs.Run) -> cudagraphs.Run:
        """A hook on saved tensors may hand them back in another layout, as offloading to pinned memory does."""

        def adapted(arguments: list[Any]) -> list[Any]:
            try:
                return run(arguments)
            except StrideError as error:
                saved_layouts.restride(arguments, self.translation.inputs, error)
            del arguments[len(self.trace.arguments) :]  # A Runner has appended its own.
            return run(arguments)

        return adapted

    def _taking_any_gradients(self, run: cudagraphs.Run) -> cudagraphs.Run:
        """Nothing guards on what kind of tensor a gradient is. That of `sgn` is lazy, and `vmap` makes them batched."""
        places = [step.target for step in self.trace.arguments if aot.is_arriving_gradient(step.name)]

        def checked(arguments: list[Any]) -> list[Any]:
            for place in places:
                if not isinstance(arguments[place], torch.Tensor):
                    continue
                if not compat.has_memory(arguments[place]):
                    reason = "its gradients are batched"
                    placement.announce_aten(reason, self.options)
                    return interpreted(self.trace, reason).run(arguments)
                if compat.is_lazy(arguments[place]):
                    arguments[place] = arguments[place].clone()
            return run(arguments)

        return checked

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("resilient", "run")}

    def prepare_for_serialization(self) -> None:
        pass

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        pass


def _outside_autocast(run: cudagraphs.Run) -> cudagraphs.Run:
    """A trace has its casts in it. AOTAutograd turns autocast off for a backward pass only if the forward had it on."""

    def as_traced(arguments: list[Any]) -> list[Any]:
        if not aot.is_autocast_enabled():
            return run(arguments)
        with aot.without_autocast():
            return run(arguments)

    return as_traced


@contextlib.contextmanager
def hearing_of_passes(on_pass: Callable[[Pass], None] | None = None) -> Iterator[list[Pass]]:
    passes: list[Pass] = []

    def hear(compiled: Pass) -> None:
        passes.append(compiled)
        if on_pass:
            on_pass(compiled)

    token = _listener.set(hear)
    try:
        yield passes
    finally:
        _listener.reset(token)


def _prepare_joint(joint: fx.GraphModule) -> None:
    region_masks.move_masks_in(joint)
    masks.rewrite_selections(joint.graph)
    permutations.rewrite_scatters(joint.graph)
    seeds.keep_seeds(joint)
    quantised_factors.quantise_once(joint.graph)
    pairs.keep_apart(joint.graph)
    drop_copies_of_results(joint.graph)
    saving.mask_by_arguments(joint.graph)


def trace_passes(
    module: torch.nn.Module,
    inputs: Sequence[Any],
    options: Options,
    is_cached: bool = False,
    on_pass: Callable[[Pass], None] | None = None,
) -> tuple[Callable[..., Any], list[Pass]]:
    """Returns AOTAutograd's callable, and the forward pass with the backward pass if there is one."""

    def compile_pass(convention: Convention, graph: fx.GraphModule, examples: Sequence[Any]) -> Pass:
        if convention.kind == "inference":
            region_masks.move_masks_in(graph)
            masks.rewrite_selections(graph.graph)
            permutations.rewrite_scatters(graph.graph)
            store_results_as_copied(graph.graph)
        pairs.keep_apart(graph.graph)
        traced = trace.read(graph, examples)
        effects.hold_tokens(traced)
        seeds.merge_seeds(traced)
        compile_bodies(traced, options)
        if not options.stands_alone:  # A saved model is one graph.
            outline_islands(traced, convention, options)
        if convention.kind == "backward" and passes:
            static = cudagraphs.static_among_saved(passes[0].trace, passes[0].convention, traced)
            convention = dataclasses.replace(convention, static=static)
        compiled = Pass(traced, convention, options)
        compiled.post_compile()
        return compiled

    inline_graphs(module)
    known_bins.fix_sizes(module)
    cache_tag = _cache_tag(module, inputs, options) if is_cached else None
    with (
        hearing_of_passes(on_pass) as passes,
        progress.showing("tracing"),
        compat.replaced_composites(COMPOSITES),
        compat.wrapped_operators(CORRECTIONS),
        compat.keeping_memory_formats(),
        fusing_attention(module, options.overrides.device, generates=options.matmul == "generated"),
    ):
        compiled = aot.compile_passes(
            module,
            inputs,
            compile_pass=compile_pass,
            decompositions=decompositions(),
            partition=aot.partitioner(
                _prepare_joint,
                functools.partial(saving.choose_saved, has_epilogues=options.matmul != "library"),
                saving.with_unrepeatable,
                saved_layouts.choose,
            ),
            cache_tag=cache_tag,
        )
    return compiled, sorted(passes, key=lambda each: each.is_backward)


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(warpweld.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _cache_tag(module: torch.nn.Module, inputs: Sequence[Any], options: Options) -> str | None:
    """What PyTorch's cache key lacks. It has nothing of the backend, and nothing of how inputs share memory."""
    if (
        artifacts.is_compiling_ahead()
    ):  # Only an entry of the cache can be saved. This one is never found again.
        return f"warpweld {uuid.uuid4()}"
    if not isinstance(module, fx.GraphModule) or sharing_storage(inputs) or aot.is_bucket_of_ddp():
        return None
    if any(aot.is_foreign(node.target) or aot.is_changing_float(node) for node in module.graph.nodes):
        return None
    return f"warpweld {source_digest()} {options}"


def sharing_storage(inputs: Sequence[Any]) -> list[int]:
    """The positions of those that share one with another."""
    storages = {i: each.untyped_storage() for i, each in enumerate(inputs) if compat.is_plain_tensor(each)}
    users = Counter(map(id, storages.values()))
    return [i for i, storage in storages.items() if users[id(storage)] > 1]
