"""The tests run kernels in the emulator, or with --gpu on a GPU."""

import faulthandler
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest
import torch

pytest.register_assert_rewrite("harness")

from harness import Tensors  # noqa: E402

CACHE_VARIABLES = ("WARPWELD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run kernels on a GPU instead of the emulator")
    parser.addoption("--thorough", action="store_true", help="add the slow tests, and more random programs")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs --gpu")
    config.addinivalue_line("markers", "emulator: makes no sense with --gpu")
    config.addinivalue_line("markers", "host: is the same on every machine, so --gpu leaves it out")
    config.addinivalue_line("markers", "thorough: needs --thorough")
    config.addinivalue_line("markers", "isolated(seconds=120, cpu_seconds=0): runs in a process of its own")
    torch.set_num_threads(1)
    if not config.getoption("gpu"):
        os.environ["WARPWELD_DEVICE"] = "emulator"
    elif not torch.cuda.is_available():
        raise pytest.UsageError("--gpu needs a GPU, and PyTorch finds none")

    # Workers of pytest-xdist inherit these, and so share the caches.
    for variable in CACHE_VARIABLES:
        if variable not in os.environ:
            folder = os.environ[variable] = tempfile.mkdtemp(prefix="warpweld-test-")
            config.add_cleanup(lambda folder=folder: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_modifyitems(config, items):
    unwanted = {"emulator", "host"} if config.getoption("gpu") else {"gpu"}
    if not config.getoption("thorough"):
        unwanted.add("thorough")
    dropped = {item for item in items if any(mark.name in unwanted for mark in item.iter_markers())}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Gives an `isolated` test, which may hang or spoil its process, a new one that ends at either time limit."""
    if not (mark := pyfuncitem.get_closest_marker("isolated")):
        return None
    seconds, cpu_seconds = mark.kwargs.get("seconds", 120), mark.kwargs.get("cpu_seconds", 0)
    if "WARPWELD_TEST_IS_ISOLATED" in os.environ:
        # Neither timer needs the interpreter, which a hang in native code would hold.
        faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        return None
    flags = [flag for flag in ("--gpu", "--thorough") if pyfuncitem.config.getoption(flag)]
    test = f"{pyfuncitem.path}::{pyfuncitem.name}"
    command = [sys.executable, "-m", "pytest", "-qs", "--tb=short", "-p", "no:cacheprovider", test, *flags]
    with tempfile.TemporaryDirectory() as empty:  # A limit on compiling means nothing with a warm cache.
        env = os.environ | dict.fromkeys(CACHE_VARIABLES, empty) | {"WARPWELD_TEST_IS_ISOLATED": "1"}
        child = subprocess.run(command, env=env, capture_output=True, text=True, timeout=seconds + 60)
    if child.returncode == -signal.SIGPROF:
        pytest.fail(f"not done after {cpu_seconds} s of CPU time", pytrace=False)
    if child.returncode:
        pytest.fail(f"exit status {child.returncode}\n{child.stdout}{child.stderr}", pytrace=False)
    return True


@pytest.fixture(scope="session")
def device(request):
    return "cuda" if request.config.getoption("gpu") else "cpu"


@pytest.fixture
def new(device):
    torch.compiler.reset()
    return Tensors(device)


@pytest.fixture
def break_backward(monkeypatch):
    """From its call on, the compiler fails on every backward pass."""
    from warpweld.frontend import faults

    def translate_forward_only(trace, convention, *others, whole=faults.translate):
        return [][0] if convention.kind == "backward" else whole(trace, convention, *others)

    return lambda: monkeypatch.setattr(faults, "translate", translate_forward_only)


@pytest.fixture
def trains_anywhere(monkeypatch):
    """FlexAttention refuses CPU tensors that need gradients, for want of a kernel of PyTorch's own."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *operands: None)
