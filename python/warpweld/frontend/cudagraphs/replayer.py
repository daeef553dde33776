"""Stands for a pass: replays the calls that its policy chooses, and runs any other plainly."""

import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from warpweld import compat
from warpweld.compat import cuda
from warpweld.compat.aot import Convention
from warpweld.errors import CompilerFault, UserError, notify_once
from warpweld.frontend.cudagraphs.obstacles import find_cuts, obstacle
from warpweld.frontend.cudagraphs.policy import Addresses, Policy
from warpweld.frontend.cudagraphs.recording import Recording
from warpweld.frontend.faults import Resilient
from warpweld.host import count_dispatch_modes
from warpweld.lowering.table import aten
from warpweld.trace import NumberType, Step, TensorType, Trace, symbols_in

_IDLE_SHARE_OF_MEMORY = 1 / 8  # For the recordings of one pass, besides the newest.

_BY_STORAGE = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


def _arguments_under(steps: Sequence[Step]) -> set[int]:
    """The positions of the arguments that these are, or are views of."""
    found = set()
    for step in steps:
        while step.kind == "call" and (compat.returns_view(step.target) or step.op == "getitem"):
            step = step.args[0]
        if step.kind == "argument":
            found.add(step.target)
    return found


def static_among_saved(forward: Trace, convention: Convention, backward: Trace) -> tuple[int, ...]:
    """The arguments of a backward pass that are static ones of its forward pass, or views of those."""
    saved = (each for each in forward.results[convention.visible :] if isinstance(each, Step))
    names = {step.name for step in saved if _arguments_under([step]).intersection(convention.static)}
    return tuple(step.target for step in backward.arguments if step.name in names)


class Replayer:
    def __init__(self, plain: Resilient, trace: Trace, convention: Convention, device: torch.device) -> None:
        self._plain, self._trace, self._device = plain, trace, device
        self._is_backward = convention.kind == "backward"
        self._visible = convention.visible
        memory = torch.cuda.get_device_properties(device).total_memory
        self._policy = Policy[Recording](self._is_backward, int(memory * _IDLE_SHARE_OF_MEMORY))
        self._has_given_up = False
        self._lock = threading.RLock()

        tensors = [step for step in trace.arguments if isinstance(step.type, TensorType)]
        positions = [step.target for step in tensors]
        self._numbers = [step.target for step in trace.arguments if isinstance(step.type, NumberType)]
        self._sized = [step.target for step in tensors if symbols_in(step.type)]
        # Nothing guards on the strides with which a hook hands back a saved tensor.
        self._strided = positions if self._is_backward else self._sized
        updated = [step.args[0] for step in trace.steps if step.target is aten.copy_.default]
        self._written = {*convention.written, *_arguments_under(updated)}.intersection(positions)
        self._placed = _arguments_under([step.args[0] for step in trace.steps if step.target in _BY_STORAGE])
        # A copy would not pass on a write, nor have the rest of the storage. That of a weight costs too much.
        never_copied = {*self._written, *self._placed, *convention.static}
        self._never_copied = [i for i in positions if i in never_copied]
        self._movable = [i for i in positions if i not in never_copied]

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if not self._has_given_up:
            with self._lock, torch.cuda.device(self._device), torch.no_grad():
                if not torch.cuda.is_current_stream_capturing() and (recording := self._find(arguments)):
                    return recording.replay(arguments, self._is_backward or compat.has_saved_tensor_hooks())
        return self._plain(arguments)

    def _key(self, arguments: list[Any]) -> Hashable:
        """All that a run depends on, but for contents and for the addresses of what can be copied."""
        return (
            cuda.current_stream_handle(self._device),
            torch.is_inference_mode_enabled(),
            cuda.library_switches() if self._plain.translation.externals else None,
            *[arguments[i] for i in self._numbers],
            *[arguments[i].shape for i in self._sized],
            *[arguments[i].stride() for i in self._strided],
            *[arguments[i].storage_offset() for i in self._placed],
            *[arguments[i].data_ptr() for i in self._never_copied],
        )

    def _find(self, arguments: list[Any]) -> Recording | None:
        refusal = "a dispatch mode must see each operator" if count_dispatch_modes() else ""
        addresses = {i: arguments[i].data_ptr() for i in self._movable}
        record = functools.partial(self._record, arguments)
        return self._policy.find(self._key(arguments), addresses, record, refusal)

    def _record(self, arguments: list[Any], fixed: Addresses, may_lend: bool) -> Recording | None:
        translation, stream = self._plain.translation, torch.cuda.current_stream()
        cuts = find_cuts(self._trace, translation)
        if reason := obstacle(self._trace, translation, self._device, cuts):
            self._give_up(reason)
            return None
        visible = self._visible if may_lend else len(self._trace.results)
        pool = self._shared_pool(stream.cuda_stream) if visible >= len(self._trace.results) else None
        copied = [i for i in self._movable if i not in fixed]
        try:
            recording = Recording(
                translation, arguments, fixed, copied, self._written, visible, stream, pool, cuts
            )
            if recording.outweighs_its_cuts():
                return recording
            self._give_up(
                f"{obstacle(self._trace, translation, self._device)}, and too little is left to record"
            )
        except (UserError, CompilerFault):
            pass  # The plain run meets it too, and knows what to do.
        except Exception as error:
            self._give_up("recording it failed: " + str(error).partition("\n")[0].rstrip("."))
        return None

    def _shared_pool(self, stream_handle: int) -> cuda.Pool | None:
        """Or each site would hold its own temporaries, among them a workspace of cuBLASLt's."""
        pools = (each.pool_to_share(stream_handle) for each in self._policy.recordings())
        return next(filter(None, pools), None)

    def _give_up(self, reason: str) -> None:
        self._has_given_up = True
        self._policy.forget()
        notify_once(f"a graph runs without CUDA graphs, because {reason}.")
