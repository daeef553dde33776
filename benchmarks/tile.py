"""Checks and times the tile language's examples, some beside their peers, and times their compilation and their calls."""

import argparse
import ctypes
import functools
import inspect
import os
import runpy
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.trial import relative_error
from warpweld import timing

HERE = Path(__file__).parent
GREATEST_ERROR = 2e-3
Step = Callable[[], Tensor]


def example(name: str) -> Any:
    return runpy.run_path(str(HERE.parent / "examples" / "tile" / f"{name}.py"))[name]


class Bench:
    def __init__(self, dry_run: bool, scratch: Path) -> None:
        self.dry_run, self.scratch, self.is_right = dry_run, scratch, True

    def normal(self, *shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device="cpu" if self.dry_run else "cuda")

    def size(self, full: int, small: int) -> int:
        return small if self.dry_run else full

    def compare(
        self,
        title: str,
        wanted: Tensor,
        steps: dict[str, Step],
        floor: float | None = None,
        seen: Callable[[Tensor], Tensor] = torch.detach,
    ) -> None:
        """Results are compared as `seen`. The contenders take turns, since a GPU slows down as it gets warm."""
        errors = {name: relative_error([seen(step())], [seen(wanted)]) for name, step in steps.items()}
        self.is_right &= max(errors.values()) < GREATEST_ERROR
        turns = (
            []
            if self.dry_run
            else [[timing.device_microseconds(s) for s in steps.values()] for _ in range(3)]
        )
        times = [statistics.median(each) for each in zip(*turns, strict=True)] or [0.0] * len(steps)
        print(title + (f", floor {floor:.1f} us" if floor else ""))
        for (name, error), microseconds in zip(errors.items(), times, strict=True):
            print(f"  {name:20}{microseconds:9.1f} us   error {error:.1e}", flush=True)

    def floor(self, *tensors: Tensor) -> float | None:
        return None if self.dry_run else sum(t.nbytes for t in tensors) / timing.copy_bytes_per_microsecond()


def sum_by_memcpy_async(bench: Bench, a: Tensor, b: Tensor) -> dict[str, Step]:
    """With the example's tile and threads. It needs nvcc."""
    if bench.dry_run or not shutil.which("nvcc"):
        return {}
    defaults = inspect.signature(example("vector_sum")).parameters
    library = bench.scratch / "memcpy_async_sum.so"
    options = [f"-D{name.upper()}={defaults[name].default}" for name in ("block", "threads")]
    options += ["-O3", "-DNDEBUG", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
    subprocess.run(["nvcc", *options, HERE / "memcpy_async_sum.cu", "-o", library], check=True)
    launch = ctypes.CDLL(str(library)).launch

    def step() -> Tensor:
        c = torch.empty_like(a)
        words = (a.data_ptr(), b.data_ptr(), c.data_ptr(), len(a), torch.cuda.current_stream().cuda_stream)
        launch(*map(ctypes.c_int64, words))
        return c

    return {"cuda::memcpy_async": step}


def vector_sum(bench: Bench) -> None:
    a, b = bench.normal(2, bench.size(1 << 26, 1 << 12), dtype=torch.float32)
    kernel, floor = example("vector_sum")(), bench.floor(a, b, a)
    peers = {"eager": lambda: a + b} | sum_by_memcpy_async(bench, a, b)
    bench.compare(f"sum of {len(a)} floats", a + b, {"tile": lambda: kernel(a, b)} | peers, floor)
    for title, x, y in (("three fewer", a[:-3], b[:-3]), ("from the second on", a[1:], b[1:])):
        bench.compare(title, x + y, {"tile": functools.partial(kernel, x, y)}, floor)


def matmul(bench: Bench) -> None:
    n = bench.size(4096, 128)
    a, b = bench.normal(2, n, n)
    kernel = example("matmul")(n, n, n)
    steps = {"tile, with relu": lambda: kernel(a, b), "cuBLAS, without": lambda: a @ b}
    bench.compare(f"float16 product, {n} cubed", a.float() @ b.float(), steps, seen=torch.relu)


def attention(bench: Bench) -> None:
    shape = (bench.size(4, 1), bench.size(16, 1), bench.size(4096, 128), 128)
    q, k, v = bench.normal(3, *shape)

    def compare(causal: bool) -> None:
        def flash() -> Tensor:
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

        kernel = example("flash_attention")(*shape, causal)
        wanted = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)
        steps = {"tile": lambda: kernel(q, k, v), "FlashAttention-2": flash}
        bench.compare(f"attention {shape}{', causal' * causal}", wanted, steps)

    compare(causal=False)
    compare(causal=True)


# Sizes for the examples that are written for `warpweld.tilelang`. Their own are small.
TILELANG_SIZES: dict[str, dict[str, Any]] = {
    "fp8_gemm": {"M": 4096, "N": 4096, "K": 4096},
    "dequantising_gemm": {"M": 16, "N": 8192, "K": 8192},
    "warp_specialised_gemm": {"M": 4096, "N": 4096, "K": 4096},
    "grouped_gemm": {"rows": (1500, 40, 700, 0, 2048, 333, 64, 3507), "N": 4096, "K": 2048},
    "attention_backward": {"heads": 32, "length": 2048, "dim": 64},
    "mla_decoding": {"batch": 64, "heads": 128, "length": 4096},
    "linear_attention": {"heads": 128, "length": 2048, "dim": 64},
}


def tilelang(bench: Bench) -> None:
    for name, sizes in TILELANG_SIZES.items():
        trial = runpy.run_path(str(HERE.parent / "examples" / "tilelang" / f"{name}.py"))["trial"]
        step, wanted = trial() if bench.dry_run else trial(**sizes)
        bench.compare(name, wanted, {"tilelang": step})


def compile_times(_: Bench) -> None:
    """From the Python function to the cubin, with an empty cache."""
    example("max_over_axis")(2, 3, 4).get_binaries()  # NVRTC is opened once in a process.
    for name, arguments in (
        ("add_one", ()),
        ("vector_sum", ()),
        ("matmul", (2048, 2048, 2048)),
        ("flash_attention", (1, 8, 2048, 128)),
    ):
        make, began = example(name), time.perf_counter()
        make(*arguments).get_binaries()
        print(f"compiling {name:18}{1e3 * (time.perf_counter() - began):6.0f} ms", flush=True)


def host_times(bench: Bench) -> None:
    """Too few calls to fill the driver's queue, so the GPU's time is not in them."""
    x, y, z = bench.normal(3, 4096, dtype=torch.float32)[:, : bench.size(4096, 4)]
    a, b, c = bench.normal(3, 128, 128)
    calls = {
        "add_one": (example("add_one")(), x, y),
        "add_one, no launch": (example("add_one")(), x[:0], y[:0]),
        "vector_sum": (example("vector_sum")().without_outputs, x, y, z),
        "vector_sum, allocating": (example("vector_sum")(), x, y),
        "matmul": (example("matmul")(128, 128, 128).without_outputs, a, b, c),
        "torch.add(out=)": (lambda x, y, z: torch.add(x, y, out=z), x, y, z),
    }
    repeats = bench.size(200, 1)
    for name, (call, *arguments) in calls.items():
        spans = []
        for _ in range(bench.size(15, 1)):
            began = time.perf_counter()
            for _ in range(repeats):
                call(*arguments)
            spans.append(1e6 * (time.perf_counter() - began) / repeats)
            if not bench.dry_run:
                torch.cuda.synchronize()
        print(f"calling {name:24}{statistics.median(spans):6.1f} us", flush=True)


PARTS = {
    "compile": compile_times,
    "host": host_times,
    "sum": vector_sum,
    "matmul": matmul,
    "attention": attention,
    "tilelang": tilelang,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"some of {', '.join(PARTS)}")
    parser.add_argument("--dry-run", action="store_true", help="check small versions in the emulator")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["WARPWELD_CACHE_DIR"] = scratch
        if options.dry_run:
            os.environ["WARPWELD_DEVICE"] = "emulator"
        elif torch.cuda.is_available():
            torch.cuda.set_stream(torch.cuda.Stream())
        elif options.parts != ["compile"]:
            parser.error("all parts but 'compile' need a GPU, or --dry-run")
        bench = Bench(options.dry_run, Path(scratch))
        for part in options.parts:
            PARTS[part](bench)
    return 0 if bench.is_right else 1


if __name__ == "__main__":
    sys.exit(main())
