"""What the benchmark programs become at their full sizes. Nothing runs: the tensors are on the meta device."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F

import warpweld
from benchmarks.suites import KERNELS, RESNET, WORKLOADS
from benchmarks.workload import Tensors
from harness import BF16

pytestmark = pytest.mark.host

SCHEDULERS = {
    "inner": "inner_persistent",
    "outer": "outer_persistent",
    "inner_outer": "inner_outer_persistent",
}
WIDE_LOAD = re.compile(r"ld\.global\S*\.(v4\.[bfsu]32|v2\.[bfsu]64)|cp\.async\.(bulk\S*\.shared|cg)")
WIDE_STORE = re.compile(r"st\.global\S*\.(v4\.[bfsu]32|v2\.[bfsu]64)|cp\.async\.bulk\S*\.global\.shared")
BULK_LOAD = re.compile(r"cp\.async\.bulk(?:\.tensor\.\dd)?\.shared")
KNOWN_SPILL_BYTES = {"batch_norm_nhwc_train": 4}  # One register of its backward kernel.
LARGE_BYTES = 1 << 24

corpus = pytest.mark.parametrize("workload", KERNELS, ids=lambda workload: workload.name)


@functools.cache
def explain(name, arch="sm_90"):
    workload = WORKLOADS[name]
    return warpweld.explain(
        workload.fn, *workload.arguments(Tensors("meta")), backward=workload.train, arch=arch
    )


def on_meta(fn, *shape, **settings):
    return warpweld.explain(fn, torch.empty(shape, dtype=BF16, device="meta"), **settings).kernels


@corpus
def test_a_corpus_program_is_fused_wide_and_free_of_spills(workload):
    report = explain(workload.name)
    assert not report.fallbacks
    if workload.name != "cross_entropy_train":  # Its rows are streamed.
        assert SCHEDULERS.get(workload.family, workload.family) in {
            kernel.scheduler for kernel in report.kernels
        }
    assert sum(kernel.bytes_moved for kernel in report.kernels) <= 1.03 * workload.least_bytes()
    for kernel in report.kernels:
        assert kernel.spill_bytes <= KNOWN_SPILL_BYTES.get(workload.name, 0), kernel.plan
        assert WIDE_LOAD.search(kernel.ptx) or kernel.bytes_moved < LARGE_BYTES, kernel.plan
    assert workload.family == "reduction" or any(WIDE_STORE.search(kernel.ptx) for kernel in report.kernels)


@pytest.mark.parametrize("name", ["top_50_of_vocabulary", "top_8_experts", "sort_rows"])
def test_sorts_read_their_rows_once_as_vectors_and_keep_them_in_registers(name):
    kernels = explain(name).kernels
    assert {kernel.scheduler for kernel in kernels} == {"sort"} and WIDE_LOAD.search(kernels[0].ptx)
    assert sum(kernel.bytes_moved for kernel in kernels) <= 1.03 * WORKLOADS[name].least_bytes()
    assert not any(kernel.spill_bytes or ".local" in kernel.ptx for kernel in kernels)


@pytest.mark.parametrize("name", ["batch_norm_256x14x14_train", "batch_norm_512x7x7_train"])
def test_batch_norm_on_nchw_is_one_kernel_each_way(name):
    assert WORKLOADS[name] in RESNET
    assert [kernel.scheduler for kernel in explain(name).kernels] == ["inner_persistent"] * 2


@pytest.mark.parametrize("name", ["softmax_77", "sum_short_rows", "attention_4096x4096_d64"])
def test_bulk_copies_follow_the_one_protocol(name):
    """One elected branch announces the bytes and starts the copy. Waiters spin on the parity, and never sleep."""
    copiers = [kernel.ptx for kernel in explain(name).kernels if BULK_LOAD.search(kernel.ptx)]
    assert copiers
    for ptx in copiers:
        for after_election in ptx.split("elect.sync")[1:]:
            before_copy, *copies = BULK_LOAD.split(after_election)
            assert bool(copies) == ("expect_tx" in before_copy)
        assert not BULK_LOAD.search(ptx.partition("elect.sync")[0])
        waits = re.findall(r"mbarrier\.(?:try|test)_wait[^;]*", ptx)
        assert waits
        assert all("try_wait.parity" in wait and wait.count(",") == 2 for wait in waits)  # No time limit.
        assert not re.search(r"nanosleep|%globaltimer|%clock", ptx)


@pytest.mark.parametrize("name", ["softmax_77", "softmax_50257", "softmax_dim0", "layer_norm_train"])
def test_an_a100_gets_neither_clusters_nor_bulk_copies(name):
    report = explain(name, "sm_80")
    assert report.kernels and not report.fallbacks
    assert not any(re.search(r"cluster|cp\.async\.bulk|elect\.sync", kernel.ptx) for kernel in report.kernels)


@pytest.mark.parametrize(
    "fn", [torch.relu, lambda x: x.amax(1), lambda x: x.softmax(2)], ids=["map", "reduce", "both"]
)
def test_offsets_are_wide_only_when_a_tensor_needs_it(fn):
    def is_wide(*shape):
        return bool(re.search(r"\b[iu]64\b", on_meta(fn, *shape)[0].source))

    assert not is_wide(100, 4096, 4096)
    assert is_wide(257, 4096, 4096)


def rotate_pairs(x):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * 0.6 - odd * 0.8, even * 0.8 + odd * 0.6), -1).flatten(-2)


@pytest.mark.parametrize(
    "fn",
    [rotate_pairs, lambda x: rotate_pairs(F.rms_norm(x, (128,))), lambda x: F.avg_pool2d(x, 2)],
    ids=["pairs", "norm_then_pairs", "pooling"],
)
def test_lanes_with_a_step_share_wide_loads_in_one_kernel(fn):
    (kernel,) = on_meta(fn, 512, 1024, 128)
    loads = re.findall(r"ld\.global\S*", kernel.ptx)
    assert loads and all(map(WIDE_LOAD.match, loads))


def test_a_wider_operand_of_odd_length_is_shifted_in_registers():
    x, bias = torch.empty(4096, 16383, dtype=BF16, device="meta"), torch.empty(16383, device="meta")
    (kernel,) = warpweld.explain(lambda x, bias: (x + bias).bfloat16(), x, bias).kernels
    assert "uncover" in kernel.source
    assert ".local" not in kernel.ptx


def test_source_includes_no_toolkit_header_and_is_the_same_each_time():
    first, second = (on_meta(lambda x: (x.softmax(1) * x.sum(0)).cumsum(1), 512, 999) for _ in range(2))
    assert [kernel.source for kernel in first] == [kernel.source for kernel in second]
    assert not any("#include <" in kernel.source for kernel in first)
