"""Random stacks of layers with symbolic sizes, against eager. For hunt.py, a case is a seed.

A module is compiled once through Dynamo, and called at several sizes and with several values of an integer.
"""

import gc
import math
import random
import signal
import time
from collections import Counter
from dataclasses import dataclass, field

import torch
import torch._functorch.config
import torch.fx.experimental._config as shapes
import torch.nn.functional as F
from torch import nn

from harness import BF16, F16, F32, Tensors, observe, twins
from judging import describe, problems_of, tallied
from warpweld._testing import overrides

MOST_SECONDS = 40  # Of CPU time, for all of a module's compiling and running.
MOST_ELEMENTS = 12000
FEWEST_NORMALISED = 12  # A norm of fewer elements magnifies rounding errors.


@dataclass
class Module:
    """The source of `fn(x, n, w0, w1, ...)`, and its calls."""

    random: random.Random
    dtype: torch.dtype
    backward: bool
    has_parameters: bool  # Or else its weights are plain tensors, whose sizes are symbols too.
    shares_symbols: bool  # Whether sizes that are equal in the first call get one symbol.
    static_axes: list[int]  # Of `x`.
    channels_last: bool
    inputs: list[tuple[int, ...]]
    integers: list[int]
    target: dict
    lines: list[str] = field(default_factory=list)
    weights: list[tuple[int, ...]] = field(default_factory=list)
    has_rounded: bool = False  # From then on, a comparison may go the other way than eager's.

    def __post_init__(self):
        self.shapes = self.inputs  # Of `x` after the lines so far, in each call.

    def __str__(self):
        settings = ("dtype", "backward", "has_parameters", "shares_symbols", "channels_last", "target")
        calls = ("inputs", "static_axes", "integers", "weights")
        about = (", ".join(f"{name}={getattr(self, name)}" for name in names) for names in (settings, calls))
        return "\n".join([*about, self.source(self.lines)])

    @property
    def rank(self):
        return len(self.shapes[0]) - 2

    @property
    def channels(self):
        return self.shapes[0][1]

    def pick(self, *choices):
        return self.random.choice(choices)

    def each_axis(self, *choices):
        return tuple(self.pick(*choices) for _ in range(self.rank))

    def divisor(self):
        return self.pick(*(each for each in range(1, self.channels + 1) if self.channels % each == 0))

    def weight(self, *shape):
        self.weights.append(shape)
        return f"w{len(self.weights) - 1}"

    def source(self, lines):
        parameters = ", ".join(["x", "n", *(f"w{i}" for i in range(len(self.weights)))])
        return "\n    ".join(
            [f"def fn({parameters}):", *(f"x = {line}" for line in lines), "return (x * 2,)"]
        )

    def function(self, lines):
        names = {"torch": torch, "F": F}
        exec(self.source(lines), names)
        return names["fn"]

    def add(self, layer):
        """Unless it does not suit `x` in one of the calls."""
        count = len(self.weights)
        line = layer(self)
        if line and (results := self._shapes_after(line)):
            self.lines.append(line)
            self.shapes = results
            self.has_rounded |= layer in ROUNDING
        else:
            del self.weights[count:]

    def _shapes_after(self, line):
        fn, weights = self.function([line]), [torch.ones(shape) for shape in self.weights]
        try:
            results = [
                tuple(fn(torch.ones(shape), n, *weights)[0].shape)
                for shape, n in zip(self.shapes, self.integers, strict=True)
            ]
        except (RuntimeError, ValueError, IndexError):
            return None
        fits = all(0 < math.prod(shape) <= MOST_ELEMENTS and shape[1] == results[0][1] for shape in results)
        return results if fits else None

    def calls(self, device):
        new = Tensors(device)
        weights = [
            (new.normal(*shape) / math.prod(shape[1:]) ** 0.5).to(self.dtype) for shape in self.weights
        ]
        make = new.channels_last if self.channels_last else new.normal
        return [
            (make(*shape, dtype=self.dtype), n, *weights)
            for shape, n in zip(self.inputs, self.integers, strict=True)
        ]


# Each layer gives an expression of `x` and `n`, or None.


def convolution(m):
    groups, kernel = m.pick(1, 1, m.divisor()), m.each_axis(1, 2, 3, 3)
    filters = groups * m.pick(1, 2) if groups > 1 else m.pick(2, 4, 6, 8)
    is_transposed = m.pick(False, False, False, True)
    sides = (m.channels, filters // groups) if is_transposed else (filters, m.channels // groups)
    weight, bias = m.weight(*sides, *kernel), m.weight(filters) if m.pick(True, False) else None
    name = f"conv{'_transpose' * is_transposed}{m.rank}d"
    settings = f"stride={m.pick(1, 1, 1, 2)}, padding={m.pick(0, 1, 1, 2)}, dilation={m.pick(1, 1, 1, 2)}"
    return f"F.{name}(x, {weight}, {bias}, {settings}, groups={groups})"


def norm(m):
    groups = m.divisor()
    affine = f"{m.weight(m.channels)}, {m.weight(m.channels)}" if m.pick(True, False) else "None, None"
    line, members = m.pick(
        *[(f"F.group_norm(x, {groups}, {affine})", m.channels // groups)] * 3,
        (
            f"F.batch_norm(x.clone(), None, None, {affine}, True)",
            1,
        ),  # Eager needs an aligned tensor on a GPU.
        (f"F.instance_norm(x, None, None, {affine})", 1),
        ("F.layer_norm(x, x.shape[1:])", m.channels),
        ("F.rms_norm(x, x.shape[2:], eps=1e-3)", 1),
    )
    return line if all(members * math.prod(shape[2:]) >= FEWEST_NORMALISED for shape in m.shapes) else None


def statistic(m):
    axis = m.pick(*range(m.rank + 2))
    return m.pick(
        f"x.softmax({axis})",
        f"x - x.mean({axis}, keepdim=True)",
        f"x * x.mean({tuple(range(2, m.rank + 2))}, keepdim=True).sigmoid()",
        f"x.float().cumsum({axis}).to(x.dtype)",
    )


def gate(m):
    return m.pick(
        "F.silu(x)",
        "F.glu(x, 1)",
        "x * torch.cat(x.chunk(2, 1)[::-1], 1).tanh()",
        "x * (n % 3 + 1) / x.shape[-1] ** 0.5",
        "x + torch.linspace(0, n % 5 - 2, x.shape[-1], device=x.device).to(x.dtype)",
    )


def pad(m):
    mode = m.pick("constant", "constant", "reflect", "replicate", "circular")
    amounts = ["0", "1", "2", "n", "n % 2", "-x.shape[-1] % 4", *["-1", "3 - n"] * (mode == "constant")]
    ends = m.each_axis(*amounts) + m.each_axis(*amounts)
    if mode == "circular":  # PyTorch takes long to trace it along several axes.
        ends = (*ends[:2], *["0"] * (len(ends) - 2))
    return f"F.pad(x, ({', '.join(ends)}), {mode!r})"


def average_pool(m):
    """Contiguous, since on a GPU eager's gradient of a padded average is wrong in other layouts."""
    window = f"{m.each_axis(2, 3)}, {m.pick(1, 2, 2, 3)}, {m.pick(0, 1)}, {m.pick(True, False)}"
    size = ", ".join(m.each_axis("1", "2", "3", "5", "n"))
    return m.pick(
        *[f"F.avg_pool{m.rank}d(x.float().contiguous(), {window}, {m.pick(True, False)}).to(x.dtype)"] * 2,
        f"F.adaptive_avg_pool{m.rank}d(x.float(), ({size},)).to(x.dtype)",
    )


def max_pool(m):
    window = f"{m.each_axis(2, 3)}, {m.pick(1, 2, 2, 3)}, {m.pick(0, 1)}, ceil_mode={m.pick(True, False)}"
    return None if m.backward and m.has_rounded else f"F.max_pool{m.rank}d(x, {window})"


def resampling(m):
    linear = ("linear", "bilinear", "trilinear")[m.rank - 1]
    return m.pick(
        f"F.interpolate(x, scale_factor={m.pick(2, 2, 0.5)})",
        f"F.interpolate(x.float(), scale_factor={m.pick(2, 1.5)}, mode={linear!r}).to(x.dtype)",
        f"F.interpolate(x.float(), (n + 2,) * {m.rank}, mode={linear!r}, align_corners=True).to(x.dtype)",
    )


def view(m):
    axis, groups = m.pick(*range(2, m.rank + 2)), m.divisor()
    before = ":, " * axis
    return m.pick(
        f"x[{before}{m.pick('n:', ':n', ':-n', '1::2', '::n', 'n // 2 : -1')}]",
        f"x.narrow({axis}, 1, x.shape[{axis}] - n)",
        f"x.roll({m.pick('n', '-n', 1)}, {axis})",
        f"x.flip({axis})",
        f"x.transpose({m.pick(0, 2)}, -1)",
        f"x.transpose({axis}, 1).reshape(x.shape)",
        f"x.unflatten(1, ({groups}, -1)).transpose(1, 2).flatten(1, 2)",
        f"x.unfold({axis}, {m.pick(2, 'n')}, 2).movedim(-1, {axis + 1}).flatten({axis}, {axis + 1})",
        f"torch.cat((x[{before}n:], x * 2), {axis})",
        f"x.repeat_interleave(2, {axis})",
        "x.flatten(2)",
        "x.flatten(2)[..., n:].unsqueeze(2)",
        "x.movedim(1, -1).contiguous().movedim(-1, 1)",
        "F.pixel_shuffle(x, 2)" if m.rank == 2 else None,
        "F.pixel_unshuffle(F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2)), 2)" if m.rank == 2 else None,
    )


ROUNDING = (convolution, norm, statistic, gate, average_pool, resampling)
LAYERS = (*[convolution, norm, view] * 3, pad, pad, statistic, gate, average_pool, max_pool, resampling)


def draw_inputs(random):
    """The shapes of `x` in four calls, and its axes that are not symbolic."""
    rank = random.choice((1, 1, 2, 2, 2, 2, 3))
    pixels = [random.randint(3, (24, 10, 5)[rank - 1]) for _ in range(rank)]
    first = [random.choice((1, 2, 2, 3)), random.choice((2, 3, 4, 4, 6, 8)), *pixels]
    count = random.choice((1, 2, 2, 2, 3, len(first)))
    symbolic = {random.randrange(2, len(first)), *random.sample(range(len(first)), count)[1:]}
    if count == len(first):
        symbolic = set(range(count))
    changing = {axis for axis in symbolic if axis != 1 and first[axis] > 1}
    # Most steps are even and upwards, so that PyTorch's guards hold and the same graph meets new sizes.
    steps = (0, 2, 4, random.choice((1, -1)))
    inputs = [tuple(size + step * (axis in changing) for axis, size in enumerate(first)) for step in steps]
    return inputs, [axis for axis in range(len(first)) if axis not in symbolic]


def draw(random, device):
    (inputs, static_axes), n = draw_inputs(random), random.randint(2, 4)
    m = Module(
        random,
        dtype=random.choice((F32, F32, F32, F16, F16, BF16)),
        backward=random.random() < 0.35,
        has_parameters=random.random() < 0.6,
        shares_symbols=random.random() < 0.25,
        static_axes=static_axes,
        channels_last=random.random() < 0.3,
        inputs=inputs,
        integers=[n, n + random.choice((1, 2)), n, n + random.choice((0, 1))],
        target={
            "device": random.choice(("tiny", None if device == "cuda" else "sm_90")),
            "plan": random.choice((None, None, None, 1, 2)),
            "wide_offsets": random.random() < 0.1,
        },
    )
    length = random.choice((2, 2, 2, 3) if m.backward else (2, 2, 3, 3, 4))
    for _ in range(50):
        if len(m.lines) < length:
            m.add(random.choice(LAYERS))
    return m


def attempt(m, device, backend):
    """Where each call ran, and the problems."""
    fn, calls, where, seen = m.function(m.lines), m.calls(device), [], []

    def arguments(args):
        x, n, *weights = twins(args)
        torch._dynamo.mark_static(x, m.static_axes)
        return x, n, *(nn.Parameter(each, m.backward) if m.has_parameters else each for each in weights)

    wanted = [observe(fn, arguments(args), m.backward) for args in calls]
    torch.compiler.reset()
    compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=True)
    try:
        with overrides(**m.target), shapes.patch(use_duck_shape=m.shares_symbols):
            for args in calls:
                # PyTorch's tracing takes most of the time, and a second trace is worth less than another module.
                with torch.compiler.set_stance("eager_on_recompile" if seen else "default"), tallied(where):
                    seen.append(observe(compiled, arguments(args), m.backward))
    except Exception as error:
        return [], [describe(error)]
    slack = 10 if m.dtype == F32 else 4
    return where, [
        f"call {i}: {problem}"
        for i, (args, got, want) in enumerate(zip(calls, seen, wanted, strict=True))
        for problem in problems_of(got, want, fn, args, m.backward, slack, strides=False)
    ]


def seconds_outside_tracing():
    """Some sizes keep PyTorch's own simplifier busy for a minute, whatever the backend."""
    return time.process_time() - sum(
        torch._dynamo.utils.compilation_time_metrics.get("_compile.compile_inner", [])
    )


def judge(m, device):
    """The outcomes to count, of which the first is the module's, and the problems."""
    start = seconds_outside_tracing()
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        torch._functorch.config.patch(enable_autograd_cache=False),  # No module comes twice.
    ):
        where, problems = attempt(m, device, "warpweld")
        if (seconds := seconds_outside_tracing() - start) > MOST_SECONDS:
            return ["failed"], [f"it took {seconds:.0f} s", *problems]
        if not problems:
            return [f"right {where[0]}", *(f"later calls {each}" for each in where[1:])], []
        stock_where, stock_problems = attempt(m, device, "aot_eager")
    if stock_problems and not where and not stock_where:
        return ["refused by PyTorch's own tracing"], []
    return ["wrong in PyTorch's own tracing" if stock_problems else "failed"], problems


def cases(options):
    seeds = range(options.seed, options.seed + (options.count or 1000))
    return options.only or [f"module-{seed}" for seed in seeds]


def run(name, options):
    m = draw(random.Random(name), options.device)
    signal.setitimer(signal.ITIMER_PROF, 3 * MOST_SECONDS)  # Ends the process, which hunt.py reports.
    outcomes, problems = judge(m, options.device)
    gc.freeze()  # Or each collection walks all that PyTorch has kept of earlier cases.
    return Counter(outcomes), [f"{outcomes[0]}: {problem}\n{m}" for problem in problems[:1]]
