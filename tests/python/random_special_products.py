"""The search of random_products.py, with products of FP8, of int8 and of groups. For hunt.py, a case is a seed."""

import math

import torch

import random_products
from harness import BF16, F32, I8
from random_products import Writer, cases, gate, gate_of_one_weight, low_rank, one, rotary, siblings  # noqa: F401

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def gate_of_rows(w):
    """A near miss: pairs of rows lie in different groups and blocks."""
    w.m *= 2
    w.lines += [f"low, high = {w.product()}.chunk(2, -2)", "y = low.clamp(-8, 8) * high"]
    w.m //= 2


def rows_in_two_axes(w):
    w.m *= 3
    w.lines.append(f"y = ({w.product()}.unflatten(-2, (3, -1)) * {w.plain(3, 1, w.n)}).flatten(-3, -2)")


def gradient_of_gate(w):
    """Each column makes two. In a near miss the halves differ in length."""
    cut = w.chance.choice([0, 0, 0, 8])
    w.lines.append(f"p = {w.product()}")
    w.lines.append(f"y = torch.cat((p * {w.whole()}, (p.relu() - {w.whole()})[..., {cut}:]), -1)")
    w.n += max(w.n - cut, 0)


def both_layouts(w):
    w.lines.append(f"y = {w.whole()}.relu() * {w.tensor(w.chance.choice([1, w.m]), 1)}")
    w.results += [
        w.chance.choice(["y", "y.to(torch.float8_e5m2)"]),
        "y.to(torch.float8_e4m3fn).mT.contiguous()",
    ]


def unsorted(w):
    """In a near miss, the places do not get equally many rows."""
    count = w.chance.choice([1, 2, 3])
    w.m *= count
    w.lines.append(f"p, order = {w.product()}.clamp(-8, 8), {w.plain(w.m)}.argsort(stable=True)")
    w.m //= count
    index, base = f"order // {count + w.chance.choice([0, 0, 0, 1])}", w.whole()
    w.lines.append(f"y = {base}.index_add({len(w.batch)}, {index}, p)")
    if count == 1:  # The sums of each row are taken in sorted order; in a near miss, those of each column.
        w.lines.append(f"u = torch.zeros_like(p).index_copy({len(w.batch)}, order, p).view(1, *p.shape)")
        repeated = f"{w.plain(w.n)}.clamp(-2, 2).expand(u.shape)"
        w.results.append(f"({repeated} * u).sum({w.chance.choice([-1, -1, -2])})")


class SpecialWriter(Writer):
    beginnings = (
        one,
        one,
        one,
        gate,
        gate_of_one_weight,
        rotary,
        low_rank,
        siblings,
        gate_of_rows,
        rows_in_two_axes,
        gradient_of_gate,
        both_layouts,
        unsorted,
    )

    def __init__(self, chance, device):
        self.kind = chance.choice(["float8", "float8", "int8", "rows", "rows", "depth", "depth"])
        self.is_grouped = self.kind in ("rows", "depth")
        self.is_scaled = self.kind == "float8" or (self.is_grouped and chance.random() < 0.3)
        # What PyTorch insists on.
        self.unit = (
            16 if device == "cuda" or (self.is_grouped and self.is_scaled) else 8 if self.is_grouped else 1
        )
        super().__init__(chance, device)
        self.dtype, self.groups, self.ends = BF16, chance.choice([1, 2, 3, 7]), {}
        self.batch = (self.groups,) if self.kind == "depth" else ()
        if device != "cuda" and self.kind != "depth" and chance.random() < 0.5:
            self.m = chance.randint(1, self.m)
        self.m = max(self.m, 17) if self.kind == "int8" and device == "cuda" else self.m
        self.recipe = chance.choice(["tensor", "row", "row", (1, 128), (1, 128), (1, 1), (128, 1)])
        if self.is_scaled:  # On a CPU, ATen has only scales by tensor.
            self.targets = ("few", "few", "few", "sm_90", "few" if self.kind == "depth" else "sm_120")
            self.modes = ("generated",)
        self.is_coarse, self.left_scales = chance.random() < 0.3, {}

    def whole_units(self, size):
        return math.ceil(size / self.unit) * self.unit

    def size(self, most):
        return self.whole_units(super().size(most))

    def factor(self, *shape, dtype=None):
        if self.unit == 1 and self.chance.random() < 0.5:
            return self.tensor(*shape, dtype=dtype, is_usually_plain=False)
        if self.is_grouped and shape[-2] % 8 == 0 and self.chance.random() < 0.5:
            return f"{self.plain(*shape[:-2], shape[-1], shape[-2], dtype=dtype)}.mT"
        return self.plain(*shape, dtype=dtype)

    def group_ends(self, extent):
        """Mostly the same for all products. Groups may be empty, and K may go on after the last."""
        if extent not in self.ends or self.chance.random() < 0.15:
            ends = sorted(
                self.chance.choice([0, extent, *[self.chance.randint(0, extent)] * 4])
                for _ in range(self.groups)
            )
            ends[-1] = ends[-1] if self.kind == "depth" else extent
            self.ends[extent] = self.given(torch.tensor(ends, dtype=torch.int32, device=self.device))
        return self.ends[extent]

    def scale(self, *shape):
        powers = torch.randint(-1, 2, shape[::-1], device=self.device, dtype=F32)
        return self.given((2**powers).permute([*range(len(shape))][::-1]))

    def scales(self, left, n, k):
        if self.recipe == "tensor":
            shapes = (), (1,)
        elif self.recipe == "row":
            shapes = (self.m, 1), (1, n)
        else:
            steps, (rows, columns) = math.ceil(k / 128), self.recipe
            shapes = (math.ceil(self.m / rows), steps), (steps, math.ceil(n / columns))
        if left not in self.left_scales or self.chance.random() < 0.15:
            self.left_scales[left] = self.scale(*shapes[0])
        return f"{self.left_scales[left]}, {self.scale(*shapes[1])}"

    def tokens(self, count, width):
        """Rows that a grouped product may gather. In near misses they are returned too, or their source changes."""
        chance, available = self.chance, self.chance.randint(1, 2 * count)
        source = self.tensor(available, width)
        index = self.given(torch.randint(-available, available, (count,), device=self.device))
        name = f"h{len(self.args)}"
        self.lines.append(f"{name} = {source}{chance.choice(['', '', '.neg()'])}[{index}]")
        self.results += [name] * (chance.random() < 0.1)
        self.lines += [f"{source}.add_(1)"] * (chance.random() < 0.15)
        return name

    def rows(self, k):
        if not self.is_grouped or self.chance.random() < 0.5 or (self.kind == "depth" and self.m % 8):
            return super().rows(k)
        return f"{self.tokens(k, self.m)}.t()" if self.kind == "depth" else self.tokens(self.m, k)

    def scaled_groups(self, left, n, k):
        cuts_rows = self.kind == "rows"
        right = self.plain(*[self.groups] * cuts_rows, n, k, dtype=E4M3)
        factors = f"{left}.to({E4M3}).contiguous(), {right}.mT"
        of_left = self.left_scales.setdefault(left, self.scale(self.m * (1 if cuts_rows else self.groups)))
        scales = f"{of_left}, {self.scale(n, self.groups)}.t(){'' if cuts_rows else '.flatten()'}"
        settings = f"out_dtype={self.dtype}, use_fast_accum={self.is_coarse}"
        return f"torch._scaled_grouped_mm({factors}, {scales}, {self.group_ends(self.m if cuts_rows else k)}, {settings})"

    def product(self, left=None, n=None, k=None):
        chance, n, k = self.chance, self.whole_units(n or self.n), self.whole_units(k or self.k)
        if self.is_grouped:
            left = left or self.rows(k)
            if self.is_scaled:
                return self.scaled_groups(left, n, k)
            if self.kind == "rows":
                right = self.factor(self.groups, k, n)
            else:
                right = chance.choice([self.factor, self.tokens])(k, n)
            return f"torch._grouped_mm({left}, {right}, {self.group_ends(k if self.kind == 'depth' else self.m)})"
        of_left, of_right = (
            (I8, I8)
            if self.kind == "int8"
            else chance.choice([(E4M3, E4M3)] * 4 + [(E5M2, E4M3), (E4M3, E5M2)])
        )
        left = f"{left}.to({of_left})" if left else self.factor(self.m, k, dtype=of_left)
        right = f"{self.factor(n, k, dtype=of_right)}.t()"
        if self.kind == "int8":
            return f"torch._int_mm({left}, {right}).to({self.dtype})"
        bias = chance.choice([None, self.plain(n)])
        settings = f"out_dtype={self.dtype}, use_fast_accum={self.is_coarse}"
        return f"torch._scaled_mm({left}, {right}, {self.scales(left, n, k)}, {bias}, {settings})"


def run(name, options):
    return random_products.run(name, options, SpecialWriter)
