"""Writes random programs as Python text that can be pasted into a test.

A program runs in eager as it grows, on the arguments of each of its calls. That tells its shapes, and lets
an exact one keep every value a whole number so small that no order of operations can change a result.
"""

import itertools
import math

import torch
import torch.nn.functional as F

from harness import Tensors

LARGEST = 200_000  # Elements of one tensor.
SIZES = (
    1,
    2,
    2,
    3,
    3,
    4,
    4,
    5,
    6,
    7,
    8,
    8,
    12,
    13,
    16,
    16,
    24,
    31,
    32,
    33,
    48,
    64,
    65,
    77,
    128,
    130,
    257,
    1000,
)
SIDES = (12, 13, 16, 24, 31, 32, 33, 40, 48, 64, 65, 96, 130)
LONG_SIZES = (512, 1023, 1024, 2050, 4096, 4099, 9000, 16384, 20011, 33000)
DTYPES = (
    ("float32",) * 4 + ("bfloat16",) * 3 + ("float16", "float64", "int8", "uint8", "int16", "int32", "int64")
)
WHOLE_UP_TO = {torch.bfloat16: 2**8, torch.float16: 2**11, torch.float32: 2**24}


def scope(device):
    return {"torch": torch, "F": F, "new": Tensors(device)}


class Call:
    """The arguments of one call, as text, and all values so far."""

    def __init__(self):
        self.arguments, self.values = [], scope("cpu")

    def take(self, name, text):
        self.arguments.append(text)
        self.values[name] = eval(text, self.values)


class Program:
    def __init__(self, random, kind, dynamic):
        self.random, self.dynamic = random, dynamic
        self.kind, self.is_long = kind, kind == "long"
        self.exact, self.crosses = kind != "gradients", kind == "transposes"
        self.calls = [Call() for _ in range(2 if dynamic or self.chance(0.1) else 1)]
        self.parameters, self.names, self.lines = [], [], []
        self.numbers = itertools.count()
        self.dtype = (
            self.pick(*DTYPES) if self.exact else self.pick("float32", "float32", "bfloat16", "float64")
        )

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, share):
        return self.random.random() > 1 - share

    def __getitem__(self, name):
        return self.calls[0].values[name]

    def evaluate(self, expression):
        return [eval(expression, call.values) for call in self.calls]

    # Arguments

    def first_shapes(self):
        room = self.pick(300, 2000, 2000, 8000, 8000, 40_000)
        shape = []
        for _ in range(self.pick(2, 1, 2, 2, 3, 3, 4)):
            sizes = LONG_SIZES + SIZES if self.chance(0.7) or shape else LONG_SIZES[:1] + LONG_SIZES
            sizes = [size for size in sizes if size * math.prod(shape) <= room] or [2]
            shape.append(self.pick(*sizes[::-1]))
        if self.crosses or self.chance(0.3):
            shape = [self.pick(*SIDES), self.pick(*SIDES), *self.pick([], [], [2], [3], [2, 2])]
        if self.is_long:  # On the tiny device, these need shared memory, clusters or the whole grid.
            length = self.pick(*LONG_SIZES[3:], 65536)
            shape = [length, self.pick(*[n for n in (1, 2, 3, 4, 8, 12, 16, 33) if n * length <= 140_000])]
        self.random.shuffle(shape)
        if self.kind == "blocks":
            shape = [
                self.pick(33, 64, 96, 130),
                *(self.pick(2, 2, 3, 4, 5, 6, 7, 8, 12) for _ in range(self.pick(2, 3))),
            ]
        if self.kind == "rows":
            shape = [*self.pick([], [5], [40], [2, 32], [3, 33], [3, 64]), self.pick(*SIDES[2:], 256, 520)]
        grown = {size: size + (size > 1) * self.pick(0, 1, 3, 8, size // 8) for size in sorted(set(shape))}
        return [shape, [grown[size] for size in shape] if self.dynamic else shape][: len(self.calls)]

    def _filled(self, shape, dtype):
        offset = self.pick(*[0] * (3 + 7 * self.is_long), 1, 2, 3, 4, 7)
        low = 0 if dtype == "uint8" else -9
        maker = f"integers({low}, {self.pick(4, 12, 60)}, " if self.exact else "normal("
        return f"new.{maker}*{shape}, dtype=torch.{dtype}, offset={offset})"

    def _name_parameter(self, texts):
        name = f"v{next(self.numbers)}"
        for call, text in zip(self.calls, texts, strict=True):
            call.take(name, text)
        self.parameters.append(name)
        self.names.append(name)
        return name

    def argument(self, shapes):
        """With its axes stored in any order, with gaps, and at any offset."""
        dtype = self.pick(*DTYPES) if self.exact and self.chance(0.2) else self.dtype
        order = list(range(len(shapes[0])))
        if self.chance(0.8 if self.crosses else 0.3):
            self.random.shuffle(order)
        gap, step = self.pick(*[(0, 1)] * 7, (1, 1), (8, 1), (0, 2)) if order else (0, 1)

        def text(shape):
            stored = [shape[axis] for axis in order]
            stored[-1:] = [size * step + gap for size in stored[-1:]]
            sliced = f"[..., {gap}::{step}]" * (gap + step > 1)
            permuted = f".permute({[order.index(axis) for axis in sorted(order)]})" * (order != sorted(order))
            return self._filled(stored, dtype) + sliced + permuted

        name = self._name_parameter(map(text, shapes))
        return name if self.exact or dtype != "bfloat16" else self.add(f"{name}.float()")

    def indices(self, shape, size):
        """An expression whose values lie below `size`, though neither its argument's nor 0 would give one."""
        shapes, sizes = self.evaluate(shape), self.evaluate(size)
        dtype = self.pick("int64", "int64", "int32")
        texts = (
            f"new.integers(100, {100 + n}, *{list(s)}, dtype=torch.{dtype})"
            for s, n in zip(shapes, sizes, strict=True)
        )
        name = self._name_parameter(texts)
        self.names.pop()  # No other statement may use or change it.
        return f"({name} - 100).long()"

    def overlapping_arguments(self, shapes):
        shift, interleaved = self.pick(0, 1, 3, 8, shapes[0][-1]), self.chance(0.3)
        bases = [[*s[:-1], s[-1] + shift] if interleaved else [math.prod(s) + shift] for s in shapes]
        for start in self.pick((0, shift), (shift, 0)):
            first = not self.parameters
            self._name_parameter(
                (f"(base := {self._filled(base, self.dtype)})" if first else "base")
                + f".narrow(-1, {start}, {base[-1] - shift}).view({shape})"
                for base, shape in zip(bases, shapes, strict=True)
            )

    # Statements

    def add(self, expression):
        """The name of the result, or None if eager refuses it or it is too large."""
        try:
            results = self.evaluate(expression)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            return None
        if not all(0 < x.numel() <= LARGEST and x.ndim <= 6 for x in results):
            return None
        if self.exact and any(x.double().abs().max() > 4000 for x in results):
            return self.add(f"({expression}) % 61")
        name = f"v{next(self.numbers)}"
        for call, x in zip(self.calls, results, strict=True):
            call.values[name] = x
        self.names.append(name)
        self.lines.append(f"{name} = {expression}")
        return name

    def update(self, statement, target):
        """`statement` writes to `target`, which it first tries on a copy."""
        for call in self.calls:
            x = call.values[target]
            trial = x.clone()
            try:
                exec(statement, call.values | {target: trial})
            except (RuntimeError, IndexError, ValueError):
                return
            offsets = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
            if trial.double().abs().max() > 4000 or offsets.unique().numel() < x.numel():
                return
        for call in self.calls:
            exec(statement, call.values)
        self.lines.append(statement)

    # Operands

    def recent(self):
        return self.names[-1] if self.chance(0.6) else self.pick(*self.names)

    def partner(self, x, broadcasts=True):
        """A value or a new argument that fits the shape of the expression `x`."""
        shapes = [list(value.shape) for value in self.evaluate(x)]

        def fits(name):
            return all(
                value.ndim <= len(shape)
                and all(m in (1, n) for m, n in zip(value.shape[::-1], shape[::-1], strict=False))
                and (broadcasts or list(value.shape) == shape)
                for value, shape in zip(self.evaluate(name), shapes, strict=True)
            )

        others = [name for name in self.names if name != x and fits(name)]
        if others and self.chance(0.6):
            return self.pick(*others[::-1])
        kept = [not broadcasts or self.chance(0.7) for _ in shapes[0]]
        return self.argument([[n if keep else 1 for n, keep in zip(s, kept, strict=True)] for s in shapes])

    def summable(self, x, axes):
        """`x`, in a dtype that holds every partial sum over these axes."""
        total = max(value.double().abs().sum(axes).max() for value in self.evaluate(x)) + 4000 * (
            axes is None
        )
        fits = not self.exact or total < WHOLE_UP_TO.get(self.evaluate(x)[0].dtype, math.inf)
        return x if fits else f"{x}.float()" if total < 2**24 else f"{x}.double()"

    def text(self):
        body = "\n".join(self.lines)
        words = body.replace("_", " ").translate({ord(c): " " for c in "()[],.:=-+*%<>~"}).split()
        made = [name for name in self.names if name not in self.parameters]
        results = [name for name in made if words.count(name) == 1 or self.chance(0.1)] or self.names[-1:]
        returned = "".join(f"{name}{self._ending(name)}, " for name in results)
        lines = "".join(f"    {line}\n" for line in (*self.lines, f"return ({returned.strip()})"))
        text = f"def fn({', '.join(self.parameters)}):\n{lines}"
        copies = self.pick(*[1] * 9, 2)  # Equal kernels share a launch.
        if copies == 2:
            count = len(self.parameters)
            text += f"once = fn\nfn = lambda *args: once(*args[:{count}]) + once(*args[{count}:])\n"
        calls = "".join(f"    [{', '.join(call.arguments * copies)}],\n" for call in self.calls)
        return f"{text}calls = [\n{calls}]"

    def _ending(self, name):
        if self.dtype == "bfloat16" and not self.exact:
            return ".bfloat16()"
        is_view = self[name]._base is not None
        return self.pick(
            *[".contiguous() + 1"] * (2 + 6 * self.crosses), " + 1", *[""] * (1 if is_view else 9)
        )
