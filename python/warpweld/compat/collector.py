"""Keeps Python's garbage collector from running while Dynamo compiles a frame for warpweld.

Tracing makes millions of objects. They set off full collections, each of which walks all of PyTorch and finds next to
nothing. Dynamo collects its own garbage when it is done.
"""

import gc
from collections.abc import Callable
from typing import Any

from torch._dynamo import callback_handler, eval_frame


class Pause:
    def __init__(self, backend: Callable[..., Any]) -> None:
        self._backend, self._is_on = backend, False

    def register(self) -> None:
        """`torch.compiler.reset` undoes this."""
        if self._begin not in callback_handler.start_callbacks:
            callback_handler.register_start_callback(self._begin)
            callback_handler.register_end_callback(self._end)

    def _begin(self, *about: Any) -> None:
        """Dynamo does not say whom it compiles for. Another backend may count on the collector to free the GPU's memory."""
        in_use = [each for each in getattr(eval_frame, "cached_backends", {}).values() if callable(each)]
        is_ours = [getattr(each, "compiler_fn", each) is self._backend for each in in_use]
        self._is_on = gc.isenabled() and bool(is_ours) and all(is_ours)
        if self._is_on:
            gc.disable()

    def _end(self, *about: Any) -> None:
        if self._is_on:
            gc.enable()
        self._is_on = False
