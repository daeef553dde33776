"""What warpweld raises, and what it warns of."""

import functools
import inspect
import warnings
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any


class Error(RuntimeError):
    """The root of all that warpweld raises."""


class UserError(Error):
    """The caller asked for something that cannot be done."""


class OutOfRangeError(UserError, IndexError):
    """A kernel in the emulator met an index outside the axis that it selects from."""


class OverlapError(UserError):
    """The arguments share memory otherwise than when the graph was traced. Nothing has run."""


class AssumptionError(UserError):
    """A call's integers break what its graph's translation takes for granted. Nothing has run."""


class StrideError(UserError):
    """Inputs have other strides than their graph was traced with. Nothing has run."""

    def __init__(self, message: str, wanted: Mapping[int, Sequence[int]] | None = None) -> None:
        super().__init__(message)
        self.wanted = wanted or {}  # By the position among the executable's tensors.


class CudaError(Error):
    """NVRTC or the driver is missing, too old, or reported a failure."""


class InternalError(Error):
    """A fault in warpweld itself."""


class CompilerFault(InternalError):
    """A graph could not be compiled for a call. Nothing has run, and the call's arguments are as they were."""

    def __init__(self, message: str, origins: Sequence[int] = (), call: tuple[Any, ...] = ()) -> None:
        super().__init__(message)
        self.origins = origins  # The places in the trace of the operators at fault, if they are known.
        self.call = call  # What `Executable.explain` needs to meet the fault again.


class Notice(UserWarning):
    """Work runs somewhere other than the caller may expect."""


class FaultWarning(Notice):
    """The compiler failed on a graph, and ATen does the work instead."""


class OverlapWarning(UserWarning):
    """A tile kernel writes an argument that partly overlaps another."""


class RaceWarning(RuntimeWarning):
    """The emulator found a data race. On a GPU, the result may differ from run to run."""


def callers_frame() -> tuple[FrameType | None, int]:
    """The innermost frame that is neither warpweld's nor PyTorch's, and how many calls lead from it to this one."""
    depth, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("warpweld", "torch"):
        depth, frame = depth + 1, frame.f_back
    return frame, depth


def warn_caller(message: str, category: type[Warning]) -> None:
    warnings.warn(message, category, stacklevel=callers_frame()[1])


@functools.cache
def notify_once(message: str) -> None:
    warnings.warn(f"warpweld: {message}", Notice, stacklevel=2)
