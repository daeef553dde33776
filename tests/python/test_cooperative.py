"""Kernels that need the whole GPU at once: when they are used, and what runs in their place."""

import contextlib
import ctypes
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import warpweld
from harness import F16, Tensors, check, check_calls, compile, counted, kernels_of
from warpweld._testing import overrides


def softmax(x):
    return x.softmax(-1)


def batch_norm(x):
    return F.batch_norm(x, None, None, training=True)


def cumsum(x):
    return x.cumsum(-1)


def spread(x):
    """Its last sweep reduces too."""
    return (x - x.mean(-1, keepdim=True)).abs().mean(-1)


def robust_norm(x):
    """Three sweeps."""
    centred = x - x.mean(-1, keepdim=True)
    return centred / centred.abs().amax(-1, keepdim=True)


def normalise_in_place(x):
    return x.div_(x.square().sum(-1, keepdim=True))


# On the device "tiny", each of these is cooperative by default.
PROGRAMS = {softmax: (1, 90_000), batch_norm: (6000, 32), cumsum: (1, 200_000)}
PROGRAMS |= dict.fromkeys([spread, robust_norm, normalise_in_place], (1, 90_000))
EACH_PROGRAM = pytest.mark.parametrize("fn", PROGRAMS, ids=lambda fn: fn.__name__)


def cooperates(fn, *args, **settings):
    """Blocks that wait for all the others do so in one of two ways."""
    sources = [kernel.source for kernel in kernels_of(fn, *args, **settings)]
    return any("Continues::All" in source or "read_letters" in source for source in sources)


@EACH_PROGRAM
def test_the_option_replaces_a_cooperative_kernel_by_ordinary_ones(fn, new):
    x = new.whole(*PROGRAMS[fn])
    with overrides(device="tiny"):
        assert cooperates(fn, x)
        assert not cooperates(fn, x, options={"cooperative": False})
        check(fn, x, compiled=compile(fn, cooperative=False), tolerance=2e-4)


@pytest.mark.host
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("fn", [softmax, spread, robust_norm], ids=lambda fn: fn.__name__)
def test_ordinary_kernels_share_one_long_row_among_many_blocks(fn, arch):
    x = torch.empty(1, 1 << 24, device="meta")
    kernels = kernels_of(fn, x, arch=arch, options={"cooperative": False})
    assert min(kernel.blocks for kernel in kernels) >= 100


@pytest.mark.host
def test_the_second_pass_over_one_channels_last_image_is_a_transposition():
    x = torch.empty(1, 128, 256, 256, dtype=F16, device="meta", memory_format=torch.channels_last)
    kernels = kernels_of(lambda x: F.group_norm(x, 32).contiguous(), x, options={"cooperative": False})
    assert kernels[-1].name.startswith("transpose")


@pytest.mark.host
@pytest.mark.parametrize(
    ("fn", "shape", "is_worth_it"),
    [
        (batch_norm, (1_605_632, 64), False),
        (batch_norm, (100_352, 64), True),
        (cumsum, (256, 1 << 19), False),
        (cumsum, (128, 1 << 19), True),
    ],
)
def test_a_kernel_is_cooperative_only_where_that_is_clearly_faster(fn, shape, is_worth_it):
    assert cooperates(fn, torch.empty(shape, dtype=F16, device="meta")) == is_worth_it


def run_rank(device, rank, meeting_place):
    x = Tensors(device).normal(*PROGRAMS[softmax])
    with overrides(device="tiny"):
        early, insistent = warpweld.jit(softmax), warpweld.jit(softmax, options={"cooperative": True})
        check(softmax, x, compiled=early, launches=1)
        dist.init_process_group("gloo", init_method=f"file://{meeting_place}", rank=rank, world_size=2)
        assert not cooperates(softmax, x)
        assert cooperates(softmax, x, options={"cooperative": True})
        check(softmax, x, compiled=early, launches=2)
        check(softmax, x, launches=2)
        check(softmax, x, compiled=insistent, launches=1)
    dist.destroy_process_group()


def test_two_ranks_use_ordinary_kernels_even_in_what_was_compiled_before_they_met(
    device, tmp_path, monkeypatch
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [subprocess.Popen([sys.executable, __file__, device, rank, tmp_path / "ranks"]) for rank in "01"]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_a_lone_rank_keeps_its_cooperative_kernels(new, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with overrides(device="tiny"):
            check(softmax, new.normal(*PROGRAMS[softmax]), launches=1)
    finally:
        dist.destroy_process_group()


# Beside another kernel

WAITER = b"""
extern "C" __global__ void __launch_bounds__(512) waiter(volatile int* flag, int* gave_up) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(start));
  do {
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
  } while (*flag == 0 && now - start < 1000000000ull);
  if (*flag == 0) *gave_up = 1;
}
"""


def start_waiter(flag, gave_up, stream):
    """Starts four blocks that wait up to a second for `flag`, as a receive that was posted early does."""
    from cuda.bindings import driver, nvrtc  # Installed with PyTorch.

    def checked(status, value=None):
        assert status == 0, status
        return value

    arch = "--gpu-architecture=sm_{}{}".format(*torch.cuda.get_device_capability()).encode()
    program = checked(*nvrtc.nvrtcCreateProgram(WAITER, b"waiter.cu", 0, [], []))
    checked(*nvrtc.nvrtcCompileProgram(program, 1, [arch]))
    cubin = b" " * checked(*nvrtc.nvrtcGetCUBINSize(program))
    checked(*nvrtc.nvrtcGetCUBIN(program, cubin))
    kernel = checked(*driver.cuModuleGetFunction(checked(*driver.cuModuleLoadData(cubin)), b"waiter"))
    limit, shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 80 << 10
    checked(*driver.cuFuncSetAttribute(kernel, limit, shared))
    args = (flag.data_ptr(), gave_up.data_ptr()), (ctypes.c_void_p, ctypes.c_void_p)
    checked(*driver.cuLaunchKernel(kernel, 4, 1, 1, 512, 1, 1, shared, stream.cuda_stream, args, 0))
    time.sleep(0.05)


@pytest.mark.gpu
@pytest.mark.isolated(seconds=60)
def test_ordinary_kernels_finish_beside_one_that_waits_for_them():
    x = Tensors("cuda").channels_last(128, 512, 28, 28, dtype=F16)
    assert cooperates(batch_norm, x)
    flag, gave_up = torch.zeros(2, 1, dtype=torch.int32, device="cuda")
    compiled = warpweld.jit(batch_norm, options={"cooperative": False})
    compiled(x)
    flag.fill_(0)  # Loading this kernel later would wait for the other.
    torch.cuda.synchronize()
    start_waiter(flag, gave_up, torch.cuda.Stream())
    with counted():
        compiled(x)
    flag.fill_(1)
    torch.cuda.synchronize()
    assert not gave_up.item()


# On a part of the GPU


@contextlib.contextmanager
def on_a_green_context(entered_by):
    from torch.cuda.green_contexts import GreenContext

    torch.cuda.synchronize()
    green = GreenContext.create(num_sms=16, device_id=0)
    with contextlib.ExitStack() as stack:
        if entered_by == "stream":
            stack.callback(torch.cuda.set_stream, torch.cuda.current_stream())
            torch.cuda.set_stream(green.Stream())
        else:
            green.set_context()  # Work then goes to that context's null stream.
            stack.callback(green.pop_context)
        yield


def update_then_scan(count, x):
    sums = count.new_zeros(4).index_add(0, (count * 4096).long() % 4, count.add_(1))  # A pooled buffer.
    return (x.view(-1, 4) * sums).flatten().cumsum(0)


def update_then_normalise(count, x):
    return (x * count.add_(1).mean()).softmax(-1)


@pytest.mark.gpu
@pytest.mark.isolated(seconds=60)
@pytest.mark.parametrize(
    ("fn", "shape", "plan", "entered_by"),
    [
        pytest.param(update_then_scan, (1 << 24,), "cooperative", "stream", id="grid"),
        pytest.param(update_then_scan, (1 << 24,), "cooperative", "context", id="grid_on_the_null_stream"),
        pytest.param(update_then_normalise, (64, 1 << 18), "cluster", "stream", id="cluster"),
    ],
)
def test_a_call_on_a_green_context_steps_down_and_updates_its_arguments_once(fn, shape, plan, entered_by):
    new = Tensors("cuda")
    args = new.whole(1000) / 4096, new.whole(*shape)
    assert any(plan in kernel.plan for kernel in kernels_of(fn, *args))
    compiled = compile(fn)
    check(fn, *args, compiled=compiled, tolerance=1e-3)
    with on_a_green_context(entered_by):
        check_calls(fn, [args] * 2, compiled=compiled, tolerance=1e-3)


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]), sys.argv[3])
