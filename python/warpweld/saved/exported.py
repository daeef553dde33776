"""Takes an exported program apart: into weights, the nesting of its arguments, and a trace of flat arguments."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from warpweld import compat
from warpweld.attention import scaled_dot_product
from warpweld.compat import export, pytree
from warpweld.errors import UserError
from warpweld.frontend.passes import Pass, trace_passes
from warpweld.lowering.table import aten
from warpweld.options import Options
from warpweld.saved import values
from warpweld.saved.sizes import DynamicSizes
from warpweld.saved.structures import Structure

# Attention is found by the methods that programs call. These take the arguments of their operators.
_METHODS = """expand.default reshape.default view.default transpose.int permute.default unsqueeze.default squeeze.dim
    flatten.using_ints contiguous.default clone.default to.dtype type_as.default matmul.default bmm.default
    softmax.int add.Tensor sub.Tensor mul.Tensor div.Tensor neg.default tanh.default masked_fill.Scalar
    masked_fill.Tensor repeat_interleave.self_int"""
_FUNCTIONS: dict[Any, Any] = {
    aten.scaled_dot_product_attention.default: torch.nn.functional.scaled_dot_product_attention,
    aten.dropout.default: torch.dropout,
    aten.where.self: torch.where,
}

# These give the same values whether or not they know that a size is 1.
_LAYOUT_ONLY = """aten::contiguous aten::reshape aten::reshape_as aten::flatten aten::copy_ aten::matmul aten::linear
    aten::einsum aten::repeat_interleave aten::scaled_dot_product_attention"""


def memory_order(tensor: Tensor) -> list[int]:
    """The axes from the outermost to the innermost if it is dense, and otherwise as they come."""
    sizes, strides = (
        [compat.hint_of(n, default=2) for n in each] for each in (tensor.shape, tensor.stride())
    )
    layout = torch.empty_strided(sizes, strides, device="meta")
    order = sorted(range(tensor.ndim), key=lambda axis: -strides[axis])
    return order if not layout.is_contiguous() and layout.permute(order).is_contiguous() else sorted(order)


@dataclass(eq=False)
class Weight:
    names: list[str]
    tensor: Tensor


@dataclass(frozen=True)
class _Leaf:
    value: Any  # A node, or a constant.


def _structure(value: Any, name: str, leaves: dict[str, fx.Node]) -> Structure:
    if isinstance(value, _Leaf):
        if not isinstance(value.value, fx.Node):
            return {"constant": values.encode(value.value)}
        leaves[name] = value.value
        return {"leaf": len(leaves) - 1}
    children, _ = pytree.tree_flatten_with_path(value, is_leaf=lambda each: each is not value)
    parts = [
        (*astuple(cast(Any, key)), _structure(child, f"{name}{key}", leaves)) for (key,), child in children
    ]
    if type(value) in (tuple, list):
        return {type(value).__name__: [part for _, part in parts]}
    if not all(isinstance(key, str | int) for key, _ in parts):
        raise UserError(f"{name} has a key that is neither a string nor an integer.")
    is_plain = isinstance(value, Mapping) and type(value).__module__ in ("builtins", "collections")
    return {"dict": parts} if is_plain else {"record": parts, "name": type(value).__name__}


def _is_fixed(placeholder: fx.Node) -> bool:
    value = compat.value_of(placeholder)
    return not isinstance(value, Tensor) and not compat.is_symbolic(value)


def _respelled(graph: fx.Graph, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
    is_aten = isinstance(target, compat.OpOverload) and target.namespace == "aten"
    if is_aten and target.__name__ in _METHODS.split() and isinstance(args[0], fx.Node):
        if isinstance(compat.value_of(args[0]), Tensor):
            return graph.call_method(target.__name__.partition(".")[0], args, kwargs)
    elif target is aten.slice.Tensor and not kwargs:
        with_defaults = args + (0, None, None, None)[len(args) - 1 :]
        source, axis, *bounds = with_defaults
        before = [slice(None)] * (axis % compat.value_of(source).ndim)
        return graph.call_function(operator.getitem, (source, (*before, slice(*bounds))))
    return graph.call_function(_FUNCTIONS.get(target, target), args, kwargs)


def _guard_squeezed(x: Tensor, dim: Any = None) -> None:
    """Tracing keeps a dynamic axis without a guard, but eager drops it in a call where its size is 1."""
    axes = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    for axis in axes if x.ndim else ():
        bool(x.shape[axis] != 1)


@contextlib.contextmanager
def _for_any_device() -> Iterator[None]:
    """No operator is chosen that only the CPU has, and attention that is not fused becomes products."""
    attention = {aten.scaled_dot_product_attention.default: scaled_dot_product.as_products}
    with export.without_cpu_libraries(), compat.replaced_composites(attention):
        yield


class Exported:
    """The trace's arguments are the `inputs` and then the `weights`, all on one device."""

    def __init__(self, program: ExportedProgram) -> None:
        self._module = export.module_for_any_layout(program)
        placeholders = self._module.graph.find_nodes(op="placeholder")
        given = [_Leaf(compat.value_of(node) if _is_fixed(node) else node) for node in placeholders]
        args, kwargs = pytree.tree_unflatten(given, program.call_spec.in_spec)
        names = [*export.parameter_names(program), *(f"argument_{i}" for i in range(len(args)))][: len(args)]
        self.inputs: dict[str, fx.Node] = {}
        self.positional = len(args)
        self.parameters = [
            (name, _structure(value, name, self.inputs))
            for name, value in (*zip(names, args, strict=True), *kwargs.items())
        ]
        self._outputs: dict[str, fx.Node] = {}
        returned = map(_Leaf, pytree.tree_leaves(self._module.graph.output_node().args))
        self.results = _structure(
            pytree.tree_unflatten(returned, program.call_spec.out_spec), "result", self._outputs
        )

        self._weight_of = self._find_weights()
        self.weights = list(dict.fromkeys(self._weight_of.values()))
        examples = [*map(compat.value_of, self.inputs.values()), *(weight.tensor for weight in self.weights)]
        devices = [each.device for each in examples if isinstance(each, Tensor) and each.is_cuda]
        self._device = devices[0] if devices else torch.device("cpu")
        self.sizes = DynamicSizes(dict(self._given_sizes()), program.range_constraints)

    def _attribute(self, node: fx.Node) -> Any:
        return functools.reduce(getattr, str(node.target).split("."), self._module)

    def _find_weights(self) -> dict[fx.Node, Weight]:
        by_memory: dict[Any, Weight] = {}
        found = {}
        for node in self._module.graph.find_nodes(op="get_attr"):
            if not isinstance(tensor := self._attribute(node), Tensor):
                continue
            if not compat.is_plain_tensor(tensor) or tensor.is_meta or tensor.is_quantized:
                kind = (
                    "on the meta device"
                    if tensor.is_meta
                    else f"a {type(tensor).__name__} of {tensor.layout}"
                )
                raise UserError(
                    f"'{node.target}' is {kind}, and only the values of plain tensors can be saved."
                )
            key = (
                tensor.data_ptr(),
                tensor.device,
                tensor.dtype,
                tensor.shape,
                tensor.stride(),
                tensor.is_conj(),
            )
            weight = found[node] = by_memory.setdefault(key, Weight([], tensor.detach()))
            if node.target not in weight.names:
                weight.names.append(str(node.target))
        return found

    def _given_sizes(self) -> Iterator[tuple[str, Any]]:
        for name, node in self.inputs.items():
            value = compat.value_of(node)
            if isinstance(value, Tensor):
                yield from ((f"{name}.shape[{axis}]", size) for axis, size in enumerate(value.shape))
            elif isinstance(value, torch.SymInt):
                yield name, value
            else:
                raise UserError(
                    f"the argument {name} is a {type(value).__name__}, and only integers may change."
                )

    def _fake(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return self.sizes.renewed(value)
        shape, strides, stride = [*map(self.sizes.renewed, value.shape)], [1] * value.ndim, 1
        for axis in reversed(memory_order(value)):
            strides[axis], stride = stride, stride * shape[axis]
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=self._device)

    def _flattened(self) -> tuple[fx.GraphModule, list[Any]]:
        """A graph like Dynamo's, whose nodes have values with the new sizes."""
        graph, root = fx.Graph(), torch.nn.Module()

        def placeholder(name: str, value: Any) -> fx.Node:
            compat.set_value(node := graph.placeholder(name), self._fake(value))
            node.target = node.name  # Which is unique, and an identifier.
            return node

        copies: dict[fx.Node, Any] = {
            node: placeholder(node.name, compat.value_of(node)) for node in self.inputs.values()
        }
        weights = {each: placeholder(each.names[0].replace(".", "_"), each.tensor) for each in self.weights}
        copies |= {node: weights[weight] for node, weight in self._weight_of.items()}
        arguments = [compat.value_of(node) for node in graph.nodes]

        def copied(each: Any) -> Any:
            if isinstance(each, fx.Node):
                return copies[each]
            return self._device if isinstance(each, torch.device) else each

        for node in self._module.graph.nodes:
            if node in copies or node.op == "output" or node.target is aten._assert_tensor_metadata.default:
                continue
            if node.op == "placeholder":
                copies[node] = compat.value_of(node)
            elif node.op == "get_attr":
                setattr(root, node.name, self._attribute(node))
                copies[node] = graph.get_attr(node.name)
                compat.set_value(copies[node], self._attribute(node))
            else:
                args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), copied)
                copies[node] = self._call(graph, node, args, dict(kwargs))
        graph.output([copies[node] for node in self._outputs.values()])
        return fx.GraphModule(root, graph), arguments

    def _call(self, graph: fx.Graph, node: fx.Node, args: Any, kwargs: dict[str, Any]) -> fx.Node | None:
        given, named = fx.node.map_arg((args, kwargs), compat.value_of)
        # What holds for the sizes of the arguments becomes a guard, which is checked before anything runs.
        if export.is_guard(node):
            self._attribute(node)(*given)
            return None
        if node.target is aten._assert_scalar.default and not compat.depends_on_data(given[0]) and given[0]:
            return None
        if node.op != "call_function" or compat.is_control_flow(node.target):
            raise UserError(f"the exported program calls {node.target}, which cannot be saved.")
        copy = _respelled(graph, node.target, args, kwargs)
        copy.stack_trace = node.stack_trace
        name = node.target.name().partition(".")[0] if isinstance(node.target, compat.OpOverload) else None
        if name in ("aten::squeeze", "aten::squeeze_"):
            _guard_squeezed(*given, **named)
        with self.sizes.symbols.ignoring_ones() if name in _LAYOUT_ONLY.split() else contextlib.nullcontext():
            compat.set_value(copy, node.target(*given, **named))  # type: ignore[operator]
        return copy

    def trace(self, options: Options) -> Pass:
        with torch.inference_mode(False), torch.no_grad(), self.sizes.symbols.tracing(), _for_any_device():
            with self.sizes.symbols.propagating():
                module, arguments = self._flattened()
            with self.sizes.symbols.ignoring_ones():  # Each operator that depends on it has just said so.
                _, (traced,) = trace_passes(module, arguments, options)
        if len(traced.trace.arguments) != len(arguments) or len(traced.trace.results) != len(self._outputs):
            raise UserError(
                "the model has effects, or changes the shape of an argument, and cannot be saved."
            )
        return traced
