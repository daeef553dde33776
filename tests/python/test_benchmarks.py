"""The benchmarks' own machinery, so that no time on a GPU is lost to it."""

import math
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks import plot, score
from benchmarks.suites import SWEEP_BYTES, SWEEPS, select
from benchmarks.worker import CallFailed, Worker

pytestmark = pytest.mark.host


def row(name, contender, us, **fields):
    known = {"gpu": "H100", "torch": "2.11", "bytes_per_us": 3e6, "floor_us": 90, "plan": None, "error": 1e-3}
    return known | {"name": name, "family": name.partition("@")[0], "contender": contender, "us": us} | fields


def test_a_wrong_result_has_no_time():
    rows = [row("a", "warpweld", 100), row("a", "eager", 200), row("a", "inductor", 50, error=0.5)]
    rows += [row("b", "warpweld", 10, error=math.inf), row("b", "eager", 200)]
    (a,), (b,) = score.families(rows).values()
    assert (a.share, a.speedup, b.share, b.speedup) == (0.9, 2, 0, 0)
    assert "PROBLEM in b warpweld: wrong" in score.summary(rows)


def test_sweeps_move_enough_bytes_and_can_be_drawn(tmp_path):
    assert all(2 * SWEEP_BYTES <= workload.least_bytes() < 2.6 * SWEEP_BYTES for workload in SWEEPS)
    rows = [
        row(workload.name, name, 100)
        for workload in select(["softmax_bf16"])
        for name in ("warpweld", "eager")
    ]
    figure = plot.draw_sweeps(score.families(rows))
    figure.savefig(tmp_path / "sweeps.png")
    assert [len(line.get_xdata()) for line in figure.axes[0].lines] == [48, 48]


@pytest.mark.thorough
def test_a_worker_outlives_an_exception_a_crash_and_a_hang():
    worker = Worker(os.getpid)
    for seconds, call, message in (
        (60, (int, "x"), "ValueError"),
        (60, (os._exit, 3), "died"),
        (0.2, (time.sleep, 60), "no answer"),
    ):
        with pytest.raises(CallFailed, match=message):
            worker.call(seconds, *call)
    assert worker.call(60, abs, -2) == 2 and worker.losses == 2
    worker.stop()


def test_a_dry_run_checks_each_plan(tmp_path):
    results = tmp_path / "results.jsonl"
    options = [
        "softmax_77",
        "rms_norm_train",
        "--against",
        "eager",
        "--plans",
        "2",
        "--dry-run",
        "--jobs",
        "1",
        "--out",
        results,
    ]
    subprocess.run(
        [sys.executable, "-m", "benchmarks.measure", *options], cwd=Path(__file__).parents[2], check=True
    )
    rows = score.read([results])
    assert {row["plan"] for row in rows} == {None, 0, 1} and all(map(score.is_correct, rows))
    assert "registers" in score.plans(rows)


@pytest.mark.thorough
def test_a_dry_run_decodes_with_each_model(tmp_path):
    results = tmp_path / "decoding.jsonl"
    command = [sys.executable, "-m", "benchmarks.decoding", "--dry-run", "--out", results]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    assert all(row["launches"] and not row["fallbacks"] for row in score.read([results]))
