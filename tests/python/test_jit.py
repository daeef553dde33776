"""warpweld.jit traces again whenever an old trace would give a wrong answer."""

import collections
import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import warpweld
from harness import BF16, F64, assert_same, check, check_calls, counted


def counting_traces(fn):
    runs = []

    def traced(*args, **kwargs):
        runs.append(None)
        return fn(*args, **kwargs)

    return warpweld.jit(traced), runs


def test_a_second_call_runs_no_python_of_the_function(new):
    fast, runs = counting_traces(lambda x, y: F.gelu(x + y))
    fast(new.normal(4, 9), new.normal(9))
    runs.clear()
    x, y = new.normal(4, 9), new.normal(9, offset=1)
    with counted(launches=1):
        assert_same(fast(x, y), F.gelu(x + y))
    assert not runs


def test_layouts_dtypes_and_numbers_are_guarded(new):
    def fn(x, y, gain):
        return x * gain + y * gain

    x, y = new.normal(6, 6), new.normal(6, 6)
    tensors = [(x, x), (x, y), (x.t(), y), (x[:3], y[:3]), (x.to(BF16), y)]
    calls = [(*pair, 2) for pair in tensors] + [(x, y, gain) for gain in (2.5, 0.0, -0.0, True)]
    check_calls(fn, calls, compiled=warpweld.jit(fn), exact=True)


def test_arguments_and_results_keep_their_structure(new):
    pair = collections.namedtuple("pair", "low high")

    def fn(bounds, *, named):
        return {"sum": bounds.low + named["x"][0], "rest": (None, 3, [bounds.high * 2])}

    bounds, named = pair(new.normal(5), new.normal(5)), {"x": [new.normal(5)]}
    torch.testing.assert_close(warpweld.jit(fn)(bounds, named=named), fn(bounds, named=named))


def test_gradients_and_grad_mode(new):
    def fn(x, weight):
        return F.layer_norm(x, (33,), weight).tanh()

    fast, args = warpweld.jit(fn), (new.normal(7, 33), new.normal(33))
    check(fn, *args, compiled=fast)
    check(fn, *args, compiled=fast, backward=True)
    with torch.no_grad():
        assert not fast(*(each.requires_grad_() for each in args)).requires_grad


def test_autocast_is_guarded(new, device):
    fast, x = warpweld.jit(lambda x: (x @ x).relu()), new.normal(8, 8)
    assert fast(x).dtype == x.dtype
    with torch.autocast(device, dtype=BF16):
        assert_same(fast(x), (x @ x).relu())


def test_a_module_is_read_anew_on_each_call(new, device):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.SiLU()).to(device, F64)

    model, twin, x = make(), make(), new.normal(9, 6, dtype=F64)
    fast = warpweld.jit(model)
    for step in range(4):
        for each, call in ((model, fast), (twin, twin)):
            each.train(step != 2)
            each[1].weight = nn.Parameter(each[1].weight.detach() + 1)
            call(x).square().sum().backward()
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
        torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_a_tensor_in_a_closure_is_read_anew_and_gets_a_gradient(new):
    scale, x = new.normal(5).requires_grad_(), new.normal(5)
    fast = warpweld.jit(lambda x: x * scale)
    fast(x)
    scale.detach().add_(1)
    result = fast(x)
    result.sum().backward()
    assert_same(result.detach(), x * scale.detach())
    assert_same(scale.grad, x)


def test_a_gradient_that_would_be_lost_is_an_error(new):
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, grad: grad * 2)

    hidden = new.normal(5).requires_grad_()
    with pytest.raises(warpweld.UserError, match="Make it an argument"):
        warpweld.jit(lambda x: Twice.apply(hidden) + x)(new.normal(5))


@pytest.mark.filterwarnings("ignore::warpweld.Notice")
def test_updates_see_an_overlap_that_appears_later(new):
    def fn(written, read):
        written.add_(1)
        return read * 2

    base = new.normal(12)
    calls = [(new.normal(8), new.normal(8)), (base[:8], base[4:])]
    check_calls(fn, calls, compiled=warpweld.jit(fn), fallbacks=True)


@pytest.mark.parametrize(
    "fn", [lambda x: x if x.sum() > 0 else -x, lambda x: x[x > 0], lambda x: x.max().item()]
)
def test_dependence_on_data_is_a_clear_error(new, fn):
    with pytest.raises(warpweld.UserError, match="depend on a tensor's values"):
        warpweld.jit(fn)(new.normal(5))


def test_an_unhashable_argument_is_a_clear_error(new):
    with pytest.raises(warpweld.UserError, match="unhashable type: 'set'"):
        warpweld.jit(lambda x, names: x)(new.normal(5), {"a"})


def test_it_nests_in_itself_and_in_torch_compile(new):
    inner, x = warpweld.jit(lambda x: x.sin()), new.normal(5)
    for wrap in (warpweld.jit, torch.compile(backend="warpweld", fullgraph=True)):
        with counted(launches=1):
            assert_same(wrap(lambda x: inner(x) + 1)(x), x.sin() + 1)


def test_threads_may_trace_and_call_one_module_at_once(new, device):
    model = nn.LayerNorm(9).to(device).requires_grad_(False)
    fast, inputs = warpweld.jit(model), [new.normal(1 + i % 3, 9) for i in range(12)]
    with ThreadPoolExecutor(4) as pool, counted(launches=len(inputs)):
        results = list(pool.map(fast, inputs))
    torch.testing.assert_close(results, [model(x) for x in inputs])


def test_the_default_device_is_guarded(new):
    fast = warpweld.jit(lambda: torch.ones(3))
    assert not fast().is_meta
    with torch.device("meta"):
        assert fast().is_meta
    with torch.device(new.device), counted():
        assert_same(fast(), new.of([1, 1, 1]))


def test_modes_and_transforms_see_the_operators(new):
    class Cosine(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.cos if func is torch.sin else func)(*args, **(kwargs or {}))

    x, fast = new.normal(4, 4), warpweld.jit(lambda x: torch.sin(x @ x).sum())
    with counted():
        fast(x)
    with Cosine():
        assert_same(fast(x), (x @ x).cos().sum())
    with FlopCounterMode(display=False) as counter:
        fast(x)
    assert counter.get_total_flops() == 2 * 4**3
    assert_same(torch.func.grad(fast)(x), torch.func.grad(fast.__wrapped__)(x))


class Stateful(nn.Module):
    def __init__(self, step, state):
        super().__init__()
        self.step, self.attribute, self.log = step, None, []
        self.register_buffer("buffer", state)

    def forward(self, x):
        return self.step(self, x)


WEIGHT = torch.ones(3, requires_grad=True)


def remember(module, x):
    module.attribute = x * 2 if module.attribute is None else module.attribute + x
    return module.attribute + 1


def count(module, x):
    module.attribute = (module.attribute or 0) + 1
    return x * module.attribute


@dataclasses.dataclass
class Wrapped:
    value: torch.Tensor


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (remember, "for a later call"),
        (lambda module, x: setattr(module, "buffer", module.buffer + x), "replaces the tensor 'buffer'"),
        (lambda module, x: setattr(x, "data", x * 2), "assigns the `data`"),
        (lambda module, x: x if x.grad is None else x - x.grad, "reads the `grad`"),
        (lambda module, x: (x * WEIGHT.to(x.device)).sum().backward(), "calls `backward`"),
        (lambda module, x: [Wrapped(x + 1)], "in a Wrapped"),
        (lambda module, x: setattr(module, "attribute", Wrapped(x + 1)), "in a Wrapped in self.attribute"),
        (lambda module, x: module.log.append(x * 2), "into the list self.log"),
        (count, "changes self.attribute, and then computes something else"),
        (lambda module, x: x.register_hook(torch.neg), "registers a hook"),
        (lambda module, x: (y := x * 2, y.retain_grad()), "retain_grad"),
        (
            lambda module, x: (y := x * 2, y.register_hook(module.log.append))[0],
            "self.log during the backward",
        ),
        (lambda module, x: (y := x * 2, y.register_hook(WEIGHT.mul))[0], "only in its backward pass"),
        (lambda module, x: checkpoint(torch.sin, x, use_reentrant=True), "use_reentrant=False"),
        (lambda module, x: torch.rand(3, generator=torch.default_generator), "`generator`"),
    ],
)
@pytest.mark.filterwarnings("ignore:Error detected in")
def test_state_that_a_trace_would_lose_is_an_error(new, step, words):
    state = new.whole(3)
    module = Stateful(step, state)
    with pytest.raises(warpweld.UserError, match=words):
        warpweld.jit(module)(new.whole(3).requires_grad_())
    assert module.attribute is None and module.buffer is state and not module.log


def test_tracing_leaves_no_fake_tensor_in_a_module(new):
    def step(module, x):
        module.attribute = x * 2
        module.buffer += x
        return module.attribute + 1

    x, state = new.whole(3), new.of([0, 0, 0])
    module = Stateful(step, state)
    fast = warpweld.jit(lambda x: module(x))
    with counted():
        assert_same(fast(x) + fast(x), 4 * x + 2)
    assert torch.equal(module.attribute, 2 * x) and module.buffer is state and torch.equal(state, 2 * x)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, cache: cache.update(keys=torch.cat([cache["keys"], x])),
        lambda x, cache: cache["log"].append(x * 2),
        lambda x, cache: cache["log"].append(1),
        lambda x, cache: cache.pop("keys"),
    ],
)
def test_changing_a_container_that_is_an_argument_is_an_error(new, change):
    cache = {"keys": (keys := new.whole(2)), "log": []}
    with pytest.raises(warpweld.UserError, match=r"changes its argument args\[1\]\['(keys|log)'\]"):
        warpweld.jit(change)(new.whole(1), cache)
    assert cache["keys"] is keys and not cache["log"]


class Plain:
    pass


def test_stored_tensors_are_stored_on_each_call_with_their_gradients(new):
    plain, totals, last = Plain(), {"sum": new.of([0, 0, 0])}, None

    def step(module, x):
        nonlocal last
        module.attribute, plain.inner.pair, last = x.square().sum(), (x * 2, 7), x
        totals["sum"] += x.detach()
        return x + 1

    module, total = Stateful(step, None), totals["sum"]
    fast, inputs = warpweld.jit(module), [new.whole(3).requires_grad_() for _ in range(3)]
    for i, x in enumerate(inputs):
        if i != 1:
            plain.inner = Plain()
        with counted():
            (fast(x).sum() + module.attribute).backward()
        torch.testing.assert_close((x.grad, plain.inner.pair, last), (1 + 2 * x, (x * 2, 7), x))
    assert totals["sum"] is total and torch.equal(total, sum(inputs))


def test_the_first_call_may_lie_in_a_checkpoint(new):
    def checkpointed(fn):
        return lambda x: checkpoint(fn, x, use_reentrant=False)

    def fn(x):
        return x.sin() * x

    check(checkpointed(fn), new.normal(8), compiled=checkpointed(warpweld.jit(fn)), backward=True)


def test_an_argument_may_also_be_captured(new):
    captured, other = new.whole(4), new.whole(4)
    fast = warpweld.jit(lambda x: x * 2 + captured)
    for x in (captured, other):
        assert_same(fast(x), x * 2 + captured)


def test_the_flag_of_a_module_that_is_never_called_is_guarded(new):
    module, x = nn.Module(), new.whole(4)
    fast = warpweld.jit(lambda x: x * 2 if module.training else x * 3)
    assert_same(fast(x), x * 2)
    module.eval()
    assert_same(fast(x), x * 3)


@dataclasses.dataclass(frozen=True)
class Frozen:
    gain: object


@pytest.mark.parametrize(
    "values", [(Frozen(2.0), Frozen(2)), (numpy.float64(0), numpy.float64(-0.0))], ids=["field", "zero"]
)
def test_arguments_that_only_compare_equal_have_their_own_traces(new, values):
    def fn(x, value):
        return (product := x * getattr(value, "gain", value)), 1 / product

    calls = [(new.integers(1, 9, 4), value) for value in values]
    check_calls(fn, calls, compiled=warpweld.jit(fn), fallbacks=None)


def test_the_attributes_that_are_read_of_an_argument_are_read_anew(new):
    fast, runs = counting_traces(lambda x, given: x * given.gain + given.frozen.gain.bias)
    x, given, inner = new.whole(4), Plain(), Plain()
    given.frozen = Frozen(inner)
    for step, gain in enumerate((2, 3, 2)):
        runs.clear()
        given.gain, inner.bias, given.unread = gain, new.whole(4), step
        assert_same(fast(x, given), x * gain + inner.bias)
    assert not runs


def test_a_call_reads_what_another_kind_of_call_has_stored(new):
    class Cached(nn.Module):
        def forward(self, x, fills):
            if fills:
                self.cache = x * 2, x + 1
                return -x
            return x + self.cache[0] * self.cache[1]

    fast, eager = warpweld.jit(Cached()), Cached()
    with counted():
        for fills in (True, False) * 3:
            x = new.whole(3)
            assert_same(fast(x, fills), eager(x, fills))


def test_a_captured_tensor_may_be_replaced(new):
    scale = kept = new.whole(3)
    bound = functools.partial(torch.add, other=kept)

    def fn(x):
        return bound(x * scale)

    fast, x = warpweld.jit(fn), new.whole(3)
    with counted():
        for _ in range(3):
            assert_same(fast(x), fn(x))
            scale = new.whole(3)


def test_an_argument_may_refer_to_itself(new):
    class Node:
        def __init__(self):
            self.factor, self.ring = 2, [self]

        def __eq__(self, other):
            return self.factor == other.factor

        def __hash__(self):
            return self.factor

    x = new.whole(3)
    with counted():
        assert_same(warpweld.jit(lambda x, node: x * node.factor)(x, Node()), x * 2)
