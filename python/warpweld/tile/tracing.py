"""Calls of tile kernels as PyTorch's operators, so that `torch.compile` and `warpweld.jit` can trace them.

`tile` is what Dynamo records. It is taken apart where tensors are known to share memory or not: into `run_tile`,
which only returns new tensors, or into `run_tile_`, which only writes to given ones.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from warpweld import host
from warpweld.errors import UserError
from warpweld.tile.buffers import Argument
from warpweld.tile.launcher import Launcher

# A kernel's key, and for each argument its name and a letter: a tensor, an integer or a real.
Handle = tuple[str, tuple[str, ...], str]

READ = -1  # For a place among what is written.
WHOLE = -1  # For a view's number of axes.

_kernels: weakref.WeakValueDictionary[str, Launcher] = weakref.WeakValueDictionary()
_traced: dict[str, Launcher] = {}  # A compiled graph holds only the key.
_serials = itertools.count()


def register(kernel: Launcher) -> Handle:
    # A graph in a cache on disk may meet another kernel under the same key, but only one that it suits.
    interface = [
        (each.shape, each.strides, each.dtype, each in kernel.written)
        if isinstance(each, Argument)
        else each.dtype
        for each in (*kernel.inputs, *kernel.outputs)
    ]
    digest = hashlib.sha256(repr((kernel.names, interface)).encode()).hexdigest()[:16]
    key = f"{kernel.prim_func.name}_{next(_serials)}_{digest}"
    _kernels[key] = kernel
    return key, kernel.names, kernel.kinds


def kernel_of(key: str) -> Launcher:
    return _kernels[key]


def is_watched(argument: Any) -> bool:
    """Whether it is a tensor whose class must see each operator, as a fake one's does."""
    return isinstance(argument, Tensor) and type(argument).__torch_dispatch__ is not Tensor.__torch_dispatch__


def call(handle: Handle, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Dynamo traces this."""
    key, names, kinds = handle
    if len(args) + len(kwargs) != len(names):
        raise UserError(
            f"the kernel takes {len(names)} arguments ({', '.join(names)}), but is given {len(args) + len(kwargs)}."
        )
    given = [*args, *[kwargs[name] for name in names[len(args) :]]]
    tensors, integers, reals = [
        [each for each, kind in zip(given, kinds, strict=True) if kind == wanted] for wanted in "tir"
    ]
    outputs = torch.ops.warpweld.tile(key, tensors, [each + 0 for each in integers], reals)
    return outputs[0] if len(outputs) == 1 else list(outputs) or None


def _arguments(
    kernel: Launcher, tensors: Sequence[Tensor], integers: Sequence[Any], reals: Sequence[float]
) -> list[Any]:
    sources = {"t": iter(tensors), "i": iter(integers), "r": iter(reals)}
    return [next(sources[kind]) for kind in kernel.kinds]


def _empty_outputs(
    key: str, tensors: Sequence[Tensor], integers: Sequence[Any], reals: Sequence[float]
) -> list[Tensor]:
    kernel = _kernels[key]
    device = tensors[0].device if tensors else kernel.device
    layouts = kernel.output_layouts(_arguments(kernel, tensors, integers, reals))
    return [
        torch.empty_strided(sizes, strides, dtype=dtype, device=device) for sizes, strides, dtype in layouts
    ]


def _holder(group: Sequence[Tensor]) -> Tensor:
    """One tensor that spans all of these, which share a storage."""
    bases = [host.base_of(each) for each in group]
    if all(each is bases[0] for each in bases):
        return bases[0]
    if any(each.dtype != group[0].dtype for each in group):
        raise UserError(
            "in a traced function, a kernel cannot write memory that it also gets as another dtype."
        )
    starts = [each.storage_offset() for each in group]
    spans = [
        sum((size - 1) * stride for size, stride in zip(each.shape, each.stride(), strict=True)) + 1
        for each in group
    ]
    start = functools.reduce(torch.sym_min, starts)
    end = functools.reduce(torch.sym_max, map(operator.add, starts, spans), start)
    return group[0].as_strided((end - start,), (1,), start)


@torch.no_grad()
def _take_apart(key: str, tensors: list[Tensor], integers: list[Any], reals: list[float]) -> list[Tensor]:
    kernel = _traced[key] = _kernels[key]
    declared = [each for each in kernel.inputs if isinstance(each, Argument)]
    targets = [tensor for tensor, each in zip(tensors, declared, strict=True) if each in kernel.written]
    if not targets:
        return list(torch.ops.warpweld.run_tile(key, tensors, integers, reals))

    # A compiler may give each operand memory of its own, and loses the offsets of some views. So what is written
    # travels whole, with a description of each view of it.
    outputs = _empty_outputs(key, tensors, integers, reals)
    storages = dict.fromkeys(each.untyped_storage() for each in targets)
    groups = [[each for each in tensors if each.untyped_storage() is storage] for storage in storages]
    written = [*map(_holder, groups), *outputs]
    read, places = [], []
    views: list[Any] = []
    for tensor in tensors:
        if tensor.untyped_storage() not in storages:
            read.append(tensor)
            places.append(READ)
            continue
        places.append(list(storages).index(tensor.untyped_storage()))
        if tensor is (holder := written[places[-1]]):
            views.append(WHOLE)
        else:
            views += [
                tensor.ndim,
                tensor.storage_offset() - holder.storage_offset(),
                *tensor.shape,
                *tensor.stride(),
            ]
    torch.ops.warpweld.run_tile_(key, read, written, places, views, integers, reals)
    return outputs


def _run(key: str, tensors: list[Tensor], integers: list[int], reals: list[float]) -> list[Tensor]:
    kernel = _kernels[key]
    result = kernel.run(_arguments(kernel, tensors, integers, reals))
    return [result] if isinstance(result, Tensor) else result or []


def _run_in_place(
    key: str,
    read: list[Tensor],
    written: list[Tensor],
    places: list[int],
    views: list[int],
    integers: list[int],
    reals: list[float],
) -> None:
    kernel, unwritten, numbers = _kernels[key], iter(read), iter(views)

    def tensor_at(place: int) -> Tensor:
        if place == READ:
            return next(unwritten)
        if (rank := next(numbers)) == WHOLE:
            return written[place]
        offset = next(numbers)
        sizes, strides = (list(itertools.islice(numbers, rank)) for _ in range(2))
        return written[place].as_strided(sizes, strides, written[place].storage_offset() + offset)

    tensors = [tensor_at(place) for place in places]
    given = _arguments(kernel, tensors, integers, reals)
    values = dict(zip([*kernel.inputs, *kernel.outputs], [*given, *written[max(places) + 1 :]], strict=True))
    kernel.without_outputs.run([values[each] for each in kernel.prim_func.parameters])


_SCALARS = "SymInt[] integers, float[] reals"
_library = torch.library.Library("warpweld", "FRAGMENT")
_library.define(f"tile(str kernel, Tensor[] tensors, {_SCALARS}) -> Tensor[]")
_library.impl("tile", _take_apart, "CompositeImplicitAutograd")
for _name, _signature, _real, _fake in (
    ("run_tile", f"(str kernel, Tensor[] tensors, {_SCALARS}) -> Tensor[]", _run, _empty_outputs),
    (
        "run_tile_",
        f"(str kernel, Tensor[] read, Tensor(a!)[] written, int[] places, SymInt[] views, {_SCALARS}) -> ()",
        _run_in_place,
        lambda *_: None,
    ),
):
    _library.define(_name + _signature, tags=[torch.Tag.needs_exact_strides])
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"warpweld::{_name}", _fake, lib=_library)
