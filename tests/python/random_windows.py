"""Random chains of convolutions whose windows mostly do not overlap, against eager. For hunt.py, a case is a seed.

Operands are small whole numbers, so sums are exact. The near misses stay with cuDNN, in either layout.
"""

import random
from collections import Counter

import torch
import torch.nn.functional as F

from harness import BF16, F16, F32, observe, twins
from judging import describe, problems_of, tallied, without_dynamo
from random_products import cases  # noqa: F401
from warpweld._testing import overrides

BETWEEN = [
    "x",
    "x",
    "x.flip(-1)",
    "x.flip(1)",
    "x + x.amax(1, keepdim=True)",
    "x.movedim(1, -1).contiguous().movedim(-1, 1)",
]


def run(name, options):
    chance = random.Random(name)
    torch.manual_seed(int(name))
    dtype, axes, args, lines = chance.choice([BF16, F16, F16, F32]), chance.choice([1, 2, 2, 2, 3]), [], []

    def tensor(*shape):
        order = chance.choice(
            [[*range(len(shape))], [0, *range(2, len(shape)), 1][: len(shape)]] * 3
            + [chance.sample(range(len(shape)), len(shape))]
        )
        gap = chance.choice([0, 0, 0, 3])
        stored = torch.randint(-1, 2, [shape[axis] + gap for axis in order]).to(options.device, dtype)
        args.append(
            stored.permute([order.index(axis) for axis in range(len(shape))])[
                tuple(slice(gap, None) for _ in shape)
            ]
        )
        return f"a{len(args) - 1}"

    channels, sides = (
        chance.choice([1, 3, 8, 16]),
        [chance.randint(1, 12 if axes < 3 else 5) for _ in range(axes)],
    )
    lines.append(f"x = {tensor(chance.randint(1, 3), channels, *sides)}")
    for _ in range(chance.randint(1, 3)):
        window = [chance.randint(1, min(side, chance.choice([1, 4]))) for side in sides]
        stride = [size + chance.choice([0] * 12 + [1, 1 - size]) for size in window]
        padding, dilation = chance.choice([0] * 9 + [1]), chance.choice([1] * 4 + [2])
        if any(dilation * (size - 1) >= side for size, side in zip(window, sides, strict=True)):
            dilation = 1
        filters = chance.choice([1, 5, 8, 16, 24])
        groups = 2 if channels % 2 == filters % 2 == 0 and chance.random() < 0.15 else 1
        operands = (
            chance.choice(BETWEEN),
            tensor(filters, channels // groups, *window),
            chance.choice([tensor(filters), None]),
        )
        lines.append(
            "x = F.conv{}d({}, {}, {}, {}, {}, {}, {}).clamp(-1, 1)".format(
                axes, *operands, stride, padding, dilation, groups
            )
        )
        channels = filters
        sides = [
            (side + 2 * padding - dilation * (size - 1) - 1) // step + 1
            for side, size, step in zip(sides, window, stride, strict=True)
        ]
    ending = chance.choice(["x", "x", "x.flatten(2).mT + 1", "x.float().sum(-1)"])
    source = "\n    ".join(
        [f"def fn({', '.join(f'a{i}' for i in range(len(args)))}):", *lines, f"return {ending},"]
    )
    exec(source, scope := {"F": F})
    fn, backward, where = scope["fn"], chance.random() < 0.3, []
    settings = {"matmul": chance.choice(["auto", "generated"])}
    want = observe(fn, twins(args), backward)
    try:
        with overrides(device=None if options.gpu else "few"), tallied(where):
            torch.compiler.reset()
            compiled = (
                torch.compile(fn, backend="warpweld", dynamic=True, options=settings)
                if options.dynamic
                else without_dynamo(fn, **settings)
            )
            got = observe(compiled, twins(args), backward)
        problems = problems_of(got, want, fn, args, backward, slack=backward, strides=False)
    except Exception as error:
        problems = [describe(error)]
    about = f"{dtype}, {settings}, {[(tuple(x.shape), x.stride()) for x in args]}\n{source}"
    return Counter(["failed" if problems else f"right {where[0]}"]), [f"{p}\n{about}" for p in problems[:1]]
