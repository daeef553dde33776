"""The gradient of `associative_scan`, which is a scan too.

Results follow y[t] = combine(y[t - 1], x[t]). So all that reaches y[t] is total[t] = gradient[t] + slopes[t] @ total[t + 1],
where slopes[t] are the derivatives of y[t + 1] by y[t]. Such affine steps compose associatively.
PyTorch's own rule takes memory for the square of the length, and leaves out the slopes between different tensors.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx

from warpweld import compat
from warpweld.lowering.value import math_dtype

Combine: TypeAlias = Callable[..., Sequence[Tensor]]  # Takes the earlier tensors, and then the later ones.
Slopes: TypeAlias = dict[tuple[int, int], Tensor]  # At (i, j), that of result j by the i-th earlier tensor.


def _delayed(x: Tensor, steps: int) -> Tensor:
    """With zeros at the end that is vacated. They reach no result."""
    return torch.constant_pad_nd(x, [0, 0] * (x.ndim - 1) + [steps, -steps])


def _variables(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]


def _pulled_back(
    results: Sequence[Tensor], seeds: dict[int, Tensor], variables: Sequence[Tensor]
) -> dict[int, Tensor]:
    """The gradients of those variables that the seeded results depend on."""
    roots = [j for j in seeds if results[j].requires_grad]
    places = [i for i, each in enumerate(variables) if each.requires_grad]
    if not roots:
        return {}
    found = torch.autograd.grad(
        [results[j] for j in roots],
        [variables[i] for i in places],
        [seeds[j].to(results[j].dtype) for j in roots],
        retain_graph=True,
        allow_unused=True,
    )
    return {i: each for i, each in zip(places, found, strict=True) if each is not None}


def _slopes(combine: Combine, xs: Sequence[Tensor], ys: Sequence[Tensor], seeded: Sequence[int]) -> Slopes:
    """Only those by which a gradient travels. A linear recurrence has one."""
    with torch.enable_grad():
        following = combine(*(earlier := _variables(ys)), *(_delayed(x, -1) for x in xs))
    slopes: Slopes = {}
    reached = list(seeded)
    for j in reached:  # It grows meanwhile.
        for i, slope in _pulled_back(following, {j: torch.ones_like(ys[j])}, earlier).items():
            slopes[i, j] = slope
            reached += [] if i in reached else [i]
    return slopes


def _totals(slopes: Slopes, gradients: dict[int, Tensor]) -> dict[int, Tensor]:
    """Scans the affine steps backwards. A step is a sparse matrix, with its offsets in a last column."""
    if not slopes:
        return gradients
    offsets = -1
    given = slopes | {(i, offsets): gradient for i, gradient in gradients.items()}
    entries = set(given)
    while (
        more := {(i, k) for (i, j), (same, k) in itertools.product(entries, entries) if j == same} - entries
    ):
        entries |= more
    order = sorted(entries)

    def compose(*operands: Tensor) -> list[Tensor]:
        first, second = (dict(zip(order, operands[start:], strict=False)) for start in (0, len(order)))

        def entry(i: int, k: int) -> Tensor:
            terms = [second[i, j] * first[j, k] for row, j in order if row == i and (j, k) in first]
            terms += [second[i, k].clone()] if k == offsets else []
            return functools.reduce(operator.add, terms) if terms else torch.zeros_like(second[i, k])

        return [entry(*each) for each in order]

    dtype = math_dtype(functools.reduce(torch.promote_types, (each.dtype for each in given.values())))
    zeros = torch.zeros_like(next(iter(slopes.values())))
    steps = [given.get(each, zeros).to(dtype).flip(0) for each in order]
    scanned = zip(order, compat.associative_scan(compose, steps, ()), strict=True)
    return {i: total.flip(0) for (i, k), total in scanned if k == offsets}


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, combine: Combine, *xs: Tensor) -> Any:
        ys = tuple(compat.associative_scan(combine, [x.detach() for x in xs], ()))
        ctx.combine = combine
        ctx.save_for_backward(*xs, *ys)
        ctx.set_materialize_grads(False)
        return ys

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        saved = [each.detach() for each in ctx.saved_tensors]
        xs, ys = saved[: len(gradients)], saved[len(gradients) :]
        given = {i: each for i, each in enumerate(gradients) if each is not None}
        totals = _totals(_slopes(ctx.combine, xs, ys, list(given)), given)
        with torch.enable_grad():
            again = ctx.combine(*(_delayed(y, 1) for y in ys), *(later := _variables(xs)))
        of_later = _pulled_back(again, totals, later)
        is_first = (torch.arange(xs[0].shape[0], device=xs[0].device) == 0).view(-1, *[1] * (xs[0].ndim - 1))
        return None, *(
            torch.where(is_first, totals.get(i, 0), of_later.get(i, 0)).to(x.dtype)
            if ctx.needs_input_grad[1 + i] and (i in totals or i in of_later)
            else None
            for i, x in enumerate(xs)
        )


def differentiable_scan(body: fx.GraphModule, xs: Sequence[Tensor], captured: Sequence[Any]) -> Any:
    """Captured tensors are the same at each step, so they are scanned along with the others, and stay as they are."""
    count = len(xs)
    tensors = (*xs, *(each for each in captured if each is not None))
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    carried = [x.expand(shape) for x in tensors]

    def combine(*operands: Tensor) -> list[Tensor]:
        earlier, later = operands[: len(carried)], operands[len(carried) :]
        constants = iter(later[count:])
        results = body(
            *earlier[:count], *later[:count], *(x if x is None else next(constants) for x in captured)
        )
        pairs = zip((*results, *later[count:]), later, strict=True)
        return [result.to(like.dtype, copy=True) for result, like in pairs]

    return tuple(
        y if y.shape == x.shape else torch.empty_like(x).copy_(y[tuple(map(slice, x.shape))])
        for x, y in zip(xs, _Scan.apply(combine, *carried), strict=False)
    )


def _can_carry(xs: Sequence[Any], captured: Sequence[Any]) -> bool:
    tensors = (*xs, *captured)
    if not all(isinstance(x, Tensor) and x.device == xs[0].device for x in tensors):
        return False
    if any(
        x.is_complex() or compat.is_transformed(x) or any(map(compat.depends_on_data, x.shape))
        for x in tensors
    ):
        return False
    if any(x.ndim != xs[0].ndim for x in xs) or any(x.ndim >= xs[0].ndim for x in captured):
        return False
    try:
        torch.broadcast_shapes(*(x.shape for x in tensors))
    except RuntimeError:
        return False
    return True


def make_differentiable(module: fx.GraphModule, node: fx.Node) -> bool:
    """For a node of Dynamo's. Returns whether it has changed."""
    arguments: Any = node.args
    body, xs, captured = arguments
    parameters = module.get_submodule(body.target).graph.find_nodes(op="placeholder")[2 * len(xs) :]  # type: ignore[operator, union-attr]
    captured = [
        each if parameter.users else None for each, parameter in zip(captured, parameters, strict=True)
    ]
    if not _can_carry(*([compat.value_of(x) for x in each if x is not None] for each in (xs, captured))):
        return False
    node.target, node.args = differentiable_scan, (body, xs, captured)
    return True
