"""What happens when the compiler fails on a graph: ATen takes over as little of it as will do."""

import dataclasses
import textwrap
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import fx

from warpweld import compat
from warpweld.attention.operators import ALL_OR_NONE
from warpweld.compat import aot
from warpweld.compat.aot import Convention
from warpweld.errors import AssumptionError, CompilerFault, CudaError, FaultWarning, InternalError, UserError
from warpweld.frontend import placement
from warpweld.frontend.assemble import Translation, interpreted, translate
from warpweld.frontend.reproducer import save_script, save_tracing_script
from warpweld.frontend.translate import AT_FAULT
from warpweld.options import Options
from warpweld.trace import Step, Trace

T = TypeVar("T")

_NO_FAULTS = (UserError, CudaError, MemoryError)
_MOST_FAULTS = 3  # Each costs a translation. After so many, all of the graph goes to ATen.


class Resilient:
    """A graph's translation, which is made anew without the operators that the compiler fails on."""

    def __init__(self, trace: Trace, convention: Convention, options: Options) -> None:
        self._trace, self._convention, self._options = trace, convention, options
        self._at_fault: set[Step] = set()
        # Whether the caller can run the user's own code, which serves better than the whole graph in ATen.
        self.has_alternative = False
        self._faults = 0
        self._lock = threading.Lock()
        self.translation = self._translate()

    def __call__(self, arguments: list[Any]) -> list[Any]:
        translation = self.translation
        try:
            return translation.run(arguments)
        except AssumptionError as broken:
            if self.has_alternative:
                raise
            placement.announce_aten(str(broken), self._options)
            instead = interpreted(self._trace, str(broken)).run
        except CompilerFault as fault:
            if translation.executable is None:
                raise
            self._recover(translation, fault)
            instead = self
        del arguments[len(self._trace.arguments) :]  # A Runner has appended its own.
        return instead(arguments)

    def attempt(self, work: Callable[[Translation], T]) -> T:
        """For other work that compiles the translation."""
        translation = self.translation
        try:
            return work(translation)
        except CompilerFault as fault:
            self._recover(translation, fault)
        return self.attempt(work)

    def _translate(self) -> Translation:
        try:
            with compat.unset_fake_temporarily():
                translation = translate(self._trace, self._convention, self._options, self._at_fault)
        except _NO_FAULTS:
            raise
        except Exception as error:
            self._report(error)
            return self._abandoned(error)
        if translation.fault is not None:
            self._report(translation.fault)
            if any(step.target in ALL_OR_NONE for step, _ in translation.externals):
                return self._abandoned(translation.fault)
        return translation

    def _recover(self, failed: Translation, fault: CompilerFault) -> None:
        with self._lock:
            if failed is not self.translation:  # Another thread has seen to it.
                return
            self._report(fault)
            steps = {self._trace.steps[origin] for origin in fault.origins} - self._at_fault
            self._at_fault |= steps
            helps = steps and not any(step.target in ALL_OR_NONE for step in steps)
            self.translation = (
                self._translate() if helps and self._faults <= _MOST_FAULTS else self._abandoned(fault)
            )

    def _abandoned(self, cause: Exception) -> Translation:
        translation, message = interpreted(self._trace, AT_FAULT), str(cause)

        def run(arguments: list[Any]) -> list[Any]:
            if self.has_alternative:
                raise CompilerFault(message)
            return translation.run(arguments)

        return dataclasses.replace(translation, run=run)

    def _report(self, fault: Exception) -> None:
        self._faults += 1
        if self._faults > 1 and not self._options.strict:
            return
        _announce(fault, save_script(fault, self._trace, self._convention, self._options), self._options)


def account_for(error: Exception, module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str:
    """Tells the user why a graph of Dynamo's runs in ATen, now that tracing it has raised this, and returns the reason.

    If PyTorch fails on it alone, the error may be the program's own, which eager will raise in its proper place.
    """
    is_announced = isinstance(error, Warning) or (isinstance(error, InternalError) and options.strict)
    if is_announced or isinstance(error, _NO_FAULTS + compat.RequestToDynamo):
        raise error
    try:
        aot.trace_as_pytorch_does(module, inputs)
    except compat.RequestToDynamo:
        raise
    except Exception as refusal:
        reason = f"PyTorch cannot trace it ({_summary(refusal)})"
        placement.announce_aten(reason, options)
        return reason
    _announce(error, save_tracing_script(error, module, inputs), options)
    return AT_FAULT


def _summary(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 400, placeholder=" ...")


def _announce(fault: Exception, script: str, options: Options) -> None:
    if options.strict:
        raise InternalError(f"the compiler failed on a graph ({_summary(fault)}). {script}") from fault
    warnings.warn(
        f"warpweld: the compiler failed on a graph, and leaves the part at fault to ATen ({_summary(fault)}). {script}",
        FaultWarning,
        stacklevel=3,
    )
