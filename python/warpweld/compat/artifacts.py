"""The private names behind PyTorch's ways to carry compiled code to another process.

Only a user of one of those imports them, so a name that moves breaks no other program.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import fx

# Among the artifacts, kernels pass for entries of AOTAutograd's cache under this key. A type of their own would make
# all artifacts unreadable in a process that has not yet imported warpweld.
_KERNELS = "warpweld-kernels"


def is_compiling_ahead() -> bool:
    """For `aot_compile`."""
    return bool(getattr(torch._functorch.config, "force_autograd_cache", False))


def is_precompiling() -> bool:
    return bool(getattr(torch._dynamo.config, "caching_precompile", False))


# AOTAutograd's wrapper and Dynamo's graph, as data


def entry_of(wrapper: Any) -> Any:
    """None unless AOTAutograd has put it in its cache."""
    serialize = getattr(wrapper, "serialize", None)
    return serialize and serialize()


def wrapper_from(entry: Any) -> Callable[..., Any]:
    from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry

    with torch._functorch.config.patch(bundled_autograd_cache=True):
        return deserialize_bundled_cache_entry(entry)


def _without_values(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        node.meta, node.type = {}, None
    bare = fx.GraphModule(module, graph)
    for name, child in bare.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(bare, name, _without_values(child))
    return bare


def dump_module(module: fx.GraphModule) -> bytes:
    from torch.fx._graph_pickler import GraphPickler, Options

    return GraphPickler.dumps(_without_values(module), Options(ops_filter=None))


def load_module(data: bytes) -> fx.GraphModule:
    from torch._subclasses import FakeTensorMode
    from torch.fx._graph_pickler import GraphPickler
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    module = GraphPickler.loads(data, FakeTensorMode(shape_env=ShapeEnv()))
    assert isinstance(module, fx.GraphModule)
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            each.recompile()
    return module


# aot_compile


def register_serializable(kind: type) -> None:
    from torch._dynamo.aot_compile_types import SerializableCallable

    SerializableCallable.register(kind)


# Automatic precompile


def _precompiled(key: str, content: Any) -> Any:
    """Makes PyTorch's artifact for a backend, which gives `content()` when it is loaded."""
    from torch._dynamo.precompile_context import BackendCacheArtifact

    class Precompiled(BackendCacheArtifact[Any]):
        def after_deserialization(self) -> Any:
            return self.content()

        def __reduce__(self) -> tuple[Any, ...]:
            return _precompiled, (self.key, self.content)

    return Precompiled(key, content)


def replace_precompiled(module: fx.GraphModule, load: Callable[[], Callable[..., Any]] | None) -> None:
    """PyTorch has kept AOTAutograd's wrapper alone. With nothing in its place, the next process traces the frame."""
    from torch._dynamo.precompile_context import PrecompileContext

    if (key := getattr(module, "_backend_id", None)) is not None:
        PrecompileContext._backend_artifacts_by_key.pop(key, None)
        if load is not None:
            PrecompileContext.record_artifact(_precompiled(key, load))


# save_cache_artifacts and load_cache_artifacts


class _Kernels:
    """Its content is taken when the artifacts are saved, since kernels are compiled after the backend has returned."""

    key = _KERNELS

    def __init__(self, collect: Callable[[], bytes]) -> None:
        self._collect = collect

    @property
    def content(self) -> bytes:
        return self._collect()

    @staticmethod
    def type() -> str:
        return "aot_autograd"


def add_kernels_to_artifacts(collect: Callable[[], bytes]) -> None:
    with contextlib.suppress(ImportError, AttributeError):
        from torch.compiler._cache import CacheArtifactManager

        pending: list[Any] = CacheArtifactManager._new_cache_artifacts[_Kernels.type()]
        if not any(isinstance(each, _Kernels) for each in pending):
            pending.append(_Kernels(collect))


def loaded_kernels() -> list[Path]:
    """The files that `load_cache_artifacts` has made of such contents."""
    with contextlib.suppress(ImportError, AttributeError):
        from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

        return list(Path(AOTAutogradCache._get_tmp_dir_for_key(_KERNELS)).glob("[!.]*"))
    return []
