"""Random programs on selections by masks, against eager. For hunt.py, a case is a seed.

`a` and `b` are selected rows. Some programs only reduce them, and the rest are a step or two away from that.
"""

import random
from collections import Counter

import torch
import torch.nn.functional as F

import warpweld
from harness import F64, Tensors, check_calls
from judging import describe

SELECTIONS = [
    "x[m], y[m]",
    "x[m], y[m]",
    "(x * 2)[m], x.flip(-1)[m]",
    "x[m], w.expand_as(y)[m]",
    "x[m], y[m.clone()]",
]
CHANGES = [
    "a = a * b",
    "a = a.sin() + w",
    "a = torch.where(b > 0, a, w[None])",
    "b = b.abs().sqrt()",
    "a = a - b.mean(-1, keepdim=True)",
    "a = a * b.sum(1).unsqueeze(1)",
    "a = a * a.shape[0]",
    "b = torch.ones_like(b) + a.detach()",
    "b = y.index_put((m,), a)[m]",
    "a = a * x[y > 0].sum()",
    # Near misses.
    "a = a - b.sum(0)",
    "a = a.flip(0)",
    "a = a.log_softmax(1)",
    "b = b @ torch.outer(w, w)",
    "a = a + torch.arange(len(a), device=a.device)[:, None]",
    "a = a * (b.detach() > 0).nonzero().sum()",
    "a = a + y[~m].sum(0)",
    "a = a + a.numel()",
    "a = a + (w > 0).sum().item()",
]
RESULTS = [
    "a.sum()",
    "(a * b).sum(0)",
    "a.mean()",
    "b.mean(0)",
    "a.sum((0, 1), keepdim=True)",
    "(a > b).any(0), (a < 3).all(), a.sum()",
    "x.index_put((m,), a, accumulate=True)",
    "F.smooth_l1_loss(a, a * b, reduction='sum')",
    # Near misses.
    "a",
    "b.sum(1)",
    "(a @ w).sum()",
    "torch.cat((a, w[None])).amax(0)",
]


def draw(chance):
    lines = [f"a, b = {chance.choice(SELECTIONS)}", *chance.sample(CHANGES, chance.randint(0, 3))]
    results = ", ".join(chance.sample(RESULTS, chance.randint(1, 2)))
    return "\n    ".join(["def fn(x, y, w, m):", *lines, f"return {results}, w * 2"])


def calls(chance, new):
    """Some rows selected, none, and one."""
    shape, width = chance.choice([(7,), (3, 4), (2, 1, 5)]), chance.choice([1, 5, 8])
    order = new.normal(*shape).flatten().argsort().view(shape)
    return [
        (
            *(new.normal(*shape, width, dtype=F64) for _ in range(2)),
            new.normal(width, dtype=F64),
            order < count,
        )
        for count in (4, 0, 1)
    ]


def cases(options):
    return options.only or [str(seed) for seed in range(options.seed, options.seed + (options.count or 300))]


def run(name, options):
    chance = random.Random(name)
    source, scope = draw(chance), {"torch": torch, "F": F}
    exec(source, scope)
    arguments, backward = calls(chance, Tensors(options.device, int(name))), chance.random() < 0.6
    before = warpweld.stats()
    try:
        settings = {"dynamic": chance.random() < 0.2, "launches": None, "fallbacks": None, "tolerance": 1e-9}
        check_calls(scope["fn"], arguments, backward=backward, **settings)
    except Exception as error:
        return Counter(["failed"]), [f"{describe(error)}\n{backward=}, {arguments[0][0].shape}\n{source}"]
    after = warpweld.stats()
    if after.launches == before.launches:
        return Counter(["right in ATen"]), []
    return Counter(["right in kernels" if after.fallbacks == before.fallbacks else "right after a wait"]), []
