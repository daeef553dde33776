"""Kernels stay on their own side of a call with an effect: an operator's, a stream's, an event's or a storage's."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import warpweld
from harness import BF16, F32, assert_same, check_calls, compile, counted
from warpweld import errors
from warpweld.compat import effects

ACTIONS = {}  # What the operators below do, by their argument.


def define(name, schema="(str action) -> ()", fake=lambda action: None):
    def act(action, *tensors):
        ACTIONS[action]()
        return tensors[0].clone() if tensors else None

    torch.library.custom_op(f"effects::{name}", act, mutates_args=(), schema=schema).register_fake(fake)
    return getattr(torch.ops.effects, name).default


marked = torch.fx.has_side_effect(define("marked"))
with_token = define("with_token")
torch.library._register_effectful_op("effects::with_token", torch._library.effects.EffectType.ORDERED)
WITH_RESULT = "(str action, Tensor x) -> Tensor", lambda action, x: torch.empty_like(x)
marked_with_result = torch.fx.has_side_effect(define("marked_with_result", *WITH_RESULT))
pure = define("pure", *WITH_RESULT)

effectful = pytest.mark.parametrize("effect", [marked, with_token], ids=["marked", "with_token"])


@pytest.fixture(autouse=True)
def fresh_actions_and_notices():
    ACTIONS["nothing"] = lambda: None
    errors.notify_once.cache_clear()


def launches_around(fn, *args):
    """How many kernels a call launches before the first action "count", between each two, and after the last."""
    counts = []
    ACTIONS["count"] = lambda: counts.append(warpweld.stats().launches)
    before = warpweld.stats().launches
    compile(fn)(*args)
    return [b - a for a, b in zip([before, *counts], [*counts, warpweld.stats().launches], strict=True)]


@effectful
def test_kernels_fuse_between_effects_and_never_across_one(new, effect):
    def fn(x, other):
        y = (x + 1).sin()
        effect("count")
        z = (y * 2).cos()
        effect("count")
        effect("count")
        return y, z, (other + 1).sin()  # Alone, this would share the first launch.

    assert launches_around(fn, new.normal(8, 8), new.normal(8, 8)) == [1, 1, 0, 1]


def test_an_effectful_operator_with_a_result_is_a_barrier_and_a_pure_one_is_not(new):
    def around(operator):
        return lambda x, w: x.sin() + operator("count", w)

    assert launches_around(around(marked_with_result), new.normal(8), new.normal(8)) == [1, 1]
    assert launches_around(around(pure), new.normal(8), new.normal(8)) == [0, 1]


def test_an_effect_in_a_branch_is_a_barrier(new):
    def branch(x):
        marked("count")
        return x.clone()

    def fn(x, flag):
        return x.sin() + torch.cond(flag, branch, torch.clone, (x,))

    assert launches_around(fn, new.normal(8), new.of(True, torch.bool)) == [1, 1]


READS = {
    "elementwise": lambda x: x * 2,
    "copy": lambda x: x.clone(),
    "view": lambda x: x.t()[1:],
    "view_of_a_value": lambda x: (x + 1).t()[1:],
    "broadcast": lambda x: x[0].sin().expand(4, -1),
    "bit_cast": lambda x: (x + 1).view(torch.int32) >> 20,
    "reduction": lambda x: x.sum(1),
    "several_results": lambda x: torch.stack(torch.var_mean(x, 1)),
    "softmax": lambda x: x.softmax(1),
    "product": lambda x: x @ x.t(),
    "sort": lambda x: x.sort(1).values,
    "fallback": lambda x: x.mode(1).values,
}
TENSOR_CORE_READS = {
    "product_with_epilogue": lambda x: (x @ x.t()).relu(),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3),
}


@pytest.mark.parametrize(
    ("read", "dtype"),
    [*((each, F32) for each in READS.values()), *((each, BF16) for each in TENSOR_CORE_READS.values())],
    ids=[*READS, *TENSOR_CORE_READS],
)
def test_memory_is_read_on_the_side_of_an_effect_where_eager_reads_it(new, read, dtype):
    """As when the effect waits for a transfer into the argument."""

    def fn(x):
        before = read(x)
        marked("overwrite")
        return before + 0, read(x) + 0

    def call(fn):
        x = first.clone()
        ACTIONS["overwrite"] = lambda: x.copy_(second)
        return fn(x)

    first, second = (new.whole(6, 16, dtype=dtype) for _ in range(2))
    with counted(fallbacks=None):
        got = call(compile(fn))
    for each, want in zip(got, call(fn), strict=True):
        assert_same(each, want)


@effectful
def test_a_graph_with_effects_trains_with_dynamic_sizes(new, effect):
    def fn(x, w):
        hidden, gate = (x @ w).chunk(2, -1)
        normed = F.layer_norm(hidden, hidden.shape[1:])
        effect("nothing")
        return normed * gate.sigmoid()

    calls = [(new.normal(rows, 8), new.normal(8, 16)) for rows in (5, 7)]
    check_calls(fn, calls, dynamic=True, backward=True, fallbacks=None, tolerance=1e-3)


def test_an_effect_in_a_backward_pass_is_a_barrier_there(new):
    class Announced(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            doubled = gradient * 2
            with_token("count")
            return doubled

    x, counts = new.normal(8).requires_grad_(), []
    ACTIONS["count"] = lambda: counts.append(warpweld.stats().launches)
    result = compile(lambda x: Announced.apply(x.sin()))(x)
    before = warpweld.stats().launches
    result.backward(torch.ones_like(x))
    assert counts == [before + 1]
    assert_same(x.grad, 2 * x.detach().cos())


def test_random_numbers_after_an_effect_come_from_the_generator_that_it_leaves(new):
    def fn(x):
        marked("seed")
        first = torch.rand_like(x)
        marked("seed")
        return first, torch.rand_like(x)

    ACTIONS["seed"] = lambda: torch.manual_seed(3)
    with counted(fallbacks=None):
        assert_same(*compile(fn)(new.normal(64)), exact=True)


@effectful
def test_an_effect_sees_the_updates_in_place_that_precede_it(new, effect):
    def fn(x):
        x.add_(1)
        effect("look")
        x.add_(1)

    x, seen = new.of([0]), []
    ACTIONS["look"] = lambda: seen.append(x.item())
    with pytest.warns(warpweld.Notice, match="updates in place after effects"):
        compile(fn)(x)
    assert (seen, x.item()) == ([1], 2)


@torch.no_grad()
def test_an_argument_is_read_before_its_storage_is_freed(new):
    def fn(x, w):
        y = x.sin()
        x.untyped_storage().resize_(0)
        return y + w @ w

    x, w = new.normal(8, 8), new.normal(8, 8)
    want = x.sin() + w @ w
    with pytest.warns(warpweld.Notice, match="resizes a storage"):
        assert_same(compile(fn)(x, w), want)
    assert x.untyped_storage().nbytes() == 0


@torch.no_grad()
def test_an_argument_can_be_given_storage_and_then_filled(new):
    """FSDP does this to its parameters."""

    def fn(x, out):
        out.untyped_storage().resize_(x.untyped_storage().size())
        out.copy_(x.sin())

    x, out = new.normal(10), new.normal(10)
    out.untyped_storage().resize_(0)
    compile(fn)(x, out)
    assert_same(out, x.sin())


def test_a_function_with_streams_runs_in_eager_and_those_that_it_calls_are_compiled(new, device):
    stream = torch.Stream(device=device)

    def inner(x):
        return x.sin() + 1

    def fn(x):
        with stream:
            return inner(x)

    x = new.normal(8)
    with pytest.warns(warpweld.Notice, match="streams or events"), counted():
        got = torch.compile(fn, backend="warpweld")(x)
    if x.is_cuda:
        stream.synchronize()
    assert_same(got, inner(x))


def test_explain_says_why_a_graph_with_effects_runs_in_eager(new, device):
    stream = torch.Stream(device=device)

    def on_a_stream(x):
        with stream:
            return x + 1

    def updating(x):
        x.add_(1)
        marked("nothing")

    for fn, reason in (on_a_stream, "streams or events"), (updating, "updates in place"):
        report = warpweld.explain(fn, new.normal(8))
        assert not report.kernels and reason in report.fallbacks[0].reason


def test_streams_under_strict_are_an_error(new, device):
    stream = torch.Stream(device=device)

    def fn(x):
        with stream:
            return x + 1

    with pytest.raises(warpweld.UserError, match="streams or events"):
        compile(fn, strict=True)(new.normal(8))


def test_a_stream_inside_a_checkpoint_is_found(new, device):
    stream = torch.Stream(device=device)

    def body(x):
        with stream:
            return x.sin()

    with pytest.warns(warpweld.Notice, match="streams or events"):
        torch.compile(lambda x: checkpoint(body, x, use_reentrant=False), backend="warpweld")(new.normal(8))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "form", ["current_waits", "side_waits", "event_waits", "caller_waits", "whole_graph"]
)
def test_a_kernel_reads_a_buffer_only_after_its_event(new, form, monkeypatch):
    producer, side, ready = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.Event()

    def current_waits(a, buffer):
        y = a + 1
        torch.cuda.current_stream().wait_event(ready)
        return y * buffer

    def event_waits(a, buffer):
        y = a + 1
        ready.wait()
        return y * buffer

    def side_waits(a, buffer):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            side.wait_event(ready)
            z = (a + 1) * buffer
        torch.cuda.current_stream().wait_stream(side)
        return z

    def caller_waits(a, buffer):
        with torch.cuda.stream(side):
            return (a + 1) * buffer

    def whole_graph(a, buffer):
        with torch.cuda.stream(side):
            side.wait_event(ready)
            return (a + 1) * buffer

    if form == "whole_graph":  # As under `fullgraph=True` in newer releases.
        monkeypatch.setattr(effects, "may_skip_frame", lambda: False)
    compiled = torch.compile(locals()[form], backend="warpweld")
    a, buffer = torch.ones(4096, device="cuda"), torch.zeros(4096, device="cuda")
    for _ in range(3):
        buffer.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            torch.cuda._sleep(200_000_000)
            buffer.fill_(3)
            ready.record()
        if form == "caller_waits":
            side.wait_event(ready)
        product = compiled(a, buffer)
        torch.cuda.synchronize()
        assert product[0].item() == 6
    if form == "whole_graph":
        effects.forget_streams_and_events()


@pytest.mark.gpu
@pytest.mark.parametrize("through_operator", [False, True])
def test_an_event_is_recorded_after_the_kernel_before_it(new, through_operator):
    side, done = torch.cuda.Stream(), torch.cuda.Event()
    ACTIONS["record"] = done.record

    def fn(x):
        y = x + 1
        marked("record") if through_operator else done.record()
        return y

    compiled, x = torch.compile(fn, backend="warpweld"), torch.zeros(1 << 28, device="cuda")
    done.record()
    for step in range(4):
        x.fill_(step)
        torch.cuda._sleep(100_000_000)
        y = compiled(x)
        with torch.cuda.stream(side):
            side.wait_event(done)
            last = y[-1:].clone()
        torch.cuda.synchronize()
        assert last.item() == step + 1
