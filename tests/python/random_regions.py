"""Attention in a region, under masks that are made outside it: from positions and small tensors, or not quite."""

import random
from collections import Counter

import torch
import torch.nn.functional as F

from harness import F16, Tensors, check_calls
from judging import describe


def positions(length, like):
    keys = torch.arange(length, device=like.device)
    return keys[:, None], keys


# Each takes the places of queries and keys, a label for each token, a slope for each head, and a whole mask.
MASKS = {
    "causal": lambda q, k, labels, slopes, whole: k <= q,
    "window": lambda q, k, labels, slopes, whole: (k <= q) & (q - k < 5),
    "wider window": lambda q, k, labels, slopes, whole: (k <= q) & (q - k < 9),
    "padded": lambda q, k, labels, slopes, whole: (labels[:, None, None, k] > 0) | (k == q),
    "padded by a row": lambda q, k, labels, slopes, whole: (labels.unbind()[1][k] > 0) | (k == q),
    "documents": lambda q, k, labels, slopes, whole: (k <= q) & same_document(labels.cumsum(1)),
    "sloped": lambda q, k, labels, slopes, whole: (slopes[:, None, None] * (k - q) / 64).masked_fill(
        k > q, -torch.inf
    ),
    "looked up": lambda q, k, labels, slopes, whole: slopes.detach()[(q + k) % 2],
    "whole": lambda q, k, labels, slopes, whole: (whole > 0) | (k == q),
}


def same_document(documents):
    return documents[:, None, :, None] == documents[:, None, None, :]


def layer(x, mask):
    return x + F.scaled_dot_product_attention(x, x.cos(), x.sin(), mask)


def layer_that_counts(x, mask):
    return layer(x, mask) * (mask != 0).to(x.dtype).mean(-1, keepdim=True)


def program(kinds, block=layer, shares=True, overwrites=False, returns=False):
    """A use of the region for each kind of mask."""
    region = torch.compiler.nested_compile_region(block)

    def fn(x, labels, slopes, whole):
        made = {}
        for kind in kinds:
            if kind not in made or not shares:
                made[kind] = MASKS[kind](*positions(x.shape[2], x), labels, slopes, whole)
            x = region(x, made[kind])
        if overwrites:
            labels.zero_()
        return (x, made[kinds[0]]) if returns else x

    return fn


def arguments(new, length):
    x, slopes = new.normal(2, 2, length, 16, dtype=F16), new.normal(2, dtype=F16)
    return x, new.integers(0, 2, 2, length), slopes, new.integers(0, 2, length, length)


def judge(seed, device, dynamic=False):
    chance, new = random.Random(f"region {seed}"), Tensors(device, seed)
    kinds = chance.choices(chance.sample([*MASKS], 2), k=chance.randint(1, 3))
    form = {
        "block": chance.choice([layer, layer, layer_that_counts]),
        **{name: chance.random() < 0.3 for name in ("shares", "overwrites", "returns")},
    }
    dynamic, backward = dynamic or chance.random() < 0.25, chance.random() < 0.6
    lengths = chance.sample([3, 17, 24, 70], 1 + dynamic)
    try:
        torch.compiler.reset()
        calls = [arguments(new, length) for length in lengths]
        check_calls(program(kinds, **form), calls, dynamic=dynamic, backward=backward, tolerance=3e-2)
    except Exception as error:
        return "failed", [f"{describe(error)}\n{kinds} {form} {lengths} {dynamic=} {backward=}"]
    return "right in kernels", []


def cases(options):
    return options.only or [str(seed) for seed in range(options.seed, options.seed + (options.count or 200))]


def run(name, options):
    outcome, problems = judge(int(name), options.device, options.dynamic)
    return Counter([outcome]), problems
