"""Whatever a function under warpweld.jit reads or changes in Python, a call does what it does in eager PyTorch.

Each program runs twice: `wrap` is first nothing, and then jit. What it yields must be the same both times.
"""

import argparse
import collections
import contextvars
import dataclasses
import functools
import logging
import os
import random
import re
import types
import warnings
from unittest import mock

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import random_states
import warpweld
from harness import F64, Tensors, counted, name_of
from warpweld.errors import notify_once

# Of EITHER, some operators may run in eager, and it may depend on PyTorch's release.
WHOLE, IN_PIECES, EITHER = [], [], []


def among(programs):
    return lambda program: programs.append(program) or program


class Plain:
    pass


class Scaling(nn.Module):
    def __init__(self, new):
        super().__init__()
        self.weight = nn.Parameter(new.whole(4))
        self.register_buffer("buffer", new.whole(4))

    def forward(self, x):
        return x * self.weight


# Identity and attributes


@among(EITHER)
def a_parameter_in_a_set(wrap, new, x):
    layer = Scaling(new)
    decayed = {layer.weight}
    fn = wrap(lambda x: layer(x) + sum(p * 2 for p in layer.parameters() if p in decayed))
    yield fn(x)
    decayed.clear()
    yield fn(x)


@among(WHOLE)
def attributes_of_a_parameter(wrap, new, x):
    layer = Scaling(new)
    fn = wrap(lambda x: x * getattr(layer.weight, "scale", 1))
    yield fn(x)
    for layer.weight.scale in (2, 3):
        yield fn(x)


@among(WHOLE)
def the_type_of_a_tensor(wrap, new, x):
    fn = wrap(lambda x: x * (2 if isinstance(x, nn.Parameter) else 3))
    yield fn(x), fn(nn.Parameter(x, requires_grad=False))


SHARED = None


@among(WHOLE)
def a_global_that_is_also_an_argument(wrap, new, x):
    global SHARED
    SHARED, fn = new.whole(4), wrap(lambda x: x * SHARED)
    yield fn(SHARED), fn(x)


@among(WHOLE)
def two_objects_that_become_one(wrap, new, x):
    @wrap
    def fn(x, written, read):
        written.gain = 2
        return x * read.gain

    first, second = Plain(), Plain()
    first.gain = second.gain = 3
    yield fn(x, first, second), fn(x, second, second)


@among(WHOLE)
def two_dicts_that_become_one(wrap, new, x):
    @wrap
    def fn(x, written, read):
        written["gain"] = 2
        return x * sum(read.values())

    one = {"gain": 3}
    yield fn(x, {"gain": 3}, {"gain": 3}), fn(x, one, one)


@among(WHOLE)
def an_attribute_that_appears_and_hides_another(wrap, new, x):
    class Settings:
        gain = 2

    settings, fn = Settings(), wrap(lambda x: x * settings.gain * Settings.gain)
    yield fn(x)
    Settings.gain = 3
    yield fn(x)
    settings.gain = 2
    yield fn(x)


@among(EITHER)
def what_is_missing_at_first(wrap, new, x):
    def function():
        pass

    table, plain, module = {}, Plain(), types.ModuleType("module")

    @wrap
    def fn(x):
        found = [getattr(function, "gain", 0), 2 * hasattr(module, "gain")]
        for read in (lambda: table["gain"], lambda: plain.gain):
            try:
                found.append(read())
            except (KeyError, AttributeError):
                found.append(0)
        return x * 2, found

    yield fn(x)
    for owner in (table, vars(plain), vars(module), vars(function)):
        owner["gain"] = 3
        yield fn(x)


# State that the caller changes


@among(WHOLE)
def a_namespace_inside_an_argument(wrap, new, x):
    holder, fn = Plain(), wrap(lambda holder, x: x * holder.config.scale)
    holder.config = argparse.Namespace()
    for holder.config.scale in (2, 3, 0.0, -0.0):
        yield 1 / fn(holder, x)


@among(WHOLE)
def a_tuple_of_tensors_in_a_list(wrap, new, x):
    state, fn = types.SimpleNamespace(layers=[None]), wrap(lambda x: x * state.layers[0][0])
    for _ in range(2):
        state.layers[0] = new.whole(4), new.whole(4)
        yield fn(x)


@among(WHOLE)
def changes_to_a_module(wrap, new, x):
    model = nn.Sequential(Scaling(new), Scaling(new))
    fn = wrap(model)
    for change in (
        lambda: None,
        lambda: model[0].register_forward_hook(lambda module, args, result: result + 1),
        lambda: model.to(F64),
        lambda: setattr(model[1], "weight", model[0].weight),
        lambda: model.requires_grad_(False),
        lambda: setattr(model[1], "forward", torch.neg),
        lambda: model.add_module("1", nn.Identity()),
    ):
        change()
        yield (result := fn(x)), result.requires_grad


@among(WHOLE)
def replaced_functions_and_defaults(wrap, new, x):
    class Layer:
        def apply(self, x, gain=2):
            return x * gain

    layer, fn = Layer(), wrap(lambda x: layer.apply(x))
    yield fn(x)
    Layer.apply.__defaults__ = (3,)
    yield fn(x)
    Layer.apply = lambda self, x: x * 2
    yield fn(x)
    layer.apply = lambda x: x * 3
    yield fn(x)


@among(WHOLE)
def methods_that_are_replaced_added_and_removed(wrap, new, x):
    class Base(nn.Module):
        def forward(self, x):
            return x * 2

        def __len__(self):
            return 1

    class Layer(Base):
        pass

    layer = Layer()
    fn = wrap(lambda x: layer(x) * len(layer))
    for change in (
        lambda: None,
        lambda: setattr(Base, "forward", lambda self, x: x * 3),
        lambda: setattr(Layer, "forward", lambda self, x: x * 2),
        lambda: delattr(Layer, "forward"),
        lambda: setattr(Base, "__len__", lambda self: 2),
    ):
        change()
        yield fn(x)


@among(WHOLE)
def a_hook_on_all_modules(wrap, new, x):
    fn = wrap(Scaling(new))
    yield fn(x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, result: result + 1):
        yield fn(x)
    yield fn(x)


@among(WHOLE)
def an_attribute_that_comes_to_hide_getattr(wrap, new, x):
    class Defaults:
        def __getattr__(self, name):
            if name not in ("gain", "bias"):
                raise AttributeError(name)
            return 2

    class Table(Defaults, dict):
        pass

    fn = wrap(lambda x, settings: x * settings.gain + getattr(settings, "bias", 0))
    for settings in (Defaults(), Table()):
        yield fn(x, settings)
        for name in ("gain", "bias"):
            setattr(settings, name, 3)
            yield fn(x, settings)


@among(WHOLE)
def globals_of_a_script_that_only_calls_itself_main(wrap, new, x):
    scope = {"__name__": "__main__", "gain": 2}
    exec("def fn(x):\n    global calls\n    calls = gain\n    return x * gain", scope)
    fn = wrap(scope["fn"])
    for scope["gain"] in (2, 3):
        yield fn(x), scope["calls"]


@among(EITHER)
def the_environment_and_a_context_variable(wrap, new, x):
    gain = contextvars.ContextVar("gain")
    fn = wrap(lambda x: x * (int(os.getenv("GAIN", "1")) + gain.get(1)))
    yield fn(x)
    with mock.patch.dict(os.environ, GAIN="2"):
        yield fn(x)
    gain.set(2)
    yield fn(x)


@among(WHOLE)
def arguments_without_a_hash(wrap, new, x):
    record = dataclasses.make_dataclass("Record", ["gain"])
    fn = wrap(lambda x, given, names: x * given.gain * len(names))
    yield fn(x, record(2), {"a"}), fn(x, record(3), {"a"}), fn(x, record(1), {"a", "b"})


@among(EITHER)
def the_place_of_a_tensor_in_its_storage(wrap, new, x):
    fn, memory = wrap(lambda x: x * 2 + x.storage_offset()), new.whole(8)
    yield fn(memory[:4]), fn(memory[4:])


@among(EITHER)
def the_history_of_a_tensor(wrap, new, x):
    @wrap
    def fn(x):
        y = x * 2
        return y, x.is_leaf, x.grad_fn is None, x._base is None

    yield fn(x.requires_grad_()), fn(x * 1), fn(x[:]), fn(x)


# NumPy and caches


@among(WHOLE)
def numpys_scalars(wrap, new, x):
    fn = wrap(lambda x, gain: x * (gain / numpy.sqrt(numpy.prod(x.shape))))
    yield [fn(x.long(), gain) for gain in (numpy.float64(4), numpy.int64(4), numpy.float32(6))]


@among(IN_PIECES)
def numpys_arrays_and_dtypes(wrap, new, x):
    table = numpy.array([2.0, 3.0])
    fn = wrap(lambda x: (x * table[0], torch.tensor(table.sum())))
    yield fn(x)
    table[0] = 3
    yield fn(x)


@among(WHOLE)
def a_number_from_an_lru_cache(wrap, new, x):
    gain = functools.lru_cache(lambda n: len(re.findall("a", "a" * n)))
    yield wrap(lambda x: x * gain(len(x)))(x)


@among(IN_PIECES)
def a_table_from_an_lru_cache(wrap, new, x):
    table = functools.lru_cache(lambda n: new.whole(n))
    fn = wrap(lambda x: x * table(len(x)))
    yield fn(x), table(4).add_(1), fn(x)


# State that the function changes


@among(EITHER)
def swapped_attributes(wrap, new, x):
    state = types.SimpleNamespace(a=new.whole(4), b=new.whole(4))

    @wrap
    def fn(x):
        state.a, state.b = state.b, state.a
        return x * state.a

    yield fn(x), fn(x), state.a


@among(WHOLE)
def a_replaced_buffer_and_a_kept_tensor(wrap, new, x):
    layer = Scaling(new)
    layer.last = None

    @wrap
    def fn(x):
        layer.buffer = layer.buffer + x
        layer.last = x * 2 if layer.last is None else layer.last + x
        return layer.last + layer.buffer

    for _ in range(3):
        yield fn(x), layer.buffer, layer.last


@among(WHOLE)
def a_changed_argument(wrap, new, x):
    @wrap
    def fn(x, cache):
        cache["keys"] = torch.cat([cache.pop("keys"), x])
        cache["log"].append(1)

    cache = {"keys": x, "log": []}
    for _ in range(2):
        fn(x, cache)
        yield cache["keys"], cache["log"]


@among(EITHER)
def assigned_data(wrap, new, x):
    @wrap
    def fn(x):
        y = x * 2
        y.data = y.data.sign()
        x.data = y * 3
        return y + 1

    yield fn(x), x


@among(IN_PIECES)
def an_error_after_a_side_effect(wrap, new, x):
    @wrap
    def fn(x, fails):
        x.mul_(2)
        print(end="")
        if fails:
            raise KeyError("on purpose")

    fn(x, False)
    with pytest.raises(KeyError, match="on purpose"):
        fn(x, True)
    yield x


@among(EITHER)
def generators_of_random_numbers(wrap, new, x):
    generator = torch.Generator(new.device).manual_seed(1)
    random.seed(1)
    fn = wrap(lambda x: x * random.randint(1, 99) + torch.randint_like(x, 99, generator=generator))
    yield fn(x), fn(x)


@among(IN_PIECES)
def printing_and_logging(wrap, new, x):
    lines = []
    logger = logging.Logger("of a test")
    logger.addFilter(lambda record: lines.append(record.getMessage()))

    @wrap
    def fn(x):
        logger.info("given %d values", len(x))
        return x * 2

    yield fn(x), fn(x), lines


# Results and values


@among(WHOLE)
def results_in_objects(wrap, new, x):
    pair = collections.namedtuple("pair", "low high")

    @wrap
    def fn(x):
        box = Plain()
        box.pair = pair(x, x * 2)
        return box, torch.distributions.Normal(x * 2, x, validate_args=False)

    box, normal = fn(x)
    yield box.pair, normal.mean, x


@among(IN_PIECES)
def control_flow_on_values(wrap, new, x):
    fn = wrap(lambda x: x * 2 if x.sum() > 0 else x * 3)
    yield fn(x), fn(-x)


@among(EITHER)
def sizes_and_numbers_from_values(wrap, new, x):
    fn = wrap(lambda x: ((x * 2)[x > 3], x.max().item()))
    yield fn(x), fn(x + 2)


# Gradients


@among(WHOLE)
def a_gradient_through_a_closure_and_a_custom_function(wrap, new, x):
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, grad: grad * 3)

    hidden = new.whole(4).requires_grad_()
    wrap(lambda x: Twice.apply(hidden) * x)(x).sum().backward()
    yield hidden.grad


@among(WHOLE)
def a_function_transform_inside(wrap, new, x):
    gradient = torch.func.grad(lambda x: x.square().sum())
    yield wrap(lambda x: gradient(x))(x)


@among(IN_PIECES)
def a_step_of_training(wrap, new, x):
    layer = Scaling(new)

    @wrap
    def step(x):
        layer(x).square().sum().backward()
        layer.weight.detach().sub_(layer.weight.grad)
        layer.weight.grad = None

    for _ in range(2):
        step(x)
        yield layer.weight


@among(IN_PIECES)
def gradients_that_are_looked_at_after_a_break(wrap, new, x):
    seen = []

    @wrap
    def fn(x):
        y = x * 2
        z = checkpoint(torch.mul, y, y, use_reentrant=False)
        print(end="")
        y.retain_grad()
        y.register_hook(seen.append)
        return y, z * 3

    y, z = fn(x.requires_grad_())
    z.sum().backward()
    yield y.grad, x.grad, seen


@among(EITHER)
def a_gradient_inside_autocast_that_is_looked_at_after_a_break(wrap, new, x):
    @wrap
    def fn(x):
        with torch.autocast(new.device):
            y = x * 2
            z = y * y
        print(end="")
        z = z * 3 + 1
        y.retain_grad()
        return y, z

    y, z = fn(x.requires_grad_())
    z.sum().backward()
    yield y.grad, torch.is_autocast_enabled(new.device)


@among(EITHER)
def a_hook_on_a_parameter_and_a_reentrant_checkpoint(wrap, new, x):
    layer = Scaling(new)

    @wrap
    def fn(x):
        layer.weight.register_hook(torch.neg)
        return checkpoint(layer, x * 2, use_reentrant=True)

    fn(x.requires_grad_()).sum().backward()
    yield x.grad, layer.weight.grad


@pytest.mark.parametrize("program", [*WHOLE, *IN_PIECES, *EITHER], ids=name_of)
def test_jit_does_what_eager_does(new, program):
    def play(wrap):
        made = Tensors(new.device)
        return [random_states.observed(each, {}) for each in program(wrap, made, made.whole(4))]

    want = play(lambda fn: fn)
    notify_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught, counted(fallbacks=None if program in EITHER else 0):
        warnings.simplefilter("always", warpweld.Notice)
        got = play(warpweld.jit)
    assert not random_states.first_difference(got, want)
    notices = [str(each.message) for each in caught if "cannot make one graph" in str(each.message)]
    assert program in EITHER or bool(notices) == (program in IN_PIECES), notices


def test_every_factory_takes_the_default_device(new):
    table = functools.lru_cache(lambda n: torch.arange(n).float())

    def made(x):
        return (
            x + 1,
            torch.arange(3),
            torch.randn(2),
            torch.tensor([1]),
            torch.eye(2),
            torch.linspace(0, 1, 3),
        )

    x = new.normal(3)
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore", warpweld.Notice)
        results = *warpweld.jit(made)(x)[1:], warpweld.jit(lambda x: (x + 1, table(len(x))))(x)[1]
    assert {result.device.type for result in results} == {"meta"}


def test_an_lstm_can_be_trained(new):
    def gradients(wrap):
        torch.manual_seed(0)
        lstm = nn.LSTM(3, 4).to(new.device, F64)
        wrap(lambda x: F.silu(lstm(x * 2)[0]))(x).sum().backward()
        return [each.grad for each in lstm.parameters()]

    x = new.normal(2, 2, 3, dtype=F64)
    with counted(fallbacks=None), pytest.warns(warpweld.Notice, match="cannot make one graph"):
        torch.testing.assert_close(gradients(warpweld.jit), gradients(lambda fn: fn))


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_of_state_agree_with_eager(device, seed):
    counts, failures = random_states.run(f"state-{seed}", argparse.Namespace(device=device))
    assert not failures, failures[0]
    assert counts == {"right in kernels": 1}
