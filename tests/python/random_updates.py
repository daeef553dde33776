"""Random writes to parts of temporaries and arguments, between reads and copies of them. For hunt.py, a case is a seed.

Every temporary counts as large here, and numbers are small and whole, so results must equal eager's.
"""

import random
from collections import Counter
from unittest import mock

import torch

from harness import BF16, F32, I32, Tensors, check
from judging import describe
from warpweld.frontend import temporaries

# fmt: off
# {a} and {b} are tensors of 16 x 8. `at` has two different positions.
MAKERS = ["x", "x.clone()", "x + 1", "torch.zeros_like(x)", "x[None].mode(0).values", "x.flatten()[None].mode(0).values.view(16, 8)", "x.t().contiguous().t()", "(x.float() @ torch.eye(8, device=x.device)).to(x.dtype)"]
WRITES = [
    "{a}[at] = rows", "{a}.index_add_(0, at, rows)", "{a}.index_add_(0, at // 16, rows)", "{a}.index_put_((at,), rows, True)",
    "{a}[3:5] = rows", "{a}[4] = {b}[5]", "{a}[at] = {b}[at // 2]", "{a}[2:].index_add_(0, at // 2, {b}[:2].clone())",
    "{a}.scatter_(0, at[:, None].expand(2, 8), rows)", "{a}.t().scatter_add_(1, at.expand(8, 2), rows.t())",
    "{a}.view(4, 4, 8)[1, 2:] += rows", "{a} = {a}.index_add(0, at, rows)", "{a} = {b}.index_add(0, at, rows)",
]
OTHERS = [
    "out.append({a} + {b})", "out.append({a}[at])", "out.append({a}.amax(0))", "out.append({a}[3:6])", "out.append({a}.clone())",
    "late = {a}[2:7] * 2", "late = {a}[1]", "late = {a}.mode(1).values", "{a} = {b}.clone()", "{a}.neg_()", "{a}[{b} > 3] = 0",
]
# fmt: on


def draw(chance):
    lines = [f"a, b, late, out = {chance.choice(MAKERS)}, {chance.choice(MAKERS)}, rows, []"]
    for _ in range(chance.randint(2, 7)):
        template = chance.choice(WRITES if chance.random() < 0.7 else OTHERS)
        lines.append(template.format(a=chance.choice("aab"), b=chance.choice("ab")))
    results = chance.choice(["a, b", "a", "a.t(), b + 1", "a - b", "a.mode(1).values"])
    return "\n    ".join(["def fn(x, rows, at):", *lines, f"return {results}, late, out"])


def judge(seed, device, dynamic=False):
    """Whether a temporary was updated in place, and what is wrong."""
    chance, new, found = random.Random(f"update {seed}"), Tensors(device, seed), []
    source, scope, dtype = draw(chance), {"torch": torch}, chance.choice([F32, BF16, I32])
    exec(source, scope)
    args = *(new.integers(-3, 5, count, 8, dtype=dtype) for count in (16, 2)), new.normal(16).argsort()[:2]

    def find_chains(*given, find=temporaries.find_chains):
        found.append(find(*given))
        return found[-1]

    try:
        with mock.patch.multiple(temporaries, LEAST_BYTES=1, find_chains=find_chains):
            check(scope["fn"], *args, dynamic=dynamic, tolerance=0, launches=None, fallbacks=None)
    except Exception as error:
        return "failed", [f"{describe(error)}\n{dtype}\n{source}"]
    return "right in place" if any(found) else "right", []


def cases(options):
    return options.only or [str(seed) for seed in range(options.seed, options.seed + (options.count or 500))]


def run(name, options):
    outcome, problems = judge(int(name), options.device, options.dynamic)
    return Counter([outcome]), problems
