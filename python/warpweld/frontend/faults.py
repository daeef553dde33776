"""What happens when the compiler fails on a graph: ATen takes over, and a script is saved that fails likewise."""

import base64
import dataclasses
import hashlib
import os
import pickle
import tempfile
import textwrap
import threading
import warnings
import zlib
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from warpweld.attention.operators import KERNELS_ONLY
from warpweld.errors import CompilerFault, CudaError, FaultWarning, InternalError, UserError
from warpweld.frontend import compat
from warpweld.frontend.assemble import Translation, interpreted, translate
from warpweld.frontend.compat.aot import Convention
from warpweld.frontend.trace import Step, Trace
from warpweld.frontend.translate import AT_FAULT
from warpweld.options import Options
from warpweld.runtime import runtime

T = TypeVar("T")

_MOST_FAULTS = 3  # Each costs a translation. After so many, all of the graph goes to ATen.


class Resilient:
    """A graph's translation, which is made anew without the operators that the compiler fails on."""

    def __init__(self, trace: Trace, convention: Convention, options: Options) -> None:
        self._trace, self._convention, self._options = trace, convention, options
        self._at_fault: set[Step] = set()
        self._faults = 0
        self._lock = threading.Lock()
        self.translation = self._translate()

    def __call__(self, arguments: list[Any]) -> list[Any]:
        translation = self.translation
        try:
            return translation.run(arguments)
        except CompilerFault as fault:
            if translation.executable is None:
                raise
            self._recover(translation, fault)
        del arguments[len(self._trace.arguments) :]  # A Runner has appended its own.
        return self(arguments)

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
        except (UserError, CudaError, MemoryError):
            raise
        except Exception as error:
            self._report(error)
            return self._abandoned(error)
        if translation.fault is not None:
            self._report(translation.fault)
            if any(step.target in KERNELS_ONLY for step, _ in translation.externals):
                return self._abandoned(translation.fault)
        return translation

    def _recover(self, failed: Translation, fault: CompilerFault) -> None:
        with self._lock:
            if failed is not self.translation:  # Another thread has seen to it.
                return
            self._report(fault)
            steps = {self._trace.steps[origin] for origin in fault.origins} - self._at_fault
            self._at_fault |= steps
            helps = steps and not any(step.target in KERNELS_ONLY for step in steps)
            self.translation = (
                self._translate() if helps and self._faults <= _MOST_FAULTS else self._abandoned(fault)
            )

    def _abandoned(self, cause: Exception) -> Translation:
        """A forward pass passes the fault on to `first_that_compiles`, since the user's own code serves best."""
        translation = interpreted(self._trace, AT_FAULT)
        is_backward = self._convention.kind == "backward"
        if is_backward and not any(step.target in KERNELS_ONLY for step in self._trace.steps):
            return translation
        message = str(cause)

        def fail(arguments: list[Any]) -> NoReturn:
            raise (InternalError if is_backward else CompilerFault)(message)

        return dataclasses.replace(translation, run=fail)

    def _report(self, fault: Exception) -> None:
        self._faults += 1
        if self._faults > 1 and not self._options.strict:
            return
        summary = textwrap.shorten(f"{type(fault).__name__}: {fault}", 400, placeholder=" ...")
        script = _save_script(fault, self._trace, self._convention, self._options)
        if self._options.strict:
            raise InternalError(f"the compiler failed on a graph ({summary}). {script}") from fault
        warnings.warn(
            f"warpweld: the compiler failed on a graph, and leaves the part at fault to ATen ({summary}). {script}",
            FaultWarning,
            stacklevel=2,
        )


def first_that_compiles(*routes: Callable[..., Any]) -> Callable[..., Any]:
    """Calls the first route, or the next from the time that one lets a fault through."""
    route = routes[0]

    def run(*args: Any) -> Any:
        nonlocal route
        taken = route
        try:
            return taken(*args)
        except CompilerFault:
            route = routes[routes.index(taken) + 1]
        return run(*args)

    return run


def _save_script(fault: Exception, *graph: Any) -> str:
    """Returns a sentence that says where it is."""
    try:
        text = _script(fault, *graph).encode(errors="backslashreplace")
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        return f"No script could be saved: {error}."
    try:
        folder = Path(runtime().cache_directory or tempfile.mkdtemp(prefix="warpweld-"))
        folder.mkdir(0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=folder)
        path = folder / f"fault_{hashlib.sha256(str(fault).encode(errors='replace')).hexdigest()[:12]}.py"
        with open(handle, "wb") as file:
            file.write(text)
        os.replace(draft, path)
    except OSError as error:
        return f"No script could be saved: {error}. Set WARPWELD_CACHE_DIR to a folder that you can write."
    return f"Please report it with {path}, which reproduces it."


def _script(fault: Exception, trace: Trace, convention: Convention, options: Options) -> str:
    listing = (
        f"{step.name}: {step.type} = {step.op}({', '.join(each.name for each in step.inputs)})"
        for step in trace.steps
    )
    comments = "\n".join([str(fault), "", *listing]).splitlines()
    packed = base64.b64encode(zlib.compress(pickle.dumps((trace, convention, options)))).decode()
    call = fault.call if isinstance(fault, CompilerFault) else ()
    return "\n".join(
        [
            f'"""Reproduces a fault in warpweld {metadata.version("warpweld")}, with PyTorch {torch.__version__}.',
            "",
            "It holds a graph with its constants, and none of its arguments' values. If the graph has custom",
            "operators, import their library first.",
            '"""',
            "",
            *(f"# {line}".rstrip() for line in comments),
            "",
            "from warpweld.frontend.faults import reproduce",
            "",
            'GRAPH = """',
            *textwrap.wrap(packed, 110),
            '"""',
            "",
            f"reproduce(GRAPH{''.join(f', {each!r}' for each in call)})",
            "",
        ]
    )


def reproduce(graph: str, *call: Sequence[int] | str) -> None:
    """Compiles the graph of a saved script for its call, and lets the fault through. It launches nothing."""
    translation = translate(*pickle.loads(zlib.decompress(base64.b64decode(graph))))
    if translation.fault is not None:
        raise translation.fault
    if call and translation.executable is not None:
        translation.executable.explain(*call)  # type: ignore[arg-type]
    print("The fault did not recur.")
