"""`torch.nn.attention.flex_attention`, whose `score_mod` and `mask_mod` are functions of one score's position."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from warpweld import compat
from warpweld.attention.checkpoints import standing_for
from warpweld.attention.elementwise import is_elementwise
from warpweld.attention.function import Blocks, Variant, attend, can_fuse, excuse
from warpweld.attention.operators import memory_order
from warpweld.attention.repeated_heads import read_as_groups
from warpweld.attention.spelling import name_of
from warpweld.compat import pytree
from warpweld.errors import notify_once
from warpweld.lowering.table import EXCUSES, STAND_INS
from warpweld.trace import Step

_BLOCK_UNIT = 64  # The rows of a warpgroup.
_WHOLE_PROBLEM = 2**30  # The size of the one block that stands for no mask.
_BINARY = """add sub rsub mul div truediv true_divide floordiv floor_divide mod remainder fmod pow
    lt le gt ge eq ne and or xor"""
_ZEROS = {torch.SymBool: False, torch.SymInt: 0, torch.SymFloat: 0.0}


class _Formula(fx.Interpreter):
    """Runs a `score_mod` or a `mask_mod` under `vmap`, which casts a number to the dtype of its result and fails if
    that number is symbolic."""

    def run_node(self, node: fx.Node) -> Any:
        given = self.fetch_args_kwargs_from_env(node)
        tensor = next((x for x in pytree.tree_leaves(given) if isinstance(x, Tensor)), None)
        if name_of(node) not in _BINARY.split() or tensor is None:
            return super().run_node(node)

        def as_tensor(number: Any) -> Tensor:
            dtype = torch.result_type(tensor, _ZEROS[type(number)])
            return torch.scalar_tensor(number, dtype=dtype, device=tensor.device)

        args, kwargs = given
        operands = {name: x for name, x in kwargs.items() if name != "alpha"}
        args, operands = pytree.tree_map_only(compat.SYMBOLIC_NUMBERS, as_tensor, (args, operands))
        return getattr(self, node.op)(node.target, args, kwargs | operands)


def _over_positions(
    formula: fx.GraphModule, products: Tensor, scores: Sequence[Tensor], captures: Sequence[Any]
) -> Tensor:
    function: Callable[..., Tensor] = _Formula(formula).run
    for axis in reversed(range(4)):
        positions = (0 if each == axis else None for each in range(4))
        function = torch.vmap(function, in_dims=(*[0] * len(scores), *positions, *[None] * len(captures)))
    with compat.indexing_under_vmap():
        return function(
            *scores, *(torch.arange(size, device=products.device) for size in products.shape), *captures
        )


def _blocks(block_mask: Sequence[Any], q: Tensor, k: Tensor) -> Blocks:
    """Lists that the kernels cannot follow are ignored, as eager ignores all lists."""
    queries, keys = map(int, block_mask[-3:-1])
    if _WHOLE_PROBLEM in (queries, keys) or queries % _BLOCK_UNIT or keys % _BLOCK_UNIT:
        return Blocks()
    batch, heads = q.shape[:2]
    by_queries, by_keys = (
        [x for x in lists if x is not None] for lists in (block_mask[2:6], block_mask[6:10])
    )

    def cover(lists: Sequence[Tensor], size: int, length: int) -> bool:
        return all(
            x.ndim == 3 + i % 2
            and x.shape[0] in (1, batch)
            and x.shape[1] in (1, heads)
            and x.shape[2] * size >= length
            for i, x in enumerate(lists)
        )

    if not cover(by_queries, queries, q.shape[2]) or not cover(by_keys, keys, k.shape[2]):
        return Blocks()
    return Blocks(
        queries,
        keys,
        *([x.int().expand(batch, heads, *x.shape[2:]) for x in lists] for lists in (by_queries, by_keys)),
    )


def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    options: Any,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
    *,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, None]:
    count = len(score_captures)

    def change(products: Tensor, *captures: Any) -> Tensor:
        return _over_positions(score_mod, products, [products * scale], captures[:count])

    def mask(products: Tensor, *captures: Any) -> Tensor:
        return _over_positions(block_mask[-1], products, [], captures[count:]).bool()

    variant = Variant(
        change, [*score_captures, *mask_captures], mask, blocks=_blocks(block_mask, q, k), is_formula=True
    )
    k, v = (x.expand(q.shape[0], *x.shape[1:]) for x in (k, v))
    call = q, k, v, score_mod, block_mask, scale, options, score_captures, mask_captures
    with standing_for(lambda *operands: [(compat.FLEX_OPERATORS[0], call)]):
        out, log_sum_exp = attend(q.to(dtype), k.to(dtype), v.to(dtype), variant, memory_order(q))
    return out, log_sum_exp / math.log(2), None


def _is_elementwise(score_mod: Any) -> bool:
    first, *others = score_mod.graph.nodes
    scores = {first}
    for node in others:
        if node.op != "output" and any(each in scores for each in node.all_input_nodes):
            if not is_elementwise(node, scores):
                return False
            scores.add(node)
    return True


def _can_fuse(module: fx.GraphModule, node: fx.Node) -> bool:
    arguments: Any = node.args
    q, k, v = map(compat.value_of, arguments[:3])
    out = compat.value_of(node)[0]
    wants_maxima = any(
        user.target is not operator.getitem or (user.args[1] == 2 and user.users) for user in node.users
    )
    lacks_lists = out.requires_grad and arguments[4][6] is None  # PyTorch has an error for that.
    is_elementwise = _is_elementwise(module.get_submodule(arguments[3].target))
    if not is_elementwise or wants_maxima or lacks_lists or node.kwargs:
        return False
    captures = [compat.value_of(each) for each in node.all_input_nodes]
    if not can_fuse(q, k, v, captures, out.dtype, out.requires_grad):
        return False
    # Eager multiplies in float32, so keys lose nothing there that the queries' dtype cannot hold.
    keeps_keys = k.dtype in (q.dtype, out.dtype) or k.dtype.itemsize == 1
    return bool(keeps_keys and k.shape[1] == v.shape[1] and v.shape[0] in (1, q.shape[0]))


def _excuse(step: Step) -> str:
    q, _, v = (operand.type for operand in step.args[:3])
    return excuse(q, v, "flex_attention is fused if score_mod is elementwise and max_scores is not asked for")


EXCUSES.update(dict.fromkeys(compat.FLEX_OPERATORS, _excuse))


def _notify_of_memory(reason: str) -> None:
    notify_once(f"flex_attention holds all its scores in memory, because {reason}.")


def fuse(module: fx.GraphModule, node: fx.Node) -> bool:
    if not _can_fuse(module, node):
        return False
    captured = pytree.tree_leaves(node.args[7:8])
    if compat.value_of(node)[0].requires_grad and any(
        isinstance(x, fx.Node) and getattr(compat.value_of(x), "requires_grad", False) for x in captured
    ):
        _notify_of_memory("a tensor that its score_mod reads requires a gradient")
    node.target = flex_attention
    node.kwargs = {"dtype": compat.value_of(node)[0].dtype}
    read_as_groups(node)
    return True


def _unfused_forward(step: Step) -> Callable[..., Any]:
    _notify_of_memory(f"it runs in ATen: {_excuse(step)}")
    return step.target  # type: ignore[no-any-return]


def _unfused_backward(step: Step) -> Callable[..., Any]:
    """PyTorch gives a captured tensor a gradient only if it requires one, which a saved view no longer does."""
    joint = step.args[8].target
    gradients = joint.graph.output_node().args[0][5:]  # After those of the score and its four coordinates.

    def backward(*args: Any) -> Any:
        *operands, captured, of_mask = args
        pairs = zip(captured, gradients, strict=True)
        wanting = tuple(x.detach().requires_grad_() if gradient is not None else x for x, gradient in pairs)
        return step.target(*operands, wanting, of_mask)

    return backward


STAND_INS.update(zip(compat.FLEX_OPERATORS, (_unfused_forward, _unfused_backward), strict=True))
