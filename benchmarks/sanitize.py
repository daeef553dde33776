"""Runs a sample of each scheduler's kernels, under each of their plans, in compute-sanitizer.

Inputs and references are made on the CPU, so that the sanitizer sees generated kernels only.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

import warpweld
from benchmarks import score
from benchmarks.attention import attention
from benchmarks.contenders import compile_with
from benchmarks.suites import F32, WORKLOADS, affine
from benchmarks.trial import relative_error
from benchmarks.workload import Function, SmallTensors, Tensors, Workload
from warpweld._testing import overrides

TOOLS = ("memcheck", "racecheck", "synccheck")


def _like(name: str, *shapes: tuple[int, ...], dtype: torch.dtype = torch.bfloat16) -> Workload:
    return replace(WORKLOADS[name], inputs=lambda new: tuple(new(*shape, dtype=dtype) for shape in shapes))


GROUPS = {
    "pointwise": [
        _like("bias_add_odd", (24, 1001), (1001,)),
        _like("add_misaligned", (40000,), (40000,)),
        _like("rope", (2, 24, 3, 128), (24, 128), (24, 128)),
        _like("transpose_add", (200, 333), (333, 200)),
        _like("nchw_to_nhwc", (2, 40, 19, 19)),
        _like("cumsum_rows", (8, 20001), dtype=F32),
        _like("cumsum_columns", (1000, 333), dtype=F32),
    ],
    "reduction": [
        _like("max_dim1", (2, 512, 255), dtype=F32),
        _like("sum_all", (1 << 19,), dtype=F32),
        _like("sum_columns", (2048, 96)),
        _like("sum_short_rows", (2048, 33)),
        _like("argmax_vocab", (8, 50257)),
    ],
    "inner": [
        _like("softmax_77", (1024, 77)),
        _like("softmax_50257", (8, 50257)),
        _like("layer_norm_train", (304, 1024), (1024,), (1024,)),
    ],
    "outer": [
        _like("softmax_dim0", (4096, 128)),
        replace(WORKLOADS["group_norm_nhwc"], inputs=lambda new: affine(new.channels_last(2, 320, 16, 16))),
        replace(WORKLOADS["batch_norm_nhwc"], inputs=lambda new: affine(new.channels_last(32, 64, 28, 28))),
    ],
    "matmul": [
        _like("linear_gelu", (1500, 600), (2056, 600), (2056,)),
        _like("gated", (300, 200), (520, 200), (520, 200)),
        _like("linear_logsumexp", (300, 72), (1001, 72)),
        _like("linear_gelu", (72, 4096), (40, 4096), (40,)),
    ],
    "prologue": [
        replace(
            _like("gemm_4096", (16390, 2056), (72, 2056)),
            name="relu_linear",
            fn=lambda x, w: x.relu() @ w.t(),
        )
    ],
    "attention": [attention(1, 2, 200, 333, 40), attention(1, 2, 264, 264, 128, causal=True, train=True)],
    "long_attention": [attention(1, 1, 1030, 1030, 64, train=True)],
}


def _place(tensor: Tensor, device: str) -> Tensor:
    """A kernel may load all of an aligned 16-byte vector that holds an element, as PyTorch's allocator allows."""
    storage = torch.empty(-(-tensor.numel() // 16) * 16, dtype=tensor.dtype, device=device)
    placed = storage.as_strided(tensor.shape, tensor.stride()).copy_(tensor.detach()).detach()
    return placed.requires_grad_(tensor.requires_grad)


def _results(fn: Function, args: Sequence[Tensor]) -> list[Tensor]:
    output = fn(*args)
    assert isinstance(output, Tensor)
    leaves = [a for a in args if a.requires_grad]
    gradients = torch.autograd.grad(output, leaves, output.detach()) if leaves else ()
    return [tensor.detach().cpu() for tensor in (output, *gradients)]


def run_group(group: str, plans: int, dry_run: bool) -> bool:
    """Returns whether all results were right."""
    device, new = ("cpu", SmallTensors("cpu")) if dry_run else ("cuda", Tensors("cpu"))
    right = True
    for workload in GROUPS[group]:
        reference = _results(workload.fn, workload.arguments(new, widen=True))
        args = [_place(a, device) for a in workload.arguments(new)]
        kernels = warpweld.explain(
            workload.fn, *args, backward=workload.train, options={"matmul": "generated"}
        ).kernels
        count = min(plans, max((len(kernel.plans) for kernel in kernels), default=0))
        for plan in range(count):
            with overrides(plan=plan):
                error = relative_error(
                    _results(compile_with("warpweld-generated", workload.fn), args), reference
                )
            if error > score.LARGEST_ERROR:
                right = False
                print(f"{workload.name} is WRONG by {error:.0e} under plan {plan}", flush=True)
        schedulers = "+".join(sorted({kernel.scheduler for kernel in kernels}))
        print(f"{workload.name}: {count} plans of {schedulers or 'NO KERNEL'}", flush=True)
        right &= bool(kernels)
    return right


def sanitize(tool: str, group: str, options: argparse.Namespace) -> tuple[bool, str]:
    sanitizer = [
        "compute-sanitizer",
        "--tool",
        tool,
        "--error-exitcode=1",
        "--print-limit=3",
        "--show-backtrace=no",
    ]
    script = [sys.executable, "-m", "benchmarks.sanitize", "--group", group, "--plans", str(options.plans)]
    if options.dry_run:
        command, settings = [*script, "--dry-run"], {"WARPWELD_DEVICE": "emulator"}
    else:
        # Without the caching allocator, the sanitizer knows where each tensor ends.
        command, settings = [*sanitizer, *script], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(
        ["timeout", "--kill-after=2", str(options.timeout), *command],
        env=os.environ | settings | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode == 0:
        return True, f"{tool} {group}: clean" + f"\n{done.stdout.rstrip()}" * (tool == options.tools[0])
    verdict = "TIMED OUT" if done.returncode == 124 else "FAILED"
    return False, f"{tool} {group}: {verdict}\n{done.stdout[-1500:]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", default=list(TOOLS), choices=TOOLS)
    parser.add_argument("--plans", type=int, default=6, help="the most plans to try for each program")
    parser.add_argument("--timeout", type=int, default=600, help="seconds for each tool on each group")
    parser.add_argument("--dry-run", action="store_true", help="run small versions in the emulator")
    parser.add_argument("--group", choices=GROUPS, help="run this group here, without the sanitizer")
    options = parser.parse_args()
    if options.group:
        return 0 if run_group(options.group, options.plans, options.dry_run) else 1
    if not options.dry_run and not shutil.which("compute-sanitizer"):
        parser.error("compute-sanitizer is not on PATH. It comes with the CUDA toolkit")

    runs = [(tool, group) for tool in options.tools for group in GROUPS]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outcomes = list(pool.map(lambda run: sanitize(run[0], run[1], options), runs))
    print("\n".join(text for _, text in outcomes))
    return 0 if all(clean for clean, _ in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
