"""Recording and replaying CUDA graphs changes neither the results nor the rest of the process."""

import random
import re
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import random_calls
import recorded_programs
import warpweld
from harness import BF16, F16, F32, F64, Tensors, counted
from recorded_programs import HOST
from warpweld import errors
from warpweld.frontend.calls import Call, Passed
from warpweld.frontend.cudagraphs.obstacles import find_cuts, obstacle
from warpweld.frontend.cudagraphs.pieces import PostponedCall
from warpweld.frontend.cudagraphs.recording import Recording
from warpweld.frontend.explain import capture_passes
from warpweld.frontend.translate import home_device
from warpweld.options import Options

gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Grows by one with each replay."""
    errors.notify_once.cache_clear()
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(replay(graph)))
    return seen


def recorded(fn, **settings):
    return torch.compile(fn, backend="warpweld", mode="reduce-overhead", **settings)


def mlp(width=40):
    torch.manual_seed(0)
    layers = (
        nn.Linear(24, width),
        nn.LayerNorm(width),
        nn.Tanh(),
        nn.Linear(width, width),
        nn.Linear(width, 24),
    )
    return nn.Sequential(*layers).to("cuda", F64)


# What is recorded


def assigned_through_mask(x):
    y = x * 2
    y[torch.arange(8, device=x.device) % 2 == 0] = x[:4]
    return y + 1


def updated_by_operator(x):
    y = x + 1
    recorded_programs.doubled_in_place(y)
    return y


def with_effect(x):
    recorded_programs.effect(x)
    return x + 1


softened = torch.compiler.nested_compile_region(lambda x: (x @ x).softmax(1))
eigenvalues = torch.compiler.nested_compile_region(lambda x: torch.linalg.eigvalsh(x) + 1)

UNSAFE = {
    "mask": (assigned_through_mask, "index_put.* waits for the GPU"),
    "nonzero": (lambda x: x[x > 0].exp(), "waits for the GPU"),
    "solver": (lambda x: torch.linalg.eigvalsh(x @ x.t()), "eigh.* is not known to be safe"),
    "fft": (lambda x: torch.fft.rfft(x).abs(), "fft.* is not known to be safe"),
    "tag": (lambda x: recorded_programs.scaled_by_host(x + 1), "scaled_by_host.* is tagged cudagraph_unsafe"),
    "histogram": (lambda x: x.histc(4), "histc.* waits for the GPU"),
    "effect": (with_effect, "effect.* has an effect"),
    "solver_in_region": (lambda x: eigenvalues(x @ x.t()), "eigh.* is not known to be safe"),
    "branch": (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "cond may do work on the host"),
}
SAFE = {
    "kernels": lambda x: (x @ x).softmax(1),
    "region": lambda x: softened(softened(x) @ x),
    "custom": lambda x: recorded_programs.gram(x + 1),
    "custom_in_place": updated_by_operator,
    "sorts": lambda x: (*x.sort(1), *x.topk(2), x.kthvalue(2).values, x.median(1).values),
    "searches": lambda x: (torch.searchsorted(x.sort(1).values, x), torch.bucketize(x, x[0].sort().values)),
    "special": lambda x: (torch.digamma(x.abs() + 1), torch.special.i1(x), torch.polar(x.abs(), x).angle()),
    "images": lambda x: (
        F.grid_sample(x[None, None], x.view(1, 4, 8, 2), align_corners=False),
        F.adaptive_max_pool2d(x[None], 3),
        F.fold(x[None], (3, 5), 2),
        F.conv2d(x[None, None], x[None, None, :3, :3]),
    ),
    "distances": lambda x: torch.cdist(x, x + 1, p=1),
    "bags": lambda x: F.embedding_bag((x > 0).long(), x),
}


def obstacle_of(fn, x):
    ((only, _),) = capture_passes(fn, (x,), {}, Options())
    return obstacle(only.trace, only.translation, home_device(only.trace))


@pytest.mark.parametrize(("fn", "reason"), UNSAFE.values(), ids=UNSAFE)
def test_what_a_replay_would_get_wrong_is_an_obstacle(new, fn, reason):
    assert re.search(reason, obstacle_of(fn, new.normal(8, 8)))


@pytest.mark.parametrize("fn", SAFE.values(), ids=SAFE)
def test_calls_that_only_launch_kernels_are_no_obstacle(new, fn):
    assert obstacle_of(fn, new.normal(8, 8)) is None


@pytest.mark.parametrize("rate", [0.0, 0.2])
def test_atens_efficient_attention_is_an_obstacle_in_both_passes_if_it_has_dropout(new, rate):
    def fn(q):
        return torch.ops.aten._scaled_dot_product_efficient_attention(q, q, q, None, True, rate)[0]

    passes = capture_passes(fn, (new.normal(1, 2, 32, 8).requires_grad_(),), {}, Options(), backward=True)
    found = [obstacle(each.trace, each.translation, home_device(each.trace)) for each, _ in passes]
    assert [bool(each and "dropout's seed" in each) for each in found] == [rate > 0] * 2


@gpu
@pytest.mark.parametrize("fn", SAFE.values(), ids=SAFE)
def test_calls_that_only_launch_kernels_are_replayed(new, fn, replays):
    compiled = recorded(fn, fullgraph=True)
    for x in [new.normal(8, 8, dtype=F64) for _ in range(4)]:
        assert_close(compiled(x), fn(x))
    assert len(replays) == 3


@gpu
@pytest.mark.parametrize(("fn", "reason"), UNSAFE.values(), ids=UNSAFE)
def test_a_graph_with_an_obstacle_runs_on_every_call(new, fn, reason, replays, monkeypatch):
    compiled = recorded(fn, fullgraph=True)
    with pytest.warns(warpweld.Notice, match=f"without CUDA graphs.*{reason}"):
        for step in range(4):
            monkeypatch.setitem(HOST, "scale", step)
            x = new.normal(8, 8, dtype=F64)
            assert_close(compiled(x), fn(x))
    assert not replays
    torch.rand(4, device="cuda")


def shifted_in_place(x):
    y = x + 1
    recorded_programs.shifted_by_host(y)
    return y


tagged_region = torch.compiler.nested_compile_region(lambda x: recorded_programs.scaled_by_host(x.cos()) + 1)

CUT = {name: UNSAFE[name][0] for name in ("mask", "tag", "histogram", "branch")}
CUT |= {"in_place": shifted_in_place, "region": tagged_region}


@pytest.mark.parametrize("name", [*CUT, "nonzero", "effect"])
def test_a_graph_is_cut_only_around_a_call_that_does_nothing_but_fill_its_results(new, name):
    fn = CUT.get(name) or UNSAFE[name][0]
    ((only, _),) = capture_passes(fn, (new.normal(8, 8),), {}, Options(cudagraphs=True))
    cuts = find_cuts(only.trace, only.translation)
    assert (obstacle(only.trace, only.translation, home_device(only.trace), cuts) is None) == (name in CUT)


KEPT = []


@torch.library.custom_op("cuts::keep", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def keep(x: torch.Tensor) -> torch.Tensor:
    KEPT.append(x.detach())
    return x.sum(0).expand_as(x)


keep.register_fake(lambda x: x.sum(0).expand_as(x))


def test_a_graph_is_not_cut_around_a_call_with_an_expanded_result(new):
    ((only, _),) = capture_passes(
        lambda x: keep(x.sin()) + 1, (new.normal(8, 8),), {}, Options(cudagraphs=True)
    )
    assert not find_cuts(only.trace, only.translation)


def test_what_an_operator_between_pieces_keeps_is_not_overwritten(new):
    memory = new.normal(8, 8)
    operand = memory[1:, ::2]
    postponed = PostponedCall(Call(torch.ops.cuts.keep.default, [Passed(0)], {}), {}, [operand])
    postponed.replay()
    wanted = operand.clone()
    memory.zero_()
    assert torch.equal(KEPT[-1], wanted) and KEPT.pop().stride() == operand.stride()


@gpu
@pytest.mark.parametrize("unsafe", CUT.values(), ids=CUT)
def test_what_surrounds_unsafe_calls_is_replayed_in_pieces(new, unsafe, replays, monkeypatch):
    def fn(x, total):
        for _ in range(2):
            for _ in range(10):
                x = x.sin().cumsum(0).t()
            x = x.cos() + unsafe(x).sum() / 100
        total += x
        return x

    compiled, totals = recorded(fn, fullgraph=True), torch.zeros(2, 8, 8, dtype=F64, device="cuda")
    for step in range(5):
        monkeypatch.setitem(HOST, "scale", step)
        x = new.normal(8, 8, dtype=F64)
        assert_close(compiled(x, totals[0]), fn(x, totals[1]))
    assert_close(*totals)
    assert len(replays) == 4 * 3


def with_triton_kernel():
    triton = pytest.importorskip("triton")
    globals()["tl"] = tl = pytest.importorskip("triton.language")  # Where Triton looks for it.

    @triton.jit
    def double(x):
        places = x + tl.arange(0, 64)
        tl.store(places, tl.load(places) * 2)

    def fn(x):
        y = x + 1
        double[(1,)](y)
        return y.sin()

    return fn


@pytest.mark.thorough
def test_a_triton_kernel_is_no_obstacle(new, monkeypatch):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    assert obstacle_of(with_triton_kernel(), new.normal(64)) is None


@gpu
def test_a_triton_kernel_is_replayed(new, replays):
    compiled = recorded(with_triton_kernel(), fullgraph=True)
    for x in [new.normal(64) for _ in range(4)]:
        assert_close(compiled(x), ((x + 1) * 2).sin())
    assert len(replays) == 3


# A capture that fails


def leaves_a_stream(x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10)
    return x + 1


def refuses(x):
    if torch.cuda.is_current_stream_capturing():
        raise ValueError("not in a capture")
    return x + 1


SPOILERS = {
    "waits": lambda x: x + x.sum().item(),
    "waits_for_all": lambda x: torch.cuda.synchronize() or x + 1,
    "copies_from_host": lambda x: x + torch.ones(8, dtype=x.dtype).to(x.device),
    "solves": lambda x: x + torch.linalg.eigvalsh(x @ x.t()),
    "leaves_a_stream": leaves_a_stream,
    "refuses": refuses,
}


@gpu
@pytest.mark.isolated
@pytest.mark.parametrize("name", SPOILERS)
def test_a_failed_capture_leaves_the_process_whole(new, name, replays):
    spoiler = torch.library.custom_op(
        f"spoilers::{name}", SPOILERS[name], mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    spoiler.register_fake(lambda x: torch.empty_like(x))

    def fn(x, large):
        return spoiler(x.sin()) * 2, large.cos()

    compiled, large = recorded(fn), torch.zeros(1 << 26, device="cuda")
    with pytest.warns(warpweld.Notice, match="recording it failed"), counted(fallbacks=4):
        seen = [(x, compiled(x, large)[0]) for x in (new.normal(8, 8, dtype=F64) for _ in range(4))]
    for x, got in seen:
        assert_close(got, fn(x, large)[0])

    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    noise = recorded(lambda x: (x @ x) + torch.rand_like(x))
    assert len({noise(x).sum().item() for _ in range(4)} | {torch.rand(4, device="cuda").sum().item()}) == 5
    assert len(replays) == 3

    # The allocator neither frees its cache nor takes back what other streams used, if it thinks a capture is under way.
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    large.record_stream(torch.cuda.Stream())
    del large
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert before - torch.cuda.memory_reserved() >= 1 << 28


# Modes and switches


@gpu
@pytest.mark.isolated
def test_a_function_recorded_in_inference_mode_can_be_called_outside_it(new, replays):
    compiled = warpweld.jit(lambda x: (x.sin() + 1, torch.rand_like(x)), options={"cudagraphs": True})
    for step, x in enumerate([new.normal(64) for _ in range(8)]):
        with torch.inference_mode() if step < 4 else torch.no_grad():
            result, _ = compiled(x)
        assert_close(result, x.sin() + 1)
        assert result.is_inference() == (step < 4)
    assert len(replays) >= 6


@gpu
def test_a_replay_follows_the_switch_for_tf32_in_convolutions(new, replays):
    x, w = new.normal(8, 64, 32, 32), new.normal(64, 64, 3, 3)
    compiled, want = recorded(F.conv2d), F.conv2d(x.double(), w.double())
    for allow_tf32 in (True, False):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allow_tf32):
            got = [compiled(x, w) for _ in range(3)][-1]
    assert_close(got.double(), want, atol=1e-3, rtol=0)
    assert len(replays) == 4


@gpu
def test_a_dispatch_mode_sees_the_products_of_a_backward_pass(new):
    compiled, x, flops = recorded(mlp()), new.normal(16, 24, dtype=F64), []
    for _ in range(5):
        loss = compiled(x).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        flops.append(counter.get_total_flops())
    assert flops[0] and len(set(flops)) == 1


@gpu
def test_a_users_own_capture_takes_in_a_recorded_function(new):
    x, graph = new.normal(16, 24, dtype=F64), torch.cuda.CUDAGraph()
    with torch.no_grad():
        compiled = recorded(model := mlp())
        for _ in range(3):
            compiled(x)
        with torch.cuda.graph(graph):
            result = compiled(x)
        x.mul_(2)
        graph.replay()
        assert_close(result, model(x))


# cuBLAS's workspaces


@gpu
@pytest.mark.isolated
@pytest.mark.parametrize(("dtype", "bias"), [(F32, False), (F32, True), (F16, True)], ids=str)
def test_a_recorded_product_survives_the_freeing_of_workspaces(new, dtype, bias):
    """Inductor frees all of PyTorch's whenever it records. Products in float32 use those."""

    def fn(a, b):
        return F.linear(a, b, b[0, :16] if bias else None) * 2

    a, b = (new.normal(16, 1 << 17, dtype=dtype) / 8 for _ in range(2))
    for _ in range(32):  # Gives every stream of PyTorch's a workspace.
        with torch.cuda.stream(torch.cuda.Stream()):
            fn(a, b)
    first, second = (warpweld.jit(fn, options={"cudagraphs": True}) for _ in range(2))
    want = [compiled(a, b) for compiled in (first, second) for _ in range(3)][-1]
    del first
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(size << 20, dtype=torch.uint8, device="cuda") for size in (32, 1) * 48]
    assert_close(second(a, b), want)
    assert not any(each.any() for each in bystanders)


@gpu
def test_recordings_share_a_workspace(new, replays):
    compiled, w = recorded(lambda x, w: (x @ w).relu(), dynamic=True), new.normal(64, 64)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for rows in range(2, 34):
        x = new.normal(rows, 64)
        for _ in range(3):
            compiled(x, w)
    assert len(replays) == 64
    assert torch.cuda.memory_reserved() - before < 200 << 20


@gpu
def test_recordings_that_lend_nothing_share_their_temporaries(new, replays):
    def fn(x, w):
        return (x @ w).relu()

    options = {"cudagraphs": True, "matmul": "library"}
    compiled, w = torch.compile(fn, backend="warpweld", dynamic=True, options=options), new.whole(64, 1024)
    inputs, w = [new.whole(rows, 64).half() for rows in range(256, 280)], w.half()
    want = [fn(x.double(), w.double()).half() for x in inputs]
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in range(3):
        assert_close([compiled(x, w) for x in inputs], want)
    assert len(replays) == 2 * len(inputs)
    assert torch.cuda.memory_reserved() - before < 250 << 20


@gpu
def test_recordings_for_two_streams_run_at_once(new, replays):
    operands = [new.whole(16, 1 << 16, dtype=F64) for _ in range(2)]
    functions = [warpweld.jit(lambda a: a @ a.t() + 1, options={"cudagraphs": True}) for _ in range(2)]
    streams, results = [torch.cuda.Stream() for _ in range(2)], []
    torch.cuda.synchronize()
    for turn in range(60):
        with torch.cuda.stream(streams[turn % 2]):
            if turn in (10, 11):
                torch.cuda._sleep(20_000_000)  # So that both queues fill before either drains.
            results.append(functions[turn % 2](operands[turn % 2]))
    torch.cuda.synchronize()
    assert len(replays) == 58
    assert all(torch.equal(result, results[turn % 2]) for turn, result in enumerate(results))


@gpu
def test_threads_share_a_recording(new, replays):
    compiled, failures = warpweld.jit(lambda x: (x @ x).sin(), options={"cudagraphs": True}), []
    inputs = [new.normal(8, 8, dtype=F64) for _ in range(4)]

    def work(x):
        results = [compiled(x) for _ in range(50)]
        failures.append(sum(not torch.allclose(each, (x @ x).sin()) for each in results))

    threads = [threading.Thread(target=work, args=(x,)) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == [0] * 4 and replays


# What is lent


def train(wrap, step, steps=10, width=40):
    model, seen = mlp(width), []
    fn, inputs = wrap(model), Tensors("cuda").normal(steps, 2, 16, 24, dtype=F64)
    for pair in inputs:
        seen.append(step(fn, model, *pair))
        model.zero_grad()
    torch.cuda.synchronize()
    return seen


def assert_trains_as_eager(step, **settings):
    got, want = (train(wrap, step, **settings) for wrap in (recorded, lambda model: model))
    assert_close(got, want)


@gpu
def test_replays_train_as_eager_does_and_overwrite_no_result(new, replays):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 4)).to(
            "cuda", F64
        )

    model, twin, results = make(), make(), []
    fast = recorded(model)
    for step in range(10):
        x = new.normal(5, 8, dtype=F64)
        results.append((fast(x), twin(x)))
        for result in results[-1]:
            result.square().sum().backward()
        assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
        if step != 6:
            model.zero_grad()
            twin.zero_grad()
    assert_close(*zip(*results, strict=True))
    assert_close(model.state_dict(), twin.state_dict())
    assert len(replays) >= 10


@gpu
def test_a_replay_spares_activations_that_a_side_stream_still_reads(new, replays):
    side = torch.cuda.Stream()

    def pack(activation):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(3_000_000)
            kept = activation.clone()
        activation.record_stream(side)
        return kept

    def unpack(kept):
        side.synchronize()
        return kept

    def step(fn, model, a, b):
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            loss = (fn(a) * fn(b)).sum()
        loss.backward()
        torch.cuda.synchronize()
        return model[0].weight.grad.clone()

    assert_trains_as_eager(step)
    assert len(replays) >= 19


@gpu
@pytest.mark.parametrize("width", [40, 1500])
@pytest.mark.parametrize("first_step", [0, 6])
def test_a_replay_spares_gradients_that_a_side_stream_still_reads(new, replays, width, first_step):
    side = torch.cuda.Stream()

    def step(fn, model, x, _):
        fn(x).sin().sum().backward()
        model.steps = getattr(model, "steps", 0) + 1
        if model.steps <= first_step:
            return None
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(30_000_000)
            model[3].weight.grad.record_stream(side)
            return model[3].weight.grad.clone()

    assert_trains_as_eager(step, width=width)
    assert len(replays) >= 12  # Of 20 passes, 3 warm up, and a gradient that arrives elsewhere costs a few.


def assert_gradients_are_lent(width, replays):
    def step(fn, model, x, _):
        replays.clear()
        fn(x).sin().sum().backward()
        before = torch.cuda.memory_allocated()
        model.zero_grad()
        return len(replays), before - torch.cuda.memory_allocated()

    assert train(recorded, step, steps=16, width=width)[-3:] == [(2, 0)] * 3


@gpu
@pytest.mark.isolated  # Blocks that other tests have left make addresses wander, until no recording is left.
@pytest.mark.parametrize("width", [40, 500, 1500])
def test_gradients_that_stay_on_one_stream_are_not_copied(new, replays, width):
    assert_gradients_are_lent(width, replays)


@gpu
@pytest.mark.isolated
def test_gradients_in_expandable_segments_are_not_copied(new, replays):
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    for width in (40, 500, 1500):
        torch.compiler.reset()
        assert_gradients_are_lent(width, replays)


@gpu
@pytest.mark.parametrize("moves_at_first", [False, True])
def test_a_backward_pass_reads_activations_where_the_forward_pass_left_them(new, moves_at_first, monkeypatch):
    copied, replay = [], Recording.replay

    def counting(self, arguments, *others):
        copied.append(len(self.copied))
        return replay(self, arguments, *others)

    monkeypatch.setattr(Recording, "replay", counting)
    compiled, x = recorded(model := mlp()), new.normal(16, 24, dtype=F64)
    results = [compiled(x) for _ in range(4 * moves_at_first)]
    gradient = torch.ones_like(x)
    for step in range(18 if moves_at_first else 3):
        (results.pop() if step < 4 and results else compiled(x)).backward(gradient)
        model.zero_grad()
    assert copied[-2:] == [0, 0]


@gpu
def test_a_replay_spares_a_gradient_of_which_only_the_storage_is_kept(new):
    def step(fn, model, x, _):
        fn(x).sin().sum().backward()
        return model[0].bias.grad.untyped_storage()

    got, want = (train(wrap, step) for wrap in (recorded, lambda model: model))
    assert_close(
        *([torch.empty(0, dtype=F64, device="cuda").set_(each) for each in seen] for seen in (got, want))
    )


@gpu
def test_a_replay_takes_saved_tensors_in_any_layout(new):
    def step(fn, model, x, _):
        model.steps = getattr(model, "steps", 0) + 1
        turned = torch.autograd.graph.saved_tensors_hooks(
            lambda x: x.mT.contiguous().mT if x.ndim == 2 and model.steps > 5 else x.clone(), lambda x: x
        )
        with turned:
            loss = fn(x).sin().sum()
        loss.backward()
        return [each.grad.clone() for each in model.parameters()]

    assert_trains_as_eager(step)


@gpu
def test_two_parameters_with_one_gradient_do_not_share_it(new, replays):
    a, b = (new.normal(8).requires_grad_() for _ in range(2))
    compiled = recorded(lambda a, b: (a + b).sin())
    for _ in range(5):
        a.grad = b.grad = None
        compiled(a, b).sum().backward()
        a.grad.zero_()
        assert_close(b.grad, (a + b).cos())
    assert len(replays) >= 6


@gpu
def test_a_weight_that_changes_before_its_backward_pass_is_an_error(new):
    x, w = (new.normal(8, 8).requires_grad_() for _ in range(2))
    compiled = recorded(lambda x, w: (x * w).sin())
    for _ in range(4):
        loss = compiled(x, w).sum()
        w.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        del loss


@gpu
def test_an_argument_that_comes_to_alternate_between_addresses_is_replayed_at_both(new, replays):
    compiled, a, b = recorded(lambda x: x + 1), new.whole(8), new.whole(8)
    for x in [a, a, b, a, b]:
        compiled(x)
    replays.clear()
    assert all(torch.equal(compiled(x), x + 1) for x in [a, b, a, b])
    assert len(replays) == 4


@gpu
def test_gradients_are_lent_after_hundreds_of_recordings(new, replays):
    """Python keeps the numbers up to 256 alive, whatever happens to the references to them."""
    x = torch.zeros(1, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(260):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            x.add_(1)
            graph.capture_end()
    assert_gradients_are_lent(40, replays)


@gpu
def test_an_argument_that_comes_to_overlap_an_updated_one_is_not_copied(new, replays):
    def fn(total, x):
        total += 1
        return x * 2

    compiled, whole = recorded(fn), new.whole(16)
    for x in [new.whole(8) for _ in range(3)]:
        compiled(whole[:8], x)
    twin = whole.clone()
    assert_close(compiled(whole[:8], whole[4:12]), fn(twin[:8], twin[4:12]))
    assert len(replays) == 2


@gpu
@pytest.mark.filterwarnings("ignore::warpweld.Notice")
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_attention_with_dropout_draws_on_replay_what_a_run_does(new, replays, dtype):
    def play(compiled):
        torch.manual_seed(0)
        seen = []
        for _ in range(5):
            q.grad = None
            result = compiled(q)
            result.float().square().sum().backward()
            seen.append((result.detach(), q.grad.clone()))
        return seen

    def fn(q):
        return F.scaled_dot_product_attention(q, q, q, dropout_p=0.2, is_causal=True)

    q = new.normal(2, 2, 128, 64, dtype=dtype).requires_grad_()
    assert_close(play(recorded(fn)), play(torch.compile(fn, backend="warpweld")), atol=0.1, rtol=0.03)
    assert len(replays) >= 6 or dtype == F32  # That is left to ATen, and is not recorded.


# The search


@gpu
@pytest.mark.parametrize("first", range(0, 24, 6))
def test_random_sequences_of_calls_give_eagers_results(first):
    replayed = 0
    for seed in range(first, first + 6):
        script = random_calls.draw(random.Random(str(seed)))
        replays, problem = random_calls.judge(script, "cuda")
        assert not problem, script
        replayed += replays
    assert replayed


@pytest.mark.emulator
@pytest.mark.parametrize(
    "seed", [2, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(3, 12))]
)
def test_rehearsed_sequences_of_calls_give_eagers_results(seed):
    script = random_calls.draw(random.Random(str(seed)))
    replays, problem = random_calls.judge(script, "cpu")
    assert not problem, script
    assert replays or not recorded_programs.PROGRAMS[script.program].is_recorded
