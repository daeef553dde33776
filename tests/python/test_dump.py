"""WARPWELD_DUMP writes each IR after each pass."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import torch
import warpweld
from warpweld import tile as T

warpweld.explain(lambda x: x.softmax(1), torch.ones(4, 8))

@T.prim_func
def kernel(x: T.Tensor((128,), "float32"), y: T.Tensor((128,), "float32")):
    with T.Kernel(1):
        s, tx = T.alloc_shared((128,), "float32"), T.get_thread_binding()
        s[tx] = x[tx] * 2
        y[tx] = s[127 - tx]

T.compile(kernel).get_kernel_source()
"""


def run(folder):
    env = os.environ | {"WARPWELD_DUMP": str(folder)}
    return subprocess.run(
        [sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True, timeout=200
    )


@pytest.mark.host
def test_each_compilation_gets_a_folder_with_its_stages_in_order(tmp_path):
    done = run(tmp_path / "new" / "dump")
    assert done.returncode == 0, done.stderr
    graph, tile = (
        {file.name.partition("-")[2]: file.read_text() for file in sorted(folder.iterdir())}
        for folder in sorted((tmp_path / "new" / "dump").iterdir())[-2:]
    )

    wanted = [
        "input.txt",
        "pair_softmax_sums.txt",
        "segments.txt",
        "fuse.txt",
        "plans.txt",
        "step_0_plan_0.cu",
    ]
    assert [name for name in graph if name in wanted] == wanted
    assert graph["segments.txt"].count("segment [") > graph["fuse.txt"].count("segment [") == 1
    assert "plan 0: inner_persistent" in graph["plans.txt"]
    assert "__global__" in graph["step_0_plan_0.cu"]

    assert list(tile)[-3:] == ["place_shared_buffers.txt", "insert_barriers.txt", "kernel.cu"]
    assert tile["insert_barriers.txt"].endswith("synchronize()\ny[thread.x] = s[127 - thread.x]\n")
    assert "synchronize" not in tile["place_shared_buffers.txt"]


@pytest.mark.host
@pytest.mark.thorough
def test_a_folder_that_cannot_be_made_is_an_error(tmp_path):
    (tmp_path / "file").write_text("kept")
    assert "WARPWELD_DUMP: cannot write" in run(tmp_path / "file").stderr
    assert (tmp_path / "file").read_text() == "kept"
