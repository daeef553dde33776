"""Recognises elementwise and harmless operators in Dynamo's graphs."""

from collections.abc import Collection

import torch
from torch import Tensor, fx

from warpweld import compat
from warpweld.attention.spelling import has_shape, name_of, subject, writes_in_place

# These and their derivatives have lowerings.
_ELEMENTWISE = """add sub rsub mul div truediv true_divide neg abs pow square sqrt rsqrt reciprocal exp exp2 expm1
    log log2 log1p sin cos tanh erf sigmoid relu leaky_relu softplus silu gelu clamp clip clamp_min clamp_max
    max min maximum minimum where masked_fill lt le gt ge eq ne and or invert logical_and logical_or logical_not"""
_COPIES = "to float half bfloat16 type type_as clone contiguous"

# No form of these writes to a tensor unless `writes_in_place` sees it. Others do, with no sign in their name, their
# schema or a tensor's version: `batch_norm` updates its statistics.
_HARMLESS = f"""{_ELEMENTWISE} {_COPIES}
    getitem size dim numel stride item detach view view_as reshape reshape_as flatten unflatten squeeze unsqueeze
    expand expand_as broadcast_to t transpose swapaxes swapdims permute movedim moveaxis narrow select diagonal unfold
    split chunk unbind tensor_split cat concat concatenate stack pad repeat repeat_interleave tile roll flip tril triu
    gather index_select take_along_dim embedding one_hot bucketize meshgrid interpolate
    zeros_like ones_like full_like empty_like rand_like randn_like new_zeros new_ones new_full new_empty new_tensor
    as_tensor bool int long double radd rmul rdiv rtruediv rpow floordiv floor_divide mod remainder fmod xor
    multiply divide subtract negative bitwise_and bitwise_or bitwise_not floor ceil round trunc sign lerp addcmul
    isnan isinf isfinite nan_to_num elu selu celu relu6 hardtanh hardswish hardsigmoid mish logsigmoid glu dropout
    sum mean var std amax amin any all norm vector_norm cumsum logsumexp softmax log_softmax normalize
    layer_norm rms_norm group_norm linear matmul mm bmm addmm baddbmm einsum outer conv1d conv2d conv3d
    avg_pool1d avg_pool2d max_pool1d max_pool2d adaptive_avg_pool2d scaled_dot_product_attention"""


def only_computes(node: fx.Node) -> bool:
    """Whether the node surely changes no tensor and no mode."""
    if node.op in ("placeholder", "get_attr") or node.target is getattr:
        return True
    if name_of(node) in _HARMLESS.split():
        return not writes_in_place(node)
    home = getattr(node.target, "__module__", None) or ""
    is_standard = home.partition(".")[0] in ("torch", "_operator", "math") and not home.startswith(
        "torch._ops"
    )
    makes_a_value = isinstance(compat.value_of(node), (Tensor, *compat.SYMBOLIC_NUMBERS))
    takes_only_numbers = all(
        isinstance(compat.value_of(each), compat.SYMBOLIC_NUMBERS) for each in node.all_input_nodes
    )
    return is_standard and makes_a_value and takes_only_numbers


def is_copy(node: fx.Node) -> bool:
    """Whether the node has the values of its first argument, in a floating-point type that is no less than 16 bits."""
    if name_of(node) not in _COPIES.split() or not isinstance(subject(node), fx.Node):
        return False
    source, result = compat.value_of(subject(node)), compat.value_of(node)
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    return (
        isinstance(result, Tensor)
        and result.dtype in dtypes
        and source.dtype in dtypes
        and result.device == source.device
    )


def is_elementwise(node: fx.Node, scores: Collection[fx.Node]) -> bool:
    """Whether a node that uses some of `scores` can be computed for each score alone, and changes nothing else."""
    if is_copy(node):
        return subject(node) in scores
    shape = next(compat.value_of(each).shape for each in node.all_input_nodes if each in scores)
    keeps_shape = has_shape(node, shape) and not compat.value_of(node).is_complex()
    changes_others = node.kwargs.get("out") is not None or (
        writes_in_place(node) and subject(node) not in scores
    )
    is_reduction = name_of(node) in ("max", "min") and len(node.all_input_nodes) < 2
    return name_of(node) in _ELEMENTWISE.split() and keeps_shape and not changes_others and not is_reduction
