"""A compiled graph on its way to another process: by `aot_compile`, automatic precompile, or the cache's artifacts."""

import contextlib
import functools
import pickle
from dataclasses import dataclass
from typing import Any

from torch import fx

from warpweld.compat import artifacts
from warpweld.errors import UserError
from warpweld.frontend.passes import hearing_of_passes, source_digest
from warpweld.frontend.routes import Entrance, Route, Traced
from warpweld.runtime import finish_compiling, runtime


def _used_kernels() -> bytes:
    finish_compiling()
    return runtime().pack_used_entries()


def exchange_kernels() -> None:
    """Takes in those that `load_cache_artifacts` has brought, and sees that `save_cache_artifacts` gets this process's."""
    artifacts.add_kernels_to_artifacts(_used_kernels)
    for path in artifacts.loaded_kernels():
        with contextlib.suppress(OSError):  # Another process has been quicker.
            runtime().adopt_entries(path.read_bytes())
            path.unlink()


@dataclass(frozen=True)
class _Contents:
    entry: Any  # From which AOTAutograd makes its wrapper and the passes.
    entrance: Entrance
    module: bytes  # Dynamo's graph, for a call that the passes cannot serve.


def _dump(traced: Traced | None, module: fx.GraphModule) -> bytes:
    if traced is None:
        raise UserError("this graph runs in ATen, so warpweld has nothing to save. A notice has said why.")
    try:
        if entry := artifacts.entry_of(traced.wrapper):
            return pickle.dumps(_Contents(entry, traced.entrance, artifacts.dump_module(module)))
    except Exception as error:
        raise UserError(f"this graph cannot be saved ({type(error).__name__}: {error}).") from error
    raise UserError("this graph cannot be saved, because PyTorch does not cache it.")


def _load(digest: str, data: bytes) -> Route:
    if digest != source_digest():
        raise UserError("this function was compiled by another version of warpweld. Compile it again.")
    exchange_kernels()
    contents: _Contents = pickle.loads(data)
    with hearing_of_passes() as passes:
        wrapper = artifacts.wrapper_from(contents.entry)
    module = functools.cache(functools.partial(artifacts.load_module, contents.module))
    forward = next(each for each in passes if not each.is_backward)
    return Traced(wrapper, forward, contents.entrance).route(lambda *args: module()(*args))


class Ahead:
    """What `aot_compile` asks of a backend."""

    def __init__(self, route: Route, dump: functools.partial[bytes]) -> None:
        self._route, self._dump = route, dump

    def __call__(self, *args: Any) -> Any:
        return self._route(*args)

    @classmethod
    def serialize_compile_artifacts(cls, compiled: "Ahead") -> bytes:
        return pickle.dumps((source_digest(), compiled._dump(), _used_kernels()))

    @classmethod
    def deserialize_compile_artifacts(cls, saved: bytes) -> "Ahead":
        digest, data, kernels = pickle.loads(saved)
        route = _load(digest, data)
        runtime().adopt_entries(kernels)
        return cls(route, functools.partial(bytes, data))


def offer(route: Route, traced: Traced | None, module: fx.GraphModule) -> Route:
    """Gives PyTorch what it needs to save a backend's result, if it means to."""
    exchange_kernels()
    if artifacts.is_compiling_ahead():
        artifacts.register_serializable(Ahead)
        return Ahead(route, functools.partial(_dump, traced, module))
    if artifacts.is_precompiling():
        load = None
        with contextlib.suppress(UserError):
            load = functools.partial(_load, source_digest(), _dump(traced, module))
        artifacts.replace_precompiled(module, load)
    return route
