"""What TileLang's programs say to its compiler, and warpweld accepts and passes over."""

from typing import Any

from warpweld.errors import UserError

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
    for name in hints.keys() - _HINTS:
        raise UserError(f"T.{function} has no argument '{name}'.")


def ignored_hint(*args: Any, **kwargs: Any) -> None:
    """Asks for what the compiler chooses anyway, and changes no result."""
