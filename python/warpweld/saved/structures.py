"""How a model's tensors are nested in its arguments and results, as JSON that names no class to import.

{"leaf": 3}                                the fourth tensor or dynamic integer
{"constant": value}                        fixed by the export
{"tuple": [...]}, {"list": [...]}
{"dict": [[key, ...], ...]}
{"record": [[key, ...], ...], "name": ""}  an instance of any other class
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from warpweld.errors import UserError
from warpweld.saved import values

Structure = dict[str, Any]

_CPU = torch.device("cpu")


class Record(tuple[Any, ...]):
    """Stands for a result of one of the model's own classes. It has the fields by position, key and attribute."""

    def __new__(cls, fields: Mapping[Any, Any]) -> "Record":
        record = super().__new__(cls, fields.values())
        vars(record).update((str(key), value) for key, value in fields.items())
        return record

    def __getitem__(self, key: Any) -> Any:
        return vars(self)[key] if isinstance(key, str) else super().__getitem__(key)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (vars(self),)

    def __repr__(self) -> str:
        return f"Record({', '.join(f'{key}={value!r}' for key, value in vars(self).items())})"


def build(structure: Structure, leaves: Sequence[Any]) -> Any:
    if "leaf" in structure:
        return leaves[structure["leaf"]]
    if "constant" in structure:
        return values.decode(structure["constant"], _CPU)
    if "tuple" in structure:
        return tuple([build(part, leaves) for part in structure["tuple"]])
    if "list" in structure:
        return [build(part, leaves) for part in structure["list"]]
    if "dict" in structure:
        return {key: build(part, leaves) for key, part in structure["dict"]}
    return Record({key: build(part, leaves) for key, part in structure["record"]})


def _field(record: Any, key: Any, name: str) -> Any:
    try:
        return record[key] if isinstance(record, Mapping) or isinstance(key, int) else getattr(record, key)
    except (LookupError, AttributeError, TypeError):
        raise UserError(f"the argument {name} has no field {key!r}.") from None


def _take_apart(structure: Structure, value: Any, name: str, leaves: list[Any]) -> None:
    if "leaf" in structure:
        leaves.append(value)
    elif "constant" in structure:
        fixed = build(structure, ())
        if type(value) is not type(fixed) or values.encode(value) != structure["constant"]:
            raise UserError(f"the argument {name} was fixed at {fixed!r} when the model was exported.")
    elif "record" in structure:
        for key, part in structure["record"]:
            _take_apart(part, _field(value, key, name), f"{name}.{key}", leaves)
    elif "dict" in structure:
        keys = [key for key, _ in structure["dict"]]
        if not isinstance(value, Mapping) or value.keys() != set(keys):
            raise UserError(f"the argument {name} must be a dict with the keys {keys}.")
        for key, part in structure["dict"]:
            _take_apart(part, value[key], f"{name}[{key!r}]", leaves)
    else:
        (parts,) = structure.values()
        if not isinstance(value, tuple | list) or len(value) != len(parts):
            raise UserError(f"the argument {name} must be a tuple or a list of {len(parts)} items.")
        for i, part in enumerate(parts):
            _take_apart(part, value[i], f"{name}[{i}]", leaves)


def leaves_of(
    parameters: Sequence[tuple[str, Structure]],
    positional: int,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> list[Any]:
    """The first parameters, so many, may be given by position."""
    rest = parameters[len(args) :]
    if len(args) > positional or len(kwargs) != len(rest) or any(name not in kwargs for name, _ in rest):
        names = [name for name, _ in parameters]
        taken = ", ".join([*names[:positional], *(f"{name}=" for name in names[positional:])])
        given = ", ".join([f"{len(args)} by position", *(f"{name}=" for name in kwargs)])
        raise UserError(f"the model takes ({taken}), but was given {given}.")
    leaves: list[Any] = []
    for place, (name, structure) in enumerate(parameters):
        _take_apart(structure, args[place] if place < len(args) else kwargs[name], name, leaves)
    return leaves
