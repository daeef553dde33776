"""What TileLang's programs say to its compiler, and warpweld accepts and passes over."""

from typing import Any

from warpweld.errors import UserError
from warpweld.tile.translation import current

# Keywords that ask for what the compiler chooses anyway, and change no result.
_HINTS = frozenset(
    [
        "annotations",
        "batch",
        "coalesced_width",
        "disable_tma",
        "eviction_policy",
        "explicit",
        "group",
        "k_pack",
        "leader_scope_threads",
        "loop_layout",
        "order",
        "prefer_async",
        "prefer_instruction",
        "stage",
        "sync",
        "unroll_factor",
        "use_tma",
        "wg_wait",
    ]
)


def ignore_hints(function: str, hints: dict[str, Any]) -> None:
    for name in sorted(hints.keys() - _HINTS):
        raise TypeError(f"T.{function}() got an unexpected keyword argument '{name}'")
    if hints.get("annotations") and current().rules.heeds_arguments:
        for name in hints["annotations"]:
            if name not in _HINTS and not str(name).startswith(("pragma_", "parallel_")):
                raise UserError(
                    f"T.{function} does not know whether the annotation {name!r} changes its result."
                )


def ignored_hint(*args: Any, **kwargs: Any) -> None:
    """Asks for what the compiler chooses anyway, and changes no result."""
