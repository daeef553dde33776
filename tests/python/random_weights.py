"""Random ways to unpack and scale a weight inside its product, against eager. For hunt.py, a case is a seed.

Each row of the other factor picks one weight of every column, so the result shows each weight's exact bits.
"""

import random
from collections import Counter

import torch

import warpweld
from harness import BF16, F16, F32, I8, I16, I32, I64, U8, difference
from judging import describe, without_dynamo
from random_products import cases  # noqa: F401
from warpweld._testing import overrides

SHIFTS = ["(q >> {at}) & {mask}", "(q >> {at}) % {size}", "q // {step} & {mask}", "q << {above} >> {rest}"]
NEAR_MISSES = [
    "q >> {at}",
    "(q >> {at}) & {size}",
    "(q - 1 >> {at}) & {mask}",
    "(q & {mask}) << 1",
    "q << {at} >> 1",
]


class Writer:
    def __init__(self, chance, device):
        self.chance, self.device, self.args = chance, device, []
        self.dtype = chance.choice([BF16, BF16, F16])
        self.n, self.k = chance.choice([5, 16, 40, 300, 450]), chance.choice([64, 128, 192, 320])
        self.lines = []

    def given(self, tensor):
        self.args.append(tensor.to(self.device))
        return f"a{len(self.args) - 1}"

    def integers(self, dtype, *shape):
        limits = torch.iinfo(dtype)
        stored = torch.randint(limits.min, limits.max + 1, shape).to(dtype)
        return self.given(stored.t().contiguous().t() if self.chance.random() < 0.15 else stored)

    def codes(self):
        chance = self.chance
        if chance.random() < 0.12:
            stored = self.integers(U8, self.n, self.k)
            kind = chance.choice(["float8_e4m3fn", "float8_e5m2"])
            self.args[-1] = self.args[-1].view(getattr(torch, kind))
            return f"{stored}.to({chance.choice([self.dtype, F32])})"
        dtype = chance.choice([U8, U8, I8, I16, I32])
        width = 8 * dtype.itemsize
        count = chance.choice([1, 2, 2, 4, 8])
        bits = min(width // count, chance.choice([3, 8, 8, 8, 8, 9]))
        self.lines.append(f"q = {self.integers(dtype, self.n, self.k // count)}")
        if bits == width:
            return "q"
        form = chance.choice(SHIFTS * 4 + NEAR_MISSES)
        places = [i * width // count for i in range(count)][:: chance.choice([1, -1])]
        fields = [
            form.format(at=at, step=1 << min(at, width - 2), above=width - at - bits, rest=width - bits,
                        mask=(1 << min(bits, width - 1)) - 1, size=1 << min(bits, width - 2))
            for at in places
        ]  # fmt: skip
        return f"torch.stack([{', '.join(fields)}], -1).flatten(1)"

    def operand(self, make):
        """By row, by group, by column, or one for all."""
        groups = self.chance.choice([1, 2, self.k // 64, self.k // 16])
        rows = self.chance.choice([self.n, self.n, self.n, 1])
        return f"{make(rows, groups)}[..., None].expand({self.n}, -1, {self.k // groups}).flatten(1)"

    def floats(self, dtype):
        size = self.chance.choice([1, 1e-2, 1e-2, 1e-4, 1e-37, 50])
        return self.operand(lambda *shape: self.given((torch.randn(shape) * size).to(dtype)))

    def integer_step(self):
        chance = self.chance
        return chance.choice([
            lambda: f"w {chance.choice('+-*')} {chance.choice([1, 2, 8, 100, 127])}",
            lambda: f"w.to({chance.choice([U8, I8, I16, I32, I64])})",
            lambda: f"w {chance.choice('+-')} {self.operand(lambda *s: self.integers(chance.choice([U8, I8]), *s))}",
            lambda: f"w - ({self.operand(lambda *s: self.integers(U8, *s))} & 15)",
        ])()  # fmt: skip

    def float_step(self):
        chance = self.chance
        return chance.choice([
            lambda: f"w {chance.choice('+-*')} {chance.choice([8, 128, 7.5, 0.25, 1024])}",
            lambda: f"w {chance.choice('+-**')} {self.floats(chance.choice([self.dtype, self.dtype, F32]))}",
            lambda: f"{self.floats(self.dtype)} - w",
            lambda: f"w.to({chance.choice([BF16, F16, F32])})",
            lambda: "-w",
        ])()  # fmt: skip

    def source(self):
        chance, first = self.chance, self.codes()
        self.lines.append(f"w = {first}")
        if "float" not in first:
            self.lines += [f"w = {self.integer_step()}" for _ in range(chance.choice([0, 0, 1, 2]))]
            table = self.given(torch.randn(16).to(self.dtype))
            casts = [f"w.to({self.dtype})"] * 4 + ["w.float()", f"{table}[w.long() & 15]"]
            self.lines.append(f"w = {chance.choice(casts)}")
        self.lines += [f"w = {self.float_step()}" for _ in range(chance.choice([0, 1, 1, 2, 3]))]
        names = ", ".join(f"a{i}" for i in range(len(self.args)))
        return "\n    ".join([f"def weights({names}):", *self.lines, f"return w.to({self.dtype})"])


def run(name, options):
    chance = random.Random(name)
    torch.manual_seed(int(name))
    writer, scope = Writer(chance, options.device), {"torch": torch}
    exec(source := writer.source(), scope)

    def fn(x, *args):
        return (x @ scope["weights"](*args).t(),)

    rows = chance.choice([8, 27, 64])
    x = torch.eye(writer.k, dtype=writer.dtype, device=options.device)[torch.randperm(writer.k)[:rows]]
    weights = scope["weights"](*writer.args).double()
    want = (x.double()[:, None] * weights).sum(-1).to(writer.dtype)
    target = None if options.gpu else chance.choice(["few", "sm_80"])
    plan = chance.choice([None, None, 1, 2])
    try:
        with overrides(device=target, plan=plan):
            before = warpweld.stats().launches
            (got,) = without_dynamo(fn, matmul="generated")(x, *writer.args)
            where = "in one kernel" if warpweld.stats().launches == before + 1 else "in several"
        problem = difference(got, want, tolerance=0)
    except Exception as error:
        problem = describe(error)
    layouts = [(each.dtype, tuple(each.shape), each.stride()) for each in writer.args]
    if problem:
        return Counter(["failed"]), [f"{problem}\n{target}, plan {plan}, {layouts}\n{source}"]
    return Counter([f"right {where}"]), []
