"""Random programs that read, change and compare Python's objects, while their caller changes those between calls.

Each runs in eager PyTorch and under `warpweld.jit`. After every call, the results and all the state must agree.
"""

import itertools
import random
import sys
import textwrap
import types

import torch

import warpweld
from harness import difference
from judging import describe, tallied

SERIALS = itertools.count()

PRELUDE = """
import argparse, collections, dataclasses, functools, threading, types, weakref
import numpy, torch
from torch import nn

class Plain: pass
class Slotted: __slots__ = ("v",)
class Guarded:
    v = property(lambda self: self.hidden, lambda self, value: setattr(self, "hidden", value))
class Bag(dict):
    __setattr__ = dict.__setitem__
    def __getattr__(self, name):
        if name not in self: raise AttributeError(name)
        return self[name]
@dataclasses.dataclass
class Record: v: object = None

def tensor(n): return torch.arange(n, n + 4.0, device=DEVICE)
def times(x, value):
    if value is None: return -x
    if isinstance(value, tuple): return times(x, value[0])
    if isinstance(value, nn.Parameter): return x * value + 1
    return value(x) if callable(value) else x * value
log = []
"""

# How to make a holder, and the place in it.
HOLDERS = [
    *((f"{kind}()", "{}.v") for kind in ("Plain", "Slotted", "Guarded", "Bag", "Record", "nn.Module")),
    *((f"{kind}()", "{}.v") for kind in ("types.SimpleNamespace", "argparse.Namespace", "threading.local")),
    *((f"{kind}()", "{}['v']") for kind in ("dict", "collections.OrderedDict", "collections.UserDict")),
    ("collections.defaultdict(int)", "{}[3]"),
    ("collections.ChainMap()", "{}['v']"),
    ("weakref.WeakKeyDictionary()", "{}[Plain]"),
    ("[0, 0]", "{}[1]"),
    ("([0],)", "{}[0][0]"),
    ("collections.deque([0])", "{}[-1]"),
    ("type('Class', (), {})", "{}.v"),
    ("types.ModuleType('module')", "{}.v"),
    ("lambda: 0", "{}.v"),
    ("tensor(0)", "{}.v"),
    ("nn.Parameter(tensor(0))", "{}.v"),
    ("functools.lru_cache(Plain)", "{}().v"),
    ("functools.partial(max)", "{}.keywords['v']"),
]

TENSORS = ["tensor(1)", "tensor(2)", "tensor(3).double()", "tensor(4)[:1]", "x"]
# The members of a family are apt to be taken for each other.
FAMILIES = [
    TENSORS,
    [*TENSORS, "(tensor(5), 2)", "(tensor(6), 2)", "None"],
    ["2", "2.0", "3", "True", "1", "2.5"],
    ["0.0", "-0.0", "0", "(0.0,)", "(-0.0,)", "(0,)"],
    ["numpy.float64(2)", "numpy.float64(3)", "numpy.int64(2)", "numpy.float32(2)", "2"],
    [
        "torch.neg",
        "torch.abs",
        "lambda x: x + 1",
        "(lambda n: lambda x: x * n)(2)",
        "(lambda n: lambda x: x * n)(3)",
    ],
]

STEPS = [
    *["out.append(times(x, {a}))"] * 4,
    "if isinstance({a}, torch.Tensor): out.append(x + ({a} is {b}) + 2 * ({a} is x))",
    "out.append(x + isinstance({a}, (int, torch.Tensor)))",
    "out.append({a})",
    "{a}, {b} = {b}, {a}",
    "{a} = {b}",
    "{a} = x * 2",
    "{a} = None",
    "if isinstance({a}, (int, float, torch.Tensor)): {a} = {a} + 1",
    "if isinstance({a}, torch.Tensor): {a}.add_(1)",
    "log.append(len(out))",
    "out.append(x + len(log))",
    "print(end='')",
]


def write(seed):
    """The source of a function, of what sets up its state, and of what the caller does before each call."""
    draw = random.Random(seed)
    family = draw.choice(FAMILIES)
    lines, places, renewals = [], [], []
    routes = [draw.choices(HOLDERS, k=draw.choice((0, 1, 1, 2))) for _ in "ab"]
    are_alike = draw.random() < 0.3  # Then one holder may become the other.
    for name, route in zip("ab", routes[:1] * 2 if are_alike else routes, strict=True):
        place, made = name, []
        for holder, within in route:
            made.append(f"{place} = {holder}")
            place = within.format(place)
        places.append(place)
        renewals.append(made)
        lines += [*made, f"{place} = {draw.choice(family)}"]

    def change():
        which = draw.randrange(2)
        place, made = places[which], renewals[which]
        replaced = f"{place} = {draw.choice(family)}"
        choices = [
            "pass",
            replaced,
            replaced,
            "\n".join([*made[draw.randrange(len(made) + 1) :], replaced]),
            f"{place} = {places[1 - which]}",
            f"if isinstance({place}, torch.Tensor): {place}.mul_(2)",
            f"if isinstance({place}, torch.Tensor): {place}.data = {place}.data.long()",
        ]
        return draw.choice(choices + ["b = a"] * 3 * are_alike)

    def step(template):
        a, b = draw.sample(places, 2)
        return template.format(a=a, b=b)

    scope = draw.choice(("global", "nonlocal"))
    passes_holder = bool(renewals[0]) and draw.random() < 0.3
    names = "b" if passes_holder else "a, b"
    steps = [step(draw.choice(STEPS)) for _ in range(draw.randint(1, 3))] + [step(STEPS[0])]
    draw.shuffle(steps)
    # The place may be empty at first, and the function may catch the error.
    starts_empty = bool(renewals[1]) and draw.random() < 0.2
    if starts_empty:
        steps = [f"try: out.append(times(x, {places[1]}))\nexcept (AttributeError, LookupError): pass"]
    function = textwrap.indent("\n".join([f"{scope} {names}", "out = [x + 1]", *steps, "return out"]), "    ")
    parameters = "x, a" if passes_holder else "x"
    call = f"yield fn({parameters}), {places[0]}, {places[1]}, x, log"
    body = [
        *(["global a, b"] if scope == "global" else []),
        f"x = tensor(-1){draw.choice(('', '.long()'))}",
        *(lines[:-1] if starts_empty else lines),
        f"@wrap\ndef fn({parameters}):\n{function}",
        *([f"yield fn({parameters})", lines[-1]] if starts_empty else []),
        call,
        *(line for _ in range(draw.randint(2, 5)) for line in (change(), call)),
    ]
    return "def calls(wrap):\n" + textwrap.indent("\n".join(body), "    ")


def observed(value, known):
    """Plain data, which also says which of the tensors are one."""
    if isinstance(value, torch.Tensor):
        return [(known.setdefault(id(value), len(known)), type(value)), value.detach().clone()]
    if isinstance(value, list | tuple):
        return [
            (type(value).__name__, len(value)),
            *(leaf for each in value for leaf in observed(each, known)),
        ]
    return [value.__name__ if callable(value) else (type(value), repr(value))]


def play(source, wrap, device):
    module = types.ModuleType(f"program_{next(SERIALS)}")
    module.DEVICE = device
    exec(PRELUDE + source, vars(module))
    if len(source) % 2:  # The others are like scripts under runpy, which no import finds.
        sys.modules[module.__name__] = module
    try:
        return [observed(each, {}) for each in module.calls(wrap)]
    finally:
        sys.modules.pop(module.__name__, None)


def first_difference(got, want):
    for call, pair in enumerate(zip(got, want, strict=True)):
        for ours, eagers in zip(*pair, strict=False):
            if isinstance(ours, torch.Tensor) and isinstance(eagers, torch.Tensor):
                problem = difference(ours, eagers, exact=True)
            else:
                problem = ours != eagers and f"is {ours}, expected {eagers}"
            if problem:
                return f"after call {call}, a value {problem}"
    return None


def cases(options):
    return [f"state-{seed}" for seed in range(options.seed, options.seed + (options.count or 500))]


def run(name, options):
    source, where = write(int(name.partition("-")[2])), []
    try:
        want = play(source, lambda fn: fn, options.device)
    except (RuntimeError, TypeError):
        return {"refused by eager": 1}, []
    torch.compiler.reset()
    try:
        with tallied(where):
            problem = first_difference(play(source, warpweld.jit, options.device), want)
    except Exception as error:
        problem = describe(error)
    return ({}, [f"{problem}\n{source}"]) if problem else ({f"right {where[0]}": 1}, [])
