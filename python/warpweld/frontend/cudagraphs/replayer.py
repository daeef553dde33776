"""Which calls of a pass are replayed, and when it is recorded. Any other call runs plainly."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from warpweld import compat
from warpweld.compat import cuda
from warpweld.compat.aot import Convention
from warpweld.errors import CompilerFault, UserError, notify_once
from warpweld.frontend.cudagraphs.obstacles import obstacle, symbols_in
from warpweld.frontend.cudagraphs.recording import Recording
from warpweld.frontend.faults import Resilient
from warpweld.host import count_dispatch_modes
from warpweld.lowering.table import aten
from warpweld.trace import NumberType, Step, TensorType, Trace

_MOST_KINDS = 32
_MISSES_BEFORE_RECORDING_AGAIN = 2
_HITS_THAT_OUTWEIGH_A_MISS = 3  # The allocator often gives a tensor two or three addresses in turn.
_STEADY_CALLS = 8  # After so many, arguments that moved at first are no longer copied.
_MOST_RECORDINGS = 4  # For each kind.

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


@dataclass
class _Kind:
    """What is known of the calls with one set of sizes and modes."""

    calls: int = 0
    steady_calls: int = 0  # In a row, in which no argument has moved.
    hits: int = 0  # In a row, that the recording fits.
    misses: int = 0
    recordings: int = 0
    last_addresses: dict[int, int] = field(default_factory=dict)
    recording: Recording | None = None


class Replayer:
    def __init__(self, plain: Resilient, trace: Trace, convention: Convention, device: torch.device) -> None:
        self._plain, self._trace, self._device = plain, trace, device
        self._is_backward = convention.kind == "backward"
        # A backward pass waits one call longer, until the forward pass is replayed and its results stay put.
        self._warmups = 2 if self._is_backward else 1
        self._visible = convention.visible
        self._kinds: dict[Hashable, _Kind] = {}
        self._has_given_up = False
        self._lock = threading.RLock()

        tensors = [step for step in trace.arguments if isinstance(step.type, TensorType)]
        self._tensors = [step.target for step in tensors]
        self._numbers = [step.target for step in trace.arguments if isinstance(step.type, NumberType)]
        self._sized = [step.target for step in tensors if symbols_in(step.type)]
        # Nothing guards on the strides with which a hook hands back a saved tensor.
        self._strided = self._tensors if self._is_backward else self._sized
        updated = [step.args[0] for step in trace.steps if step.target is aten.copy_.default]
        self._written = {*convention.written, *_arguments_under(updated)}.intersection(self._tensors)
        self._placed = _arguments_under([step.args[0] for step in trace.steps if step.target in _BY_STORAGE])

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if not self._has_given_up:
            with self._lock, torch.cuda.device(self._device), torch.no_grad():
                if not torch.cuda.is_current_stream_capturing() and (recording := self._find(arguments)):
                    return recording.replay(arguments, self._is_backward or compat.has_saved_tensor_hooks())
        return self._plain(arguments)

    def _key(self, arguments: list[Any]) -> Hashable:
        """All that a run depends on, but for addresses and contents."""
        return (
            torch.is_inference_mode_enabled(),
            cuda.library_switches() if self._plain.translation.externals else None,
            *[arguments[i] for i in self._numbers],
            *[arguments[i].shape for i in self._sized],
            *[arguments[i].stride() for i in self._strided],
            *[arguments[i].storage_offset() for i in self._placed],
        )

    def _find(self, arguments: list[Any]) -> Recording | None:
        """A recording that may be replayed now."""
        key = self._key(arguments)
        if (kind := self._kinds.get(key)) is None:
            if len(self._kinds) == _MOST_KINDS:
                return None
            kind = self._kinds[key] = _Kind()
        addresses, earlier = {i: arguments[i].data_ptr() for i in self._tensors}, kind.last_addresses
        kind.last_addresses = addresses
        kind.calls += 1
        kind.steady_calls = kind.steady_calls + 1 if addresses == earlier else 0
        if kind.calls <= self._warmups or count_dispatch_modes():  # A mode must see each operator.
            return None
        recording = kind.recording
        if recording is None or not recording.fits(addresses, cuda.current_stream_handle(self._device)):
            return self._after_miss(kind, arguments, dict(addresses.items() & earlier.items()))

        kind.hits += 1
        if kind.hits == _HITS_THAT_OUTWEIGH_A_MISS:
            kind.misses = 0
        if not recording.can_copy_in(addresses) or recording.loan.is_held():
            return None
        if not recording.loan.reclaim():
            self._visible = len(self._trace.results)  # From now on, nothing is lent.
            return self._record(kind, arguments, recording.fixed)
        copies_needlessly = kind.steady_calls == _STEADY_CALLS and len(recording.fixed) < len(addresses)
        if copies_needlessly and kind.recordings + 1 < _MOST_RECORDINGS:
            return self._record(kind, arguments, addresses)
        return recording

    def _after_miss(self, kind: _Kind, arguments: list[Any], fixed: Mapping[int, int]) -> Recording | None:
        kind.hits, kind.misses = 0, kind.misses + 1
        old = kind.recording
        if kind.recordings >= _MOST_RECORDINGS or (old and kind.misses < _MISSES_BEFORE_RECORDING_AGAIN):
            return None
        if old and kind.recordings > 1:
            fixed = {i: address for i, address in fixed.items() if i in old.fixed}
        # A copy would not pass on a write, nor have the rest of the storage.
        return self._record(kind, arguments, fixed) if fixed.keys() >= self._written | self._placed else None

    def _record(self, kind: _Kind, arguments: list[Any], fixed: Mapping[int, int]) -> Recording | None:
        kind.recording, kind.misses, kind.recordings = None, 0, kind.recordings + 1
        translation, stream = self._plain.translation, torch.cuda.current_stream()
        if reason := obstacle(self._trace, translation, self._device):
            self._give_up(reason)
            return None
        pool = self._shared_pool(stream.cuda_stream)
        try:
            kind.recording = Recording(
                translation, arguments, fixed, self._written, self._visible, stream, pool
            )
        except (UserError, CompilerFault):
            pass  # The plain run meets it too, and knows what to do.
        except Exception as error:
            self._give_up("recording it failed: " + str(error).partition("\n")[0].rstrip("."))
        return kind.recording if kind.recording and kind.recording.can_copy_in(kind.last_addresses) else None

    def _shared_pool(self, stream_handle: int) -> cuda.Pool | None:
        """Or each set of sizes would hold its own temporaries, among them a workspace of cuBLASLt's."""
        if self._visible < len(self._trace.results):
            return None
        recordings = (kind.recording for kind in self._kinds.values() if kind.recording)
        return next(filter(None, (each.pool_to_share(stream_handle) for each in recordings)), None)

    def _give_up(self, reason: str) -> None:
        self._has_given_up = True
        self._kinds.clear()
        notify_once(f"a graph runs without CUDA graphs, because {reason}.")
