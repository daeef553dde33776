"""What a file's writer and its readers share: the names of its entries, and those that only Python reads."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from warpweld import _core
from warpweld.errors import UserError

RESERVED = ("warpweld/", "__metadata__")
GRAPH = "warpweld/graph"
MANIFEST = "warpweld/manifest"
PYTHON = "warpweld/python"
OPERATORS = "warpweld/operators"
TILE = "warpweld/tile"


@dataclass(frozen=True)
class PythonPart:
    """The entry `PYTHON`. A new field needs a default that means what files without it meant."""

    parameters: Sequence[tuple[str, Any]]  # Each name with its structure.
    positional: int  # So many of them may be given by position.
    returns: Any  # The structure of the results.
    result_count: int

    # As in `_core.Interface`.
    results: Sequence[Any]
    tensor_results: Sequence[int]
    size_results: Sequence[tuple[int, Any]]
    scalars: Sequence[int]
    calls: Sequence[Any]  # None for a tile kernel, which the manifest has.

    surroundings: dict[str, Any]
    at_start: Sequence[int]  # The arguments that are indexed from the start of their storage.


class UnknownName(UserError):
    """One that a later release may know."""

    def __init__(self, name: str) -> None:
        super().__init__(f"it has {json.dumps(name)}, which this release does not know")


def refuse_unknown(record: Mapping[str, Any], known: Iterable[str]) -> None:
    if unknown := record.keys() - set(known):
        raise UnknownName(min(unknown))


@contextlib.contextmanager
def blaming_file(path: str | os.PathLike[str]) -> Iterator[None]:
    """For taking apart the entries that only Python reads. The core has checked all others."""
    try:
        yield
    except UnknownName as error:
        raise UserError(f"{path} needs a newer warpweld: {error}.") from None
    except UserError:
        raise
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise UserError(f"{path} cannot be loaded as a saved model: it is malformed ({cause}).") from error


def read_json(file: _core.ModelFile, entry: str) -> Any:
    return json.loads(file.read(entry).tobytes())


def read_python_part(file: _core.ModelFile) -> PythonPart:
    record = read_json(file, PYTHON)
    refuse_unknown(record, (each.name for each in fields(PythonPart)))
    return PythonPart(**record)
