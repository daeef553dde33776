"""The weights of a saved model, from its file or from the caller's replacements."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from warpweld import _core
from warpweld.errors import UserError
from warpweld.runtime import runtime

_VECTOR_BYTES = 16


def _replacement(names: Sequence[str], given: Mapping[str, Tensor]) -> tuple[str, Tensor] | None:
    found = [(name, given[name]) for name in names if name in given]
    for name, tensor in found:
        if not isinstance(tensor, Tensor):
            raise UserError(f"the replacement of '{name}' is a {type(tensor).__name__}, not a tensor.")
        if not (tensor.is_set_to(found[0][1]) or torch.equal(tensor, found[0][1])):
            raise UserError(f"'{found[0][0]}' and '{name}' are one weight, but have two replacements.")
    return found[0] if found else None


def _stored_replacement(
    file: _core.ModelFile, weight: dict[str, Any], name: str, tensor: Tensor, device: torch.device
) -> Tensor:
    entry, order = weight["names"][0], weight["order"]
    dtype, shape = getattr(torch, file.dtype(entry)), [file.shape(entry)[axis] for axis in _inverse(order)]
    if (tensor.dtype, list(tensor.shape)) != (dtype, shape):
        raise UserError(
            f"the weight '{name}' is {dtype} of shape {shape}, but its replacement is {tensor.dtype} of shape {list(tensor.shape)}."
        )
    return tensor.detach().resolve_conj().resolve_neg().permute(order).contiguous().to(device)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _empty(file: _core.ModelFile, entry: str, device: torch.device) -> Tensor:
    return torch.empty(file.shape(entry), dtype=getattr(torch, file.dtype(entry)), device=device)


def _mapped(file: _core.ModelFile, entry: str) -> Tensor:
    dtype, shape = getattr(torch, file.dtype(entry)), file.shape(entry)
    if 0 in shape:
        return _empty(file, entry, torch.device("cpu"))
    return torch.from_numpy(file.read(entry)).view(dtype).view(shape)


def _uploaded(file: _core.ModelFile, entries: Sequence[str], device: torch.device) -> dict[str, Tensor]:
    tensors = {entry: _empty(file, entry, device) for entry in entries}
    places = [(entry, tensor.data_ptr(), tensor.nbytes) for entry, tensor in tensors.items()]
    file.upload(runtime(), device.index, torch.cuda.current_stream(device).cuda_stream, places)
    return tensors


def load_weights(
    file: _core.ModelFile,
    weights: Sequence[dict[str, Any]],
    given: Mapping[str, Tensor],
    device: torch.device,
) -> list[Tensor]:
    stored = {
        weight["names"][0]: _stored_replacement(file, weight, *replacement, device)
        for weight in weights
        if (replacement := _replacement(weight["names"], given))
    }
    rest = [weight["names"][0] for weight in weights if weight["names"][0] not in stored]
    if device.type == "cuda":
        stored |= _uploaded(file, rest, device)
    else:
        stored |= {entry: _mapped(file, entry) for entry in rest}
    aligned = {entry: x.clone() if x.data_ptr() % _VECTOR_BYTES else x for entry, x in stored.items()}
    return [aligned[weight["names"][0]].permute(_inverse(weight["order"])) for weight in weights]
