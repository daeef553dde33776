"""What to suggest for a name that is not known."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from types import ModuleType

from warpweld.errors import UserError

_IMPLEMENTS = ("typing", "collections.abc", "warpweld.errors", __name__)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence with a space before it, or nothing if no name is near."""
    by_lower_case = {each.lower(): each for each in sorted(known) if each[:1] != "_" or name[:1] == "_"}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.7)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""


def no_such(kind: str, given: object, known: Collection[str]) -> UserError:
    return UserError(
        f"there is no {kind} {given!r}.{suggestion(str(given), known)} There are {', '.join(known)}."
    )


def unknown_name(name: str, names: Mapping[str, object], module: str, manual: str) -> AttributeError:
    """For a module's `__getattr__`. What the module imports for its own use is not suggested."""
    offered = [
        each
        for each, value in names.items()
        if not isinstance(value, ModuleType) and getattr(value, "__module__", "") not in _IMPLEMENTS
    ]
    return AttributeError(f"{module} has no '{name}'.{suggestion(name, offered)} {manual} lists what it has.")
