"""Random attention to caches, against float64: paged or dense, of 8 or 16 bits, with masks that data bounds.

For hunt.py, a case is a seed. Where the kernel for few queries runs with ranges, all that lies outside them is NaN.
"""

import math
import random
from collections import Counter

import torch
import torch.nn.functional as F

import warpweld
from attention_harness import LIMITS, relative_error
from harness import BF16, F16, I32, I64, Tensors, compile, twins
from judging import describe
from warpweld._testing import overrides

# fmt: off
# From a pool [page, place, head, size] and a table [sequence, page] to [sequence, head, key, size].
LAYOUTS = [
    "x[table].flatten(1, 2).transpose(1, 2)",
    "x.index_select(0, table.flatten()).view(len(q), -1, *x.shape[2:]).permute(0, 2, 1, 3)",
    "x.transpose(1, 2)[table - len(x)].transpose(1, 2).flatten(2, 3)",
    "x.flatten(0, 1)[(table[..., None] * x.shape[1] + torch.arange(x.shape[1], device=x.device)).flatten(1)].transpose(1, 2)",
    *["x.view(len(q), -1, *x.shape[2:]).transpose(1, 2)"] * 3,
]
DEQUANTISATIONS = ["x.to(q.dtype)", "x.to(q.dtype) * scale[0, 0, 0, 0]", "(scale * x.float()).to(q.dtype)", "x.float().mul(0.3).to(q.dtype)"]
NEAR_MISSES = [
    "x.flip(-1)", "x + 0.25", "x * x", "x * torch.arange(x.shape[-1], device=x.device).div(16).to(x.dtype)",
    "(x * 0.3) * 1.7", "x.roll(3, 2)", "x[..., 4:]", "x[:, :1].expand_as(x)",
]
# Key j is seen by query i of head h.
MASKS = [
    "j < ends", "j <= ends - 1", "~(j >= ends[:1])", "(j < ends) & (j >= begins)", "j < ends - i", "(ends - j > 0) & (ends - j < 70)",
    "(j < ends) & (j % 5 != i)", "given", "given & (j % 3 != h)", "(j < ends) | (j == 300)", "j < ends - h", None,
]
CALLS = [
    *["F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)"] * 3,
    "F.scaled_dot_product_attention(q, k, v, torch.where(seen, j % 4 * -0.25, -math.inf).to(q.dtype), enable_gqa=True)",
    "torch.where(seen, (q @ repeat(k).mT / 6).tanh() * 3, -math.inf).softmax(-1) @ repeat(v)",
]
SOURCE = """
def fn(q, keys, values, table, scale, begins, ends, given):
    def read(x):
        x = {layout}
        return {dequantisation}

    def repeat(x):
        return x.repeat_interleave({group}, 1)

    k, x = read(keys), read(values)
    v = {values}
    h, i, j = (torch.arange(n, device=q.device) for n in (*q.shape[1:3], k.shape[2]))
    h, i = h[:, None, None], i[:, None]
    seen = {mask}
    if not torch.compiler.is_compiling():
        q, k, v = q.double(), k.double(), v.double()
        masks.append(seen)
    return {call}
"""
# fmt: on


class Case:
    def __init__(self, seed, device):
        chance, new = random.Random(f"cache {seed}"), Tensors(device, seed)
        choice, dtype = chance.choice, chance.choice([F16, BF16])
        stored = choice([dtype, dtype, torch.float8_e4m3fn, torch.float8_e5m2])
        batch, key_heads, group = choice([1, 2, 3, 35]), choice([1, 2, 3]), choice([1, 2, 4, 7])
        queries, size, page = choice([1, 1, 1, 2, 5, 70]), choice([8, 16, 32, 40, 80]), choice([1, 7, 16, 64])
        pages = math.ceil(choice([40, 520, 520, 1030]) / page)
        if batch > 3 or queries > 5:  # Or the emulator would take long.
            batch, key_heads, group, size = min(batch, 70 // queries + 1), 1, min(group, 2), 16

        self.is_near_miss = chance.random() < 0.2
        self.layout, mask = choice(LAYOUTS), choice(MASKS)
        self.source = SOURCE.format(
            layout=self.layout,
            dequantisation="x" if stored == dtype else choice(DEQUANTISATIONS),
            values=choice(NEAR_MISSES) if self.is_near_miss else "x",
            group=group,
            mask=f"({mask}).expand(len(q), -1, -1, -1)" if mask else None,
            call=choice(CALLS) if mask else CALLS[0],
        )
        self.is_bounded = mask is not None and mask != "j < ends - h"
        self.masks = []
        scope = {"torch": torch, "F": F, "math": math, "masks": self.masks}
        exec(self.source, scope)
        self.fn = scope["fn"]

        keys, index_dtype = pages * page, choice([I32, I64])
        ends = new.integers(-3, choice([20, keys // 4, keys + 9]), batch, 1, 1, 1, dtype=index_dtype)
        self.args = (
            new.normal(batch, queries, key_heads * group, size, dtype=dtype).transpose(1, 2),
            *(new.normal(batch * pages, page, key_heads, size).to(stored) for _ in "kv"),
            new.normal(batch * pages).argsort().view(batch, pages).to(index_dtype),
            new.normal(batch, key_heads, keys, 1).sigmoid() + 0.5,
            new.integers(0, keys // 8, batch, 1, 1, 1),
            ends,
            (new.normal(batch, 1, queries, keys) > -1) & (torch.arange(keys, device=device) < ends),
        )
        self.target = choice([None, "few", "few", "sm_86"]) if device == "cpu" else None
        self.plan = choice([0, 0, 1, 2, 3])

    def __str__(self):
        shapes = [(each.dtype, *each.shape) for each in self.args[:2]]
        return f"{shapes}, target {self.target}, plan {self.plan}{self.source}"

    def spoilt(self):
        """With NaN in each key and value after the last that its sequence may see."""
        q, keys, values, table, *rest = self.args
        numbers = torch.arange(keys[..., 0, 0].numel(), device=q.device).view(*keys.shape[:2], 1, 1)
        places = eval(self.layout, {"torch": torch, "x": numbers, "q": q, "table": table})[:, 0, :, 0]
        is_past = self.masks[0].flatten(1, 2).any(1).flip(1).cumsum(1).flip(1) == 0
        is_past &= torch.arange(places.shape[1], device=q.device) >= rest[2].view(-1, 1)
        is_free = torch.isin(numbers, places[is_past])
        return (
            q,
            *(x.float().masked_fill(is_free, math.nan).to(x.dtype) for x in (keys, values)),
            table,
            *rest,
        )


def judge(seed, device, dynamic=False):
    """Which kernel a case took, and what is wrong with it."""
    case = Case(seed, device)
    want = case.fn(*twins(case.args))
    try:
        with overrides(device=case.target, plan=case.plan):
            report = warpweld.explain(case.fn, *case.args)
            plan = next(kernel.plan for kernel in report.kernels if kernel.scheduler == "attention")
            is_strict = "decoding" in plan and case.is_bounded and not case.is_near_miss
            got = compile(case.fn, dynamic)(*case.spoilt() if is_strict else case.args)
        error = relative_error(got, want)
        problems = [f"the error is {error}"] if error > 1.5 * LIMITS[got.dtype] else []
        problems += [f"{each.op} fell back" for each in report.fallbacks]
    except Exception as error:
        problems = [describe(error)]
    if problems:
        return "failed", [f"{problems[0]}\n{case}"]
    features = "decoding", "gathered cache", "8-bit cache", "key ranges"
    return ", ".join(each for each in features if each in plan) or "other kernels", []


def cases(options):
    return options.only or [str(seed) for seed in range(options.seed, options.seed + (options.count or 500))]


def run(name, options):
    outcome, problems = judge(int(name), options.device, options.dynamic)
    return Counter([outcome, *["right in kernels"] * (not problems)]), problems
