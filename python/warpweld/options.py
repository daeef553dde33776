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
_INTERNAL = ("overrides", "stands_alone")
_CHOICES = {"matmul": ("auto", "generated", "library"), "specialise": ("always", "background", "never")}

# Inductor's options that have a meaning here: the option that each sets, and to what if it is on and if it is off.
_OF_INDUCTOR: dict[str, tuple[str, Any, Any]] = {
    "triton.cudagraphs": ("cudagraphs", True, None),
    "max_autotune": ("autotune", True, None),
    "max_autotune_gemm": ("autotune", True, None),
    "max_autotune_pointwise": ("autotune", True, None),
    "coordinate_descent_tuning": ("autotune", True, None),
    "epilogue_fusion": ("matmul", None, "library"),
}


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
    stands_alone: bool = False  # A saved model avoids ATen even where that is no slower.
    specialise: str = "always"

    @staticmethod
    def parse(options: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
        if mode is not None and mode not in _MODES:
            raise UserError(f"unknown mode {mode!r}. The modes are {', '.join(_MODES)}.")
        known = sorted(field.name for field in dataclasses.fields(Options) if field.name not in _INTERNAL)
        chosen: dict[str, Any] = dict.fromkeys(_MODES[mode or "default"], True)
        own: dict[str, Any] = {}
        for name, value in (options or {}).items():
            if name in known:
                own[name] = _checked(name, value, _CHOICES.get(name, (True, False)))
                continue
            if (spelled := str(name).replace("-", "_")) not in _OF_INDUCTOR:
                raise UserError(f"{_refusal(name, spelled)} The options are {', '.join(known)}.")
            option, if_on, if_off = _OF_INDUCTOR[spelled]
            if (meant := if_on if _checked(name, value, (True, False)) else if_off) is not None:
                chosen[option] = meant
        return Options(**chosen | own)


def _checked(name: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    *others, last = allowed
    if value not in allowed:
        raise UserError(
            f"the option {name!r} must be {', '.join(map(repr, others))} or {last!r}, not {value!r}."
        )
    return allowed[allowed.index(value)]


def _refusal(name: str, spelled: str) -> str:
    from warpweld.host import is_option_of_inductor

    if not is_option_of_inductor(spelled):
        return f"unknown option {name!r}."
    return f"the option {name!r} is Inductor's and has no meaning for warpweld, so leave it out. Of Inductor's, it takes {', '.join(_OF_INDUCTOR)}."
