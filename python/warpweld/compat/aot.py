"""The private names of AOTAutograd: its calling convention, its partitioner and its cache."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from typing import Any, cast
from unittest import mock

import torch
import torch._decomp.decompositions
import torch._dynamo
import torch._functorch.config
import torch.nn.attention
from torch import fx
from torch._functorch import partitioners
from torch._functorch._aot_autograd import autograd_cache, graph_compile, schemas
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler, aot_module_simplified
from torch._guards import TracingContext, tracing
from torch._higher_order_ops.invoke_subgraph import invoke_subgraph
from torch._inductor import codecache
from torch._inductor.output_code import OutputCode
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from warpweld.compat.scalars import integers_left_to_python

__all__ = ["OutputCode"]


@dataclass(frozen=True)
class Convention:
    """What AOTAutograd's wrapper does around a graph."""

    kind: str  # "inference", "forward" or "backward".
    arguments: int = 0  # How many the graph takes. Arguments that share memory may have been merged.
    written: tuple[int, ...] = ()  # By the graph or by the wrapper.
    only_calls: bool = False  # With grad mode and autocast off, the wrapper adds nothing for plain tensors.
    visible: int = 0  # How many of the results reach the user. The rest are saved for the backward pass.
    views_arguments: bool = False  # Whether a result is a view of one, which the wrapper makes again.
    views_new_values: bool = False  # Whether it is a view of one that is written, other than that one itself.
    donated: tuple[int, ...] = ()  # Arguments that nothing will read once the graph has.
    static: tuple[int, ...] = ()  # Parameters, buffers, and what is marked with `mark_static_address`.


def _convention(kind: str, arguments: int) -> Convention:
    if kind == "backward":
        return Convention(kind)
    about = TracingContext.get().fw_metadata
    assert about is not None
    tokens = len(about.tokens)
    written = [tokens + i for i, each in enumerate(about.input_info) if each.mutates_data]
    if written and tokens + len(about.input_info) != arguments:
        written = list(range(arguments))
    does_more = (
        tokens
        or about.num_outputs_aliased
        or about.num_intermediate_bases
        or about.dynamic_outputs
        or about.grad_enabled_mutation is not None
        or any(each.mutates_data or each.mutates_metadata for each in about.input_info)
    )
    views_new_values = any(
        each.output_type.name == "alias_of_input" and about.input_info[each.base_idx or 0].mutates_data
        for each in about.output_info
    )
    return Convention(
        kind,
        arguments - tokens,
        tuple(written),
        kind == "inference" and not does_more,
        about.num_forward,
        bool(about.num_outputs_aliased_to_inputs),
        views_new_values=views_new_values,
        static=tuple(tokens + i for i in about.static_input_indices),
    )


def unwraps(values: Sequence[Any]) -> bool:
    """Whether the wrapper takes one of these apart, or puts it together: a subclass such as DTensor, or the pending
    result of a collective, which it waits for. A convention tells only of the plain tensors inside."""
    return any(map(is_traceable_wrapper_subclass, values))


def _is_pending(value: Any) -> bool:
    """Whether it is the result of a functional collective, or holds one."""
    if not is_traceable_wrapper_subclass(value):
        return False
    parts = (getattr(value, name) for name in value.__tensor_flatten__()[0])
    return type(value).__name__ == "AsyncCollectiveTensor" or any(map(_is_pending, parts))


def would_drop_an_update_of_a_pending_argument(module: fx.GraphModule) -> bool:
    """Older releases trace the wait as if it made a new tensor, which then takes the update. Newer ones wait first."""
    if any(field.name.startswith("act_input") for field in fields(schemas.ViewAndMutationMeta)):
        return False
    arguments = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    return any(_is_pending(each) and each._version > 0 for each in arguments if each is not None)


def is_foreign(target: Any) -> bool:
    """Whether it is an operator whose meaning lies outside PyTorch and the graph, and so may change unseen."""
    if isinstance(target, OpOverload | OpOverloadPacket):
        return not str(target).startswith(("aten.", "prims.", "_c10d_functional."))
    return isinstance(target, HigherOrderOperator)


def cacheable(function: Callable[..., Any]) -> Any:
    """Lets a graph that calls this function of warpweld's into the cache, whose key has a digest of its source."""
    config: Any = torch._inductor.config
    marked = config.unsafe_marked_cacheable_functions | {f"{function.__module__}.{function.__name__}": ""}
    return config.patch(unsafe_marked_cacheable_functions=marked)


def is_changing_float(node: fx.Node) -> bool:
    """Tracing may fix such a number's value and guard on it. The cache keeps neither the value nor the guard."""
    return node.target == "item" and isinstance(node.meta.get("example_value"), torch.SymFloat)


def is_bucket_of_ddp() -> bool:
    """DDP cuts a graph into buckets. It calls each once on fake tensors, which AOTAutograd's wrapper answers."""
    context = TracingContext.try_get()
    return context is not None and context.fakify_first_call


def is_arriving_gradient(name: str) -> bool:
    """Of an argument of a backward pass. The others were saved by the forward pass."""
    return name.startswith("tangents")


def is_saved_result(name: str) -> bool:
    """Likewise: whether the forward pass has computed it."""
    return not name.startswith(("tangents", "primals"))


def _is_compiled_node(node: Any) -> bool:
    return node is not None and node.name() == "CompiledFunctionBackward"


def _keep_absent(gradients: Sequence[torch.Tensor | None]) -> None:
    """A hook, since only now is it known that compiled autograd, which needs the zeros, is not at work."""
    if torch.compiler.is_compiling() or all(each is not None for each in gradients):
        return
    node: Any = torch._C._current_autograd_node()
    if _is_compiled_node(node):
        node.set_materialize_grads(False)
        torch.autograd.Variable._execution_engine.queue_callback(lambda: node.set_materialize_grads(True))


def leaving_gradients_absent(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """The backward pass then gets None for the gradient of a result that has none, in place of zeros."""

    def run(*args: Any) -> Any:
        results = wrapper(*args)
        for result in results:
            node: Any = result.grad_fn if isinstance(result, torch.Tensor) else None
            # An argument that is returned has the node of an earlier graph.
            if _is_compiled_node(node) and not any(result is each for each in args):
                node.register_prehook(_keep_absent)
                break
        return results

    return run


def is_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


without_autocast = torch._C._DisableAutocast


@dataclass(frozen=True)
class JointGraph:
    """A forward and a backward pass in one graph, before it is cut."""

    nodes: Sequence[fx.Node]
    is_forward: Callable[[fx.Node], bool]  # Whether the forward pass needs it.
    needs_gradients: Callable[[fx.Node], bool]  # Whether only the backward pass can compute it.
    is_gradient: Callable[[fx.Node], bool]  # Whether the backward pass returns it.
    is_parameter: Callable[[fx.Node], bool]
    overwritten: set[fx.Node]  # The arguments that the forward pass, or the wrapper around it, writes.


def mark_saved(node: fx.Node) -> None:
    node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE


def must_save(node: fx.Node) -> bool:
    return bool(node.meta.get("recompute") == torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE)


def must_recompute(node: fx.Node) -> bool:
    """Whether the user's activation checkpointing covers it."""
    return partitioners.must_recompute(node)


def overwritten_arguments(joint: fx.Graph) -> set[fx.Node]:
    copies = joint.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    results = pytree.tree_leaves(joint.output_node().meta.get("desc", ()))
    by_wrapper = {each.mutated_input for each in results if hasattr(each, "mutated_input")}
    arguments = joint.find_nodes(op="placeholder")
    return {node.args[0] for node in copies} | {
        node for node in arguments if node.meta.get("desc") in by_wrapper
    }


def partitioner(
    prepare: Callable[[fx.GraphModule], None],
    choose_saved: Callable[[JointGraph], list[fx.Node]],
    amend_saved: Callable[[JointGraph, list[fx.Node]], list[fx.Node]],
    finish: Callable[[fx.Graph, fx.Graph, int], None],
) -> Callable[..., Any]:
    """PyTorch's, which knows of collectives, effects and checkpoints, with another choice of what to save.

    Under a memory budget the choice stays PyTorch's, and goes through `amend_saved`.
    `finish` may edit both passes. It is told how many results of the forward pass precede the saved ones.
    """
    stock_choice = partitioners.choose_saved_values_set

    def choose(graph: fx.Graph, info: Any, memory_budget: float = 1) -> list[fx.Node]:
        joint = JointGraph(
            nodes=[node for node in graph.nodes if node.op != "output"],
            is_forward=info.is_required_fw,
            needs_gradients=getattr(info, "tangents_closure", info.required_bw_nodes).__contains__,
            is_gradient=info.is_required_bw,
            is_parameter=info.static_lifetime_input_nodes.__contains__,
            overwritten=overwritten_arguments(graph),
        )
        if memory_budget == 1:
            return choose_saved(joint)
        return amend_saved(joint, stock_choice(graph, info, memory_budget))

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        prepare(joint)
        with mock.patch.object(partitioners, "choose_saved_values_set", choose):
            forward, backward = partitioners.min_cut_rematerialization_partition(joint, *args, **kwargs)
        finish(forward.graph, backward.graph, kwargs["num_fwd_outputs"])
        return forward, backward

    return partition


def _describe_for_cache(
    details: Any, graph: fx.GraphModule, inputs: Sequence[Any], *for_inductor: Any
) -> None:
    """Stands in for Inductor's part of the cache key, which imports all its code generators and hashes Triton."""
    details.gm, details.example_inputs = graph, inputs
    details.versions = torch.compiler.config.cache_key_tag, str(torch.__version__), torch.version.git_version
    details.settings = (
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
        torch.cuda.is_initialized() and (torch.cuda.current_device(), torch.cuda.get_device_capability()),
        torch.backends.cudnn.enabled,
        str(torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True)),
        [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")],
    )


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


@contextmanager
def _without_needless_work() -> Iterator[None]:
    """AOTAutograd spends seconds on what only Inductor or a log needs. A name that has gone costs only that time."""
    replacements: list[tuple[Any, str, Any]] = [
        (autograd_cache, "has_triton_package", False),
        (graph_compile, "collect_bw_donated_buffer_idxs", []),  # Would also forbid `retain_graph`.
    ]
    if not {"TORCH_LOGS", "TORCH_TRACE"} & os.environ.keys():
        replacements += [
            (autograd_cache.AOTAutogradCachePickler, "debug_lines", []),
            (graph_compile, "_log_joint_graph", None),
            (graph_compile, "_log_inference_graph", None),
            (graph_compile, "_log_fw_bw_graphs", (None, None)),
        ]
    with ExitStack() as stack:
        for owner, name, result in replacements:
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, _constant(result)))
        stack.enter_context(mock.patch.object(codecache.FxGraphHashDetails, "__init__", _describe_for_cache))
        stack.enter_context(_use_lazy_graph_module(True))  # No Python is generated for graphs that never run.
        if gc.isenabled():
            gc.disable()  # Each full collection walks all of PyTorch, and finds next to nothing.
            stack.callback(gc.enable)
        yield


def _each_region_examined_once() -> Any:
    """To learn whether a region writes to its operands, PyTorch traces it again at each use, forward and backward."""
    stock = invoke_subgraph.gen_schema
    pure: dict[tuple[Any, ...], Any] = {}

    def schema_of(graph: Any, identifier: str | None, *operands: Any) -> Any:
        key = graph, identifier, *map(type, operands)
        schema = pure.get(key) or stock(graph, identifier, *operands)
        if identifier is not None and not schema.is_mutable:
            pure[key] = schema
        return schema

    return mock.patch.object(invoke_subgraph, "gen_schema", schema_of)


def _gradients_like_results() -> Any:
    """A gradient that arrives in another layout than was traced is copied. Most arrive in that of their result."""
    stock = schemas.MemoryFormatMeta.from_tensor

    def expected_layout(result: torch.Tensor) -> Any:
        is_dense = (
            not result._has_symbolic_sizes_strides and torch.empty_like(result).stride() == result.stride()
        )
        with torch._functorch.config.patch(guess_tangent_strides_as_outputs=is_dense):
            return stock(result)

    return mock.patch.object(schemas.MemoryFormatMeta, "from_tensor", expected_layout)


def _backward_outside_autocast() -> Any:
    """Where `backward` belongs. By default it is traced under the forward call's autocast, which would narrow the
    gradients of a float32 region."""
    chosen = torch._functorch.config.backward_pass_autocast
    return torch._functorch.config.patch(
        backward_pass_autocast="off" if chosen == "same_as_forward" else chosen
    )


def _enter_grad_mode(is_inference: bool) -> Any:
    return torch.set_grad_enabled(not is_inference)


@contextmanager
def _inference_mode_as_no_grad(root: torch.nn.Module) -> Iterator[None]:
    """As Dynamo traces it. The mode itself would skip autograd's dispatch keys, where operators are corrected."""
    enter = torch.autograd.grad_mode._enter_inference_mode
    with ExitStack() as stack:
        for module in (each for each in root.modules() if isinstance(each, fx.GraphModule)):
            for node in module.graph.find_nodes(op="call_function", target=enter):
                stack.callback(module.recompile)
                stack.callback(setattr, node, "target", enter)
                node.target = _enter_grad_mode
                module.recompile()
        yield


def _trainable_lstm() -> Any:
    """PyTorch takes a CPU's LSTM for inference unless its input needs a gradient, and then saves no workspace."""
    rules = torch._decomp.decompositions
    stock = rules.select_one_layer_lstm_function

    def select(*operands: Any) -> Any:
        trains = torch.is_grad_enabled() and any(each.requires_grad for each in pytree.tree_leaves(operands))
        return rules.one_layer_lstm if trains else stock(*operands)

    return mock.patch.object(rules, "select_one_layer_lstm_function", select)


def compile_passes(
    module: torch.nn.Module,
    inputs: Sequence[Any],
    *,
    compile_pass: Callable[[Convention, fx.GraphModule, Sequence[Any]], OutputCode],
    decompositions: Mapping[Any, Callable[..., Any]],
    partition: Callable[..., Any],
    cache_tag: str | None,
) -> Callable[..., Any]:
    """Without a `cache_tag`, nothing is cached."""

    def compiler(kind: str) -> Any:
        def compile_graph(graph: fx.GraphModule, examples: Sequence[Any]) -> Any:
            return compile_pass(_convention(kind, len(examples)), graph, examples)

        return (
            compile_graph if cache_tag is None else SerializableAOTDispatchCompiler(OutputCode, compile_graph)
        )

    torch._dynamo.utils.counters["aot_autograd"]["total"] += 1  # Tells DDP that it may make its fake call.
    # The core merges duplicates itself, and PyTorch's pass for that imports all of Inductor.
    settings = {"cse": False, "bundled_autograd_cache": True, "force_non_lazy_backward_lowering": True}
    settings["strict_autograd_cache"] = False  # `aot_compile` sets it. What cannot be saved can still run.
    with (
        tracing(TracingContext.try_get() or TracingContext(FakeTensorMode())),
        torch._functorch.config.patch(settings),
        _without_needless_work(),
        _each_region_examined_once(),
        _gradients_like_results(),
        _backward_outside_autocast(),
        _inference_mode_as_no_grad(module),
        _trainable_lstm(),
        integers_left_to_python(),
        cast(Any, torch.compiler.config).patch(
            cache_key_tag=f"{torch.compiler.config.cache_key_tag} {cache_tag}"
        ),
    ):
        return aot_module_simplified(
            module,  # type: ignore[arg-type]
            inputs,
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            inference_compiler=compiler("inference"),
            partition_fn=partition,
            decompositions=dict(decompositions),
            keep_inference_input_mutations=True,
        )


def trace_as_pytorch_does(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Raises what PyTorch would without warpweld."""
    with _backward_outside_autocast():
        torch._dynamo.lookup_backend("aot_eager")(module, list(inputs))


def with_lists_flattened(
    module: fx.GraphModule, inputs: Sequence[Any], compile_flat: Callable[..., Any]
) -> Callable[..., Any]:
    """For the graphs of compiled autograd, which take lists of tensors."""
    return torch._dynamo.utils.flatten_graph_inputs(module, inputs, compile_flat)
