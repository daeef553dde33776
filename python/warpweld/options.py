"""What a user can choose about a compilation."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from warpweld.errors import UserError

_MODES = {
    "default": (),
    "reduce-overhead": ("cudagraphs",),
    "max-autotune": ("autotune", "cudagraphs"),
    "max-autotune-no-cudagraphs": ("autotune",),
}
_MATMUL_MODES = ("auto", "generated", "library")


@dataclasses.dataclass(frozen=True)
class Overrides:
    """Choices that only tests make: see `warpweld._testing`."""

    device: str | None = None
    plan: int | None = None
    wide_offsets: bool = False
    broken_scheduler: str = ""


overrides_in_force: ContextVar[Overrides | None] = ContextVar("overrides", default=None)


@dataclasses.dataclass(frozen=True)
class Options:
    autotune: bool = False
    cudagraphs: bool = False
    debug: bool = False
    strict: bool = False
    overrides: Overrides = dataclasses.field(default_factory=lambda: overrides_in_force.get() or Overrides())
    cooperative: bool | None = None  # If None, each call decides by `host.has_peers`.
    matmul: str = "auto"

    @staticmethod
    def parse(options: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
        if mode is not None and mode not in _MODES:
            raise UserError(f"unknown mode {mode!r}. The modes are {', '.join(_MODES)}.")
        known = sorted(field.name for field in dataclasses.fields(Options) if field.name != "overrides")
        chosen: dict[str, Any] = dict.fromkeys(_MODES[mode or "default"], True)
        for name, value in (options or {}).items():
            if name not in known:
                raise UserError(f"unknown option {name!r}. The options are {', '.join(known)}.")
            *others, last = allowed = _MATMUL_MODES if name == "matmul" else (True, False)
            if value not in allowed:
                raise UserError(
                    f"the option {name!r} must be {', '.join(map(repr, others))} or {last!r}, not {value!r}."
                )
            chosen[name] = allowed[allowed.index(value)]
        return Options(**chosen)
