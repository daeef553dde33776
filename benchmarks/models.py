"""Times whole models, and the cost of one small call, on the GPU. It needs diffusers, torchvision and transformers.

    python -m benchmarks.models --against eager inductor

Times are wall-clock, with the host's overhead. Each contender has a process of its own for each model, and empty
caches. A compiler's start-up is counted once, in small_call: before a model, it compiles another small function.
"""

import argparse
import functools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

import warpweld
from benchmarks import networks
from benchmarks.contenders import COMPILERS, make_inductor_tune_alone
from benchmarks.networks import NETWORKS, YARDSTICK
from benchmarks.trial import profiler
from benchmarks.worker import CallFailed, Worker

Row = dict[str, Any]

WRAPPERS: dict[str, Callable[..., Any]] = {
    "eager": lambda model: model,
    "warpweld-jit": warpweld.jit,
    "warpweld-graphs": functools.partial(torch.compile, backend="warpweld", mode="reduce-overhead"),
    **{name: functools.partial(torch.compile, **settings) for name, settings in COMPILERS.items()},
}


@functools.cache
def make_step(name: str, contender: str) -> Callable[[], list[Tensor]]:
    return networks.make_step(NETWORKS[name], WRAPPERS[contender])


def seconds(step: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / calls


def set_up(scratch: str) -> None:
    for variable in ("WARPWELD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[variable] = tempfile.mkdtemp(dir=scratch)


def prepare(name: str, contender: str, lock: str) -> Row:
    make_step(name, contender)
    if name != "small_call":
        WRAPPERS[contender](lambda x: x.sin() + 1)(torch.ones(8, device="cuda"))
    if "inductor" in contender:
        make_inductor_tune_alone(lock)
    torch.cuda.empty_cache()
    return {}


def seconds_in_dynamo() -> float:
    return sum(torch._dynamo.utils.compilation_time_metrics.get("_compile.compile_inner", []))


def first_call(name: str, contender: str) -> Row:
    """warpweld only traces while Dynamo runs. It plans and compiles when the graph is first called."""
    before = seconds_in_dynamo()
    elapsed = seconds(make_step(name, contender), 1) if contender != "eager" else 0
    torch.cuda.empty_cache()
    stats = warpweld.stats()
    return {
        "first_call_s": elapsed,
        "in_dynamo_s": seconds_in_dynamo() - before,
        "fallbacks": stats.fallbacks,
    }


def steady_calls(name: str, contender: str) -> Row:
    step = make_step(name, contender)
    norm = torch.stack([result.float().norm() for result in step()]).norm().item()
    torch.cuda.reset_peak_memory_stats()
    elapsed = statistics.median(seconds(step, NETWORKS[name].calls) for _ in range(5))
    return {"us": 1e6 * elapsed, "peak_mib": torch.cuda.max_memory_allocated() >> 20, "norm": norm}


def kernel_times(name: str, contender: str) -> Row:
    """Each launch of one step in order, with its microseconds."""
    with profiler() as profile:
        seconds(make_step(name, contender), 1)
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return {"kernels": [(each.name[:120], round(each.device_time, 1)) for each in events if each.device_time]}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", default=list(YARDSTICK), choices=NETWORKS)
    parser.add_argument("--against", nargs="+", default=[], choices=WRAPPERS)
    parser.add_argument(
        "--at-once", type=int, default=1, help="how many first calls may run at the same time"
    )
    parser.add_argument(
        "--timeout", type=float, default=300, help="seconds after which a model counts as hung"
    )
    parser.add_argument("--profile", action="store_true", help="add each kernel's time to the results file")
    parser.add_argument("--out", default="models.jsonl")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    rows = [{"name": name, "contender": c} for name in options.only for c in ("warpweld", *options.against)]

    def ask(row: Row, worker: Worker, fn: Callable[..., Row], more: tuple[str, ...] = ()) -> None:
        try:
            if "failed" not in row:
                row |= worker.call(options.timeout, fn, row["name"], row["contender"], *more)
        except CallFailed as reason:
            row["failed"] = str(reason)

    with tempfile.TemporaryDirectory() as scratch, open(options.out, "w") as out:
        workers = [Worker(functools.partial(set_up, scratch)) for _ in rows]
        with ThreadPoolExecutor(len(rows)) as pool:
            list(pool.map(functools.partial(ask, fn=prepare, more=(f"{scratch}/lock",)), rows, workers))
        turns = 1 + len(options.against)
        for turn in range(turns):  # So that a compiler only ever shares the cores with itself.
            with ThreadPoolExecutor(options.at_once) as pool:
                list(pool.map(functools.partial(ask, fn=first_call), rows[turn::turns], workers[turn::turns]))
        print(f"{'':38}        us  first call   in Dynamo  peak MiB  fallbacks  norm of results")
        for row, worker in zip(rows, workers, strict=True):
            ask(row, worker, steady_calls)
            if options.profile:
                ask(row, worker, kernel_times)
            worker.stop()
            figures = (
                "{us:10.1f}{first_call_s:10.1f} s{in_dynamo_s:10.1f} s{peak_mib:10}{fallbacks:11}  {norm:.4g}"
            )
            print(
                f"{row['name']:22}{row['contender']:16}{row.get('failed') or figures.format(**row)}",
                flush=True,
            )
            print(json.dumps(row), file=out, flush=True)
    return 1 if any("failed" in row for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
