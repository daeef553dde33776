"""Random products whose factor is a large elementwise result, against eager. For hunt.py, a case is a seed.

On the device `few` such a factor does not fit in L2, so its loop may become the GEMM's prologue.
"""

import functools

import torch

import random_products
from harness import BF16, F16, F32

LOOPS = [
    lambda w, x: f"{x}.relu()",
    lambda w, x: f"{x} - {w.like_factor()}",
    lambda w, x: f"{x} * {w.tensor(w.lines_of_factor, 1)} + {w.tensor(w.length)}",
    lambda w, x: f"({x}.float() + {w.like_factor(F32)}).to({w.dtype})",
    lambda w, x: f"{x}.masked_fill({w.like_factor(torch.int8)} > 0, 1) + {w.plain()}",
    lambda w, x: f"{x} + (torch.arange({w.length}, device='{w.device}') == {w.targets_in(-3)})",
    lambda w, x: f"{x}.scatter(1, {w.targets_in(0)}, 2)",
    lambda w, x: f"(1 / {x}.abs().clamp(max=1)).clamp(max=2) + {x} / {x}.abs().clamp(1)",
    lambda w, x: f"F.pad({x}[:, 3:], (3, 0), value=1)",
    lambda w, x: f"{x}.tril(40)",
    lambda w, x: x,
    # Near misses.
    lambda w, x: f"{x}.flip(-1) + {x}",
    lambda w, x: f"{x}.flip(0) - 1",
    lambda w, x: f"{x} - {x}.amax(-1, keepdim=True)",
    lambda w, x: f"{x} + {w.tensor(7, w.length)}[{w.tensor(w.lines_of_factor, dtype=torch.int64)}]",
]
AFTERWARDS = [*[""] * 8, "{x}.add_(1)", "{x}.copy_(h)"]


class Writer(random_products.Writer):
    targets = ("few",)
    plans = (None, None, None, 1, 2, 3)
    modes = ("generated", "auto")

    def __init__(self, chance, device):
        super().__init__(chance, device)
        self.beginnings = [Writer.begin]
        self.dtype, self.batch, self.is_decoding = chance.choice([BF16, BF16, F16]), (), False
        least = 5120 if device == "cuda" else 400
        self.m, self.k = least + self.size(300), least + self.size(chance.choice([300, 300, 1200]))
        self.n = self.size(chance.choice([100, 256, 450]))

    def like_factor(self, dtype=None):
        make = self.tensor if self.chance.random() < 0.3 else self.plain
        return make(self.lines_of_factor, self.length, dtype=dtype)

    def targets_in(self, lowest):
        return self.given(
            torch.randint(lowest, self.length - lowest, (self.lines_of_factor, 1)).to(self.device)
        )

    def begin(self):
        chance = self.chance
        is_transposed, is_on_the_right = chance.random() < 0.5, chance.random() < 0.25
        self.lines_of_factor, self.length = (self.k, self.m) if is_transposed else (self.m, self.k)
        x = self.like_factor()
        self.lines += [f"h = {chance.choice(LOOPS)(self, x)}", chance.choice(AFTERWARDS).format(x=x)]
        left = "h.t()" if is_transposed else "h"
        product = (
            f"({self.factor(self.n, self.k)} @ {left}.t()).t()" if is_on_the_right else self.product(left)
        )
        self.lines.append(f"y = {product}")
        self.results += chance.choice([[], [], ["h"], [f"h @ {self.factor(self.length, 24)}"]])


cases = random_products.cases
run = functools.partial(random_products.run, make_writer=Writer)
