"""A script that meets a fault of the compiler's again, without the user's program."""

import base64
import hashlib
import os
import pickle
import tempfile
import textwrap
import traceback
import zlib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import fx

from warpweld import compat
from warpweld.compat.aot import Convention
from warpweld.errors import CompilerFault
from warpweld.frontend.assemble import translate
from warpweld.options import Options
from warpweld.runtime import runtime
from warpweld.trace import Trace


def save_script(fault: Exception, *graph: Any) -> str:
    """Returns a sentence that says where it is."""
    try:
        return _save(fault, _script(fault, *graph), "reproduces")
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        return f"No script could be saved: {error}."


def save_tracing_script(fault: Exception, module: fx.GraphModule, inputs: Sequence[Any]) -> str:
    """Likewise, for a fault that left no trace: the script has Dynamo's graph, and needs its tensors' device."""
    with compat.unset_fake_temporarily():
        program = compat.script_that_compiles(module, inputs)
    listing = (
        "" if program else module.print_readable(print_output=False, include_stride=True, include_device=True)
    )
    lines = [
        f'"""A fault in {_versions()}, while a graph was traced."""',
        "",
        *_comments(*traceback.format_exception(fault), listing),
        "",
        "import warnings",
        "",
        "import warpweld",
        "",
        'warnings.simplefilter("error", warpweld.FaultWarning)',
        program or "",
    ]
    return _save(fault, "\n".join(lines), "reproduces" if program else "describes")


def _versions() -> str:
    return f"warpweld {metadata.version('warpweld')}, with PyTorch {torch.__version__}"


def _comments(*texts: str) -> list[str]:
    return [f"# {line}".rstrip() for text in texts for line in text.splitlines() or [""]]


def _save(fault: Exception, text: str, verb: str) -> str:
    try:
        folder = Path(runtime().cache_directory or tempfile.mkdtemp(prefix="warpweld-"))
        folder.mkdir(0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=folder)
        path = folder / f"fault_{hashlib.sha256(str(fault).encode(errors='replace')).hexdigest()[:12]}.py"
        with open(handle, "wb") as file:
            file.write(text.encode(errors="backslashreplace"))
        os.replace(draft, path)
    except OSError as error:
        return f"No script could be saved: {error}. Set WARPWELD_CACHE_DIR to a folder that you can write."
    return f"Please report it with {path}, which {verb} it."


def _script(fault: Exception, trace: Trace, convention: Convention, options: Options) -> str:
    listing = (
        f"{step.name}: {step.type} = {step.op}({', '.join(each.name for each in step.inputs)})"
        for step in trace.steps
    )
    packed = base64.b64encode(zlib.compress(pickle.dumps((trace, convention, options)))).decode()
    call = fault.call if isinstance(fault, CompilerFault) else ()
    return "\n".join(
        [
            f'"""Reproduces a fault in {_versions()}.',
            "",
            "It holds a graph with its constants, and none of its arguments' values. If the graph has custom",
            "operators, import their library first.",
            '"""',
            "",
            *_comments(str(fault), "", *listing),
            "",
            "import warpweld.backend  # Defines warpweld's own operators.",
            "from warpweld.frontend.reproducer import reproduce",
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
