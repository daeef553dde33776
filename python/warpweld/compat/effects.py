"""The private names by which PyTorch's graphs show effects: on streams, on storages, and of operators."""

from typing import Any, NoReturn

import torch
import torch._dynamo
from torch import fx
from torch._dynamo import graph_bytecode_inputs
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._higher_order_ops.effects import with_effects
from torch.fx.node import _side_effectful_functions

__all__ = ["with_effects"]


def is_marked_effectful(target: Any) -> bool:
    """By `torch.fx.has_side_effect`."""
    return target in _side_effectful_functions


def operator_name(target: Any) -> str:
    """Such as "aten::add", for an operator or any of its overloads. Empty for anything else."""
    return str(getattr(getattr(target, "overloadpacket", target), "_qualified_op_name", ""))


def stream_of(node: fx.Node) -> torch.Stream | None:
    """That of the `with` block around a node of Dynamo's graph, in the call under way. The graph never enters it."""
    return (
        graph_bytecode_inputs.get_external_object_by_index(_stream_index(node)) if has_stream(node) else None
    )


def has_stream(node: fx.Node) -> bool:
    return _stream_index(node) is not None


def _stream_index(node: fx.Node) -> Any:
    return (node.meta.get("custom") or {}).get("stream")


def may_skip_frame() -> bool:
    """For a backend. From PyTorch 2.12 on, `fullgraph=True` raises if nothing was compiled."""
    return torch.__version__ < "2.12" or not InstructionTranslator.current_tx().one_graph


def forget_streams_and_events() -> None:
    """Dynamo holds weak references to those of its last graph. In PyTorch 2.11, one that outlives its object crashes."""
    graph_bytecode_inputs.reset_user_object_tracking()


def skip_frame(reason: str) -> NoReturn:
    """Makes Dynamo run the function's own code. Functions that it calls are still compiled."""
    forget_streams_and_events()
    raise torch._dynamo.exc.SkipFrame(reason)
