"""Random projections with a loss, against eager. For hunt.py, a case is a seed.

On the device `few`, logits of these sizes count as huge, so they are cut into bands.
"""

import math
import random
from collections import Counter
from unittest import mock

import torch
import torch.nn.functional as F

from harness import BF16, F16, Tensors, observe, twins
from judging import describe, problems_of, tallied, without_dynamo
from warpweld._testing import overrides
from warpweld.frontend import epilogues

CHANGES = [
    "z = z.float()",
    "z = z.float()",
    "z = 5 * torch.tanh(z / 5)",
    "z = z / 0.7",
    "z = z.masked_fill(hidden, -math.inf)",
    "z, t = z[:, :-1], t[:, 1:]",
    "z = z + z.flip(-1)",
    "z = z - F.linear(x * 0.5, w)",
]
LOSSES = [
    "F.cross_entropy(z.flatten(0, 1), t.flatten())",
    "F.cross_entropy(z.flatten(0, 1), t.flatten(), reduction='none')",
    "F.cross_entropy(z.flatten(0, 1), t.flatten(), reduction='sum', label_smoothing=0.1)",
    "F.cross_entropy(z.mT, t, reduction='none', label_smoothing=0.2)",
    "z.logsumexp(-1) - z.gather(-1, t.clamp(0)[..., None])[..., 0]",
    "z.log_softmax(-1).gather(-1, t.clamp(0)[..., None])",
    "z.logsumexp(-1).square()",
    # Near misses.
    "z.log_softmax(-1).gather(-1, torch.stack((t.clamp(0), t.clamp(0) // 2), -1))",
    "z.log_softmax(-1)[:, t[0].clamp(0) % z.shape[1], 7]",
    "z.log_softmax(-1)[0, torch.arange(t.shape[1], device=t.device), t[0].clamp(0) - z.shape[-1]]",
    "(z.softmax(-1) * z.log_softmax(-1).clamp(-50)).sum(-1)",
    "z.float().clamp(-50).log_softmax(1).mean(-1)",
    "(z.float().clamp(-50) - z.float().amax(1, keepdim=True).clamp(-50)).mean(-1)",
    "z.argmax(-1)",
    "z.clamp(-50)",
]


def draw(chance):
    lines = [
        f"z = F.linear(x, w{chance.choice(['', '', ', b'])})",
        *chance.sample(CHANGES, chance.randint(0, 2)),
    ]
    results = chance.sample(LOSSES[:7], 1) + chance.sample(LOSSES, chance.choice([0, 0, 1]))
    return "\n    ".join(["def fn(x, w, b, t, hidden):", *lines, f"return {', '.join(results)},"])


def arguments(chance, new):
    dtype, classes = chance.choice([BF16, BF16, F16]), chance.choice([520, 777, 1024, 1288])
    batch, length, width = chance.choice([1, 2]), chance.choice([64, 70, 131]), chance.choice([16, 24, 40])
    targets = new.integers(300, classes, batch, length)
    targets[:, :: chance.choice([3, 50])] = -100
    hidden = torch.arange(classes, device=new.device) < chance.choice([0, 7, 300])
    hidden[0] &= chance.random() < 0.2
    x, w, b = (
        new.normal(*shape, dtype=dtype) for shape in [(batch, length, width), (classes, width), (classes,)]
    )
    return x, w / 4, b, targets, hidden


def cases(options):
    return options.only or [str(seed) for seed in range(options.seed, options.seed + (options.count or 300))]


def run(name, options):
    chance = random.Random(name)
    source, scope = draw(chance), {"torch": torch, "F": F, "math": math}
    exec(source, scope)
    fn, args, where = scope["fn"], arguments(chance, Tensors(options.device, int(name))), []
    backward, matmul = chance.random() < 0.6, chance.choice(["generated", "auto", "library"])
    device, most_saved = chance.choice(["few", "few", "few", None]), chance.choice([0, 0, 1 << 30])
    want = observe(fn, twins(args), backward)
    try:
        with (
            overrides(device=device),
            mock.patch.object(epilogues, "MOST_SAVED_LOGIT_BYTES", most_saved),
            tallied(where),
        ):
            got = observe(without_dynamo(fn, matmul=matmul), twins(args), backward)
        problems = problems_of(got, want, fn, args, backward)
    except Exception as error:
        problems = [describe(error)]
    about = f"{device=}, {matmul=}, {backward=}, {most_saved=}, {args[0].dtype}, {args[0].shape}, {args[1].shape}\n{source}"
    return Counter(["failed" if problems else f"right {where[0]}"]), [f"{p}\n{about}" for p in problems[:1]]
