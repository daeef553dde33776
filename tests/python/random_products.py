"""Random matrix products with random epilogues, against eager. For hunt.py, a case is a seed.

Operands are small whole numbers, so sums are exact in any order, and results must equal eager's.
"""

import itertools
import math
import random
from collections import Counter

import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import quantised
from harness import BF16, F16, F32, Tensors, observe, tf32_allowed, twins
from judging import describe, problems_of, tallied, without_dynamo
from warpweld._testing import overrides

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv}


def scaled_product(a, b, of_a, of_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    def scaled(x, scale):
        for axis, (own, size) in enumerate(zip(scale.shape, x.shape, strict=True) if scale.ndim == 2 else ()):
            scale = scale if own in (1, size) else scale.repeat_interleave(128, axis).narrow(axis, 0, size)
        return x.double() * scale

    return (scaled(a, of_a) @ scaled(b, of_b) + (0 if bias is None else bias)).to(out_dtype)


def grouped_product(a, b, ends, bias=None, out_dtype=None):
    """Of groups that cut the rows or K. Rows after the last group are zeros."""
    bounds = [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]
    if b.ndim == 2:
        return torch.stack([a[:, own].double() @ b[own].double() for own in bounds]).to(out_dtype or a.dtype)
    result = a.new_zeros(len(a), b.shape[-1], dtype=out_dtype)
    for own, weights in zip(bounds, b, strict=True):
        result[own] = a[own].double() @ weights.double()
    return result


def scaled_grouped_product(a, b, of_a, of_b, ends=None, *unused, **settings):
    if a.ndim == b.ndim:
        sums = grouped_product(a, b, ends, out_dtype=F32) if a.ndim == 2 else a.double() @ b.double()
        return (sums * of_a.view(len(sums), -1, 1) * of_b.view(len(sums), 1, -1)).to(BF16)
    if a.ndim == 3:
        return scaled_grouped_product(b.mT, a.mT, of_b, of_a, ends).t().contiguous()
    return grouped_product(a.double() * of_a[:, None], b.double() * of_b[:, None], ends, out_dtype=BF16)


class ExactProducts(TorchDispatchMode):
    """Eager may round the parts of a split sum. On a CPU it has no scales by block, and on a GPU it stops at
    a group that does not fill whole vectors."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is aten._scaled_mm.default:
            return scaled_product(*args, **kwargs or {})
        if op is aten._scaled_grouped_mm.default:
            return scaled_grouped_product(*args, **kwargs or {})
        if op is aten._grouped_mm.default and len(args) > 2 and args[0].ndim == 2:
            return grouped_product(*args, **kwargs or {})
        if op.overloadpacket not in PRODUCTS:
            return op(*args, **kwargs or {})
        wide = pytree.tree_map_only(torch.Tensor, torch.Tensor.double, args)
        return op(*wide, **kwargs or {}).to(args[0].dtype)


# Norms whose arithmetic is exact.
PROLOGUES = [
    "{x}.relu() - {w}",
    "({x} - {x}.amax(-1, keepdim=True)) * {w}.sign()",
    "{x} * {x}.float().sum(-1, keepdim=True).sign().to({x}.dtype) + {w}",
    "{x} + ({x} - {x}.amax(-1, keepdim=True)).amin(-1, keepdim=True) + {x}.amax(-1, keepdim=True)",
    "{x} - {x}.amax(-2, keepdim=True)",
    "{x} - {x}.amax()",
    "{x}.flip(-1) - {x}[..., ::2].amin(-1, keepdim=True)",
    "{x}.cummax(-1).values",
]


class Writer:
    beginnings = None  # All.
    targets = ("few", "few", "few", "sm_90", "sm_80", "sm_120", "tiny")
    plans = (None, 1, 2, 3, 4, 5, 6)
    modes = (*["generated"] * 6, "auto", "auto", "library")

    def __init__(self, chance, device):
        self.chance, self.device = chance, device
        self.dtype = chance.choice([BF16, BF16, BF16, F16, F16, F32])
        self.args, self.lines, self.results, self.functions = [], [], [], {}
        scale = chance.choice([1, 1, 4, 12]) if device == "cuda" else 1
        self.batch = chance.choice([(), (), (), (2,), (3,)])
        self.m, self.n = self.size(300 * scale), self.size(300 * scale)
        self.k = self.size(chance.choice([100, 100, 700]) * min(scale, 4))
        if chance.random() < 0.15:  # Few tiles and a long K, which is then split.
            self.m, self.n, self.k = self.size(70), self.size(70), 1024 + self.size(1500)
        self.is_decoding = chance.random() < 0.4  # Few rows, and mostly the layouts of a model.
        if self.is_decoding:
            self.m, self.k = chance.choice([1, 1, 2, 3, 8, 9, 16, 33, 128, 129]), self.size(1200)

    def size(self, most):
        size = 1 if self.chance.random() < 0.05 else self.chance.randint(2, most)
        unit = self.chance.choice([1, 8, 8, 8, 64, 128])
        return size if size == 1 else math.ceil(size / unit) * unit

    def tensor(self, *shape, dtype=None, is_usually_plain=True):
        """A new argument's name. Its axes lie in any order, with gaps and at an offset."""
        chance, order = self.chance, list(range(len(shape)))
        if chance.random() < (0.15 if is_usually_plain else 0.5):
            order[-2:] = order[-2:][::-1]
        if chance.random() < 0.05:
            chance.shuffle(order)
        room = [shape[axis] for axis in order]
        room[-1] += chance.choice([0, 0, 0, 0, 0, 8, 3, -room[-1] % 8])
        offset = chance.choice([0, 0, 0, 0, 0, 0, 8, 1])
        storage = torch.randint(-2, 3, (math.prod(room) + offset,)).to(self.device, dtype or self.dtype)
        stored = storage[offset:].view(room)[..., : shape[order[-1]]]
        return self.given(stored.permute([order.index(axis) for axis in range(len(shape))]))

    def plain(self, *shape, dtype=None):
        return self.given(torch.randint(-2, 3, shape).to(self.device, dtype or self.dtype))

    def given(self, tensor):
        self.args.append(tensor)
        return f"a{len(self.args) - 1}"

    def computed(self, *shape):
        """As under autocast. A kernel for few rows may take in that of its weights, and of nothing else."""
        return f"{self.plain(*shape, dtype=F32)}{self.chance.choice(['', '', '.neg()'])}.to({self.dtype})"

    def factor(self, *shape):
        if self.is_decoding and self.chance.random() < 0.2:
            return self.computed(*self.batch, *shape)
        if self.is_decoding and self.chance.random() < 0.8:
            return self.plain(*self.batch, *shape)
        if self.batch and self.chance.random() < 0.25:
            return f"{self.tensor(*shape, is_usually_plain=False)}.expand{(*self.batch, *shape)}"
        return self.tensor(*self.batch, *shape, is_usually_plain=False)

    def weights(self, k, n):
        form = (
            self.chance.choice(["any", "shared", "linear", "linear", "cast", "cast", "quantised"])
            if self.is_decoding
            else "any"
        )
        if form == "any":
            return self.factor(k, n)
        if form == "quantised" and k % 8 == 0:
            new = Tensors(self.device, self.chance.randrange(1 << 30))
            unpack, tensors = self.chance.choice(quantised.FORMATS)(new, n, k, self.dtype)
            self.functions[name := f"unpack{len(self.args)}"] = unpack
            matrix = f"{name}({', '.join(map(self.given, tensors))}).t()"
        elif form == "cast":
            matrix = f"{self.computed(n, k)}.t()"
        else:
            matrix = self.plain(k, n) if form == "shared" else f"{self.plain(n, k)}.t()"
        return f"{matrix}.expand{(*self.batch, k, n)}"

    def rows(self, k):
        """A left factor. With few rows it may be a prologue, or nearly one."""
        x = self.factor(self.m, k)
        if not self.is_decoding or self.chance.random() < 0.5:
            return x
        name = f"h{len(self.args)}"
        self.lines.append(f"{name} = {self.chance.choice(PROLOGUES).format(x=x, w=self.tensor(k))}")
        self.results += [name] * (self.chance.random() < 0.1)
        self.lines += [f"{x}.add_(1)"] * (self.chance.random() < 0.1 and x.isidentifier())
        return name

    def product(self, left=None, n=None, k=None):
        n, k = n or self.n, k or self.k
        left, right = left or self.rows(k), self.weights(k, n)
        add = "torch.baddbmm" if self.batch else "torch.addmm"
        form = self.chance.choice(["bare", "bare", "bare", "bias", "bias", "addend"])
        if form == "bare":
            return f"({left} @ {right})"
        if form == "bias":
            return f"{add}({self.chance.choice([self.tensor, self.computed])(n)}, {left}, {right})"
        addend = self.tensor(*self.chance.choice([(self.m, n), (self.m, 1), (n,)]))
        beta, alpha = self.chance.choice([0, 1, -2]), self.chance.choice([1, 0.5])
        return f"{add}({addend}, {left}, {right}, beta={beta}, alpha={alpha})"

    def whole(self, dtype=None):
        return self.tensor(*self.batch, self.m, self.n, dtype=dtype)

    def source(self):
        lines = [f"def fn({', '.join(f'a{i}' for i in range(len(self.args)))}):", *self.lines]
        return "\n    ".join([*lines, f"return {', '.join(self.results)},"])


def one(w):
    w.lines.append(f"y = {w.product()}")


def gate(w):
    left = w.rows(w.k)
    w.lines += [f"p, q = {w.product(left)}, {w.product(left)}", "y = p.clamp(-8, 8) * q"]
    w.results += w.chance.choice([[], ["p", "q"]])


def gate_of_one_weight(w):
    w.lines.append(f"p = {w.product(n=2 * w.n)}")
    cut = w.chance.choice(["p.chunk(2, -1)", "p.chunk(2, -1)", "p[..., ::2], p[..., 1::2]"])
    w.lines += [f"low, high = {cut}", "y = low.clamp(-8, 8) * high"]
    w.results += w.chance.choice([[], ["p"]])


def rotary(w):
    size = w.chance.choice([32, 64, 64, 80, 128])
    w.n = size * w.chance.randint(1, 5)
    cos, sin = (w.tensor(w.m, 1, size) for _ in range(2))
    w.lines += [
        f"p = {w.product()}.unflatten(-1, (-1, {size}))",
        "low, high = p.chunk(2, -1)",
        f"y = (p * {cos} + torch.cat((-high, low), -1) * {sin}).flatten(-2)",
    ]


def low_rank(w):
    w.lines.append(f"y = {w.product()} + {w.product(k=w.chance.choice([8, 16, 5, 200]))} * 2")


def shared_right(w):
    right = w.factor(w.k, w.n)
    w.lines.append(f"y = {w.factor(w.m, w.k)} @ {right} - {w.factor(w.m, w.k)} @ {right}")


def siblings(w):
    """Products of one left factor, with their own sizes and epilogues. The last may need the first."""
    left, n = w.rows(w.k), w.size(300)
    w.lines += [f"x = {left}", f"y = {w.product('x')}", f"p = {w.product('x', n=n)}"]
    w.lines.append(f"q = {w.product('x', n=w.size(300))} * {w.chance.choice(['2', 'p[..., :1]'])}")
    w.results += [w.chance.choice(["p", "p.relu()", "p.float()", "p.mT.contiguous()"]), "q"]


def own_operand(w):
    """Near misses: the epilogue uses, or overwrites, what the product reads."""
    w.n = w.k
    x = w.tensor(*w.batch, w.m, w.k)
    w.lines += [f"x = {x} {w.chance.choice(['', '+ 1'])}", f"y = {w.product('x')} + x"]
    w.lines += w.chance.choice([[], [f"{x}.copy_(y)"]])


def write_to_cache(w):
    """One position, or positions that may collide. A near miss reads the cache too."""
    cache, count = w.plain(5, *w.batch, w.m, w.n), w.chance.choice([1, 1, 1, 2])
    places = w.given(torch.randint(5, (count,), device=w.device))
    addend = w.chance.choice(["", "", "", f" + {cache}[0]"])
    return f"{cache}.index_copy_(0, {places}, (y{addend}).to({cache}.dtype).expand({count}, *y.shape))"


BEGINNINGS = [
    *[one] * 5,
    gate,
    gate,
    gate_of_one_weight,
    rotary,
    low_rank,
    shared_right,
    siblings,
    own_operand,
]
MIDDLES = [
    lambda w: f"y = y + {w.whole()}",
    lambda w: f"y = y * {w.tensor(w.n)}",
    lambda w: f"y = y - {w.tensor(w.m, 1)}",
    lambda w: f"y = y.masked_fill({w.whole(torch.int8)} > 0, 3)",
    lambda w: f"y = y.float() + {w.whole(F32)}",
    lambda w: "y = y.relu()",
    lambda w: (
        f"y = y * {w.chance.choice([0.5, 3, 257])} - {w.whole()} * {w.whole(w.chance.choice([BF16, F16]))}"
    ),
    lambda w: f"y = (y.float() * 3 + {w.tensor(w.n)}).to(y.dtype) + y.clamp(-8, 8) * {w.plain()}",
    lambda w: "y = y + y.flip(-1)",
    lambda w: "y = y.flip(-2) * 2",
    lambda w: "y = y + y.roll(1, -1)",
    lambda w: "y = y.tril()",
    lambda w: f"y = y + {w.tensor(7, w.n)}[{w.tensor(w.m, dtype=torch.int64)}]",
    lambda w: "y = y - y.amax(-1, keepdim=True)",
    lambda w: f"{w.whole()}.add_(y)",
    write_to_cache,
    write_to_cache,
    lambda w: f"{w.tensor(*w.batch, w.m + 2, w.n + 16)}[..., 1:-1, 8:-8] = y",
]
ENDINGS = [
    *["y"] * 6,
    "y.float()",
    "y > 0",
    "y.mT.contiguous()",
    "y[..., 1:, ::2] + 1",
    "F.pad(y, (8, 0))",
    "y.clamp(-8, 8).float().sum(-1)",
    "y.clamp(-8, 8).float().sum(-2)",
    "y.clamp(-8, 8).float().flatten(0, -2).sum(0)",
    "y.sign().float().sum()",
    "y.amax(-1)",
    "y.amin(-2)",
    "y.argmax(-1)",
    "(y > 0).sum(-1)",
    "y.float().logsumexp(-1)",
    "y.float().logsumexp(-2)",
]


def draw(chance, writer):
    chance.choice(writer.beginnings or BEGINNINGS)(writer)
    writer.lines += [chance.choice(MIDDLES)(writer) for _ in range(chance.choice([0, 1, 1, 2, 3]))]
    writer.results += chance.sample(ENDINGS, chance.choice([1, 1, 1, 2]))
    return writer


def cases(options):
    return options.only or [str(seed) for seed in range(options.seed, options.seed + (options.count or 1000))]


def run(name, options, make_writer=Writer):
    chance = random.Random(name)
    torch.manual_seed(int(name))
    writer = draw(chance, make_writer(chance, options.device))
    scope = {"torch": torch, "F": F, **writer.functions}
    exec(writer.source(), scope)
    fn, args, where = scope["fn"], writer.args, []
    target = {
        "device": chance.choice([None] if options.gpu else writer.targets),
        "plan": chance.choice(writer.plans),
        "wide_offsets": chance.random() < 0.1,
    }
    settings = {"matmul": chance.choice(writer.modes)}
    with ExactProducts():
        want = observe(fn, twins(args), False)
    try:
        with tf32_allowed(), overrides(**target), tallied(where):
            torch.compiler.reset() if options.dynamic else None
            compiled = (
                torch.compile(fn, backend="warpweld", fullgraph=True, dynamic=True, options=settings)
                if options.dynamic
                else without_dynamo(fn, **settings)
            )
            got = observe(compiled, twins(args), False)
        problems = problems_of(
            got, want, fn, args, False, slack="logsumexp" in writer.source(), strides=False
        )
    except Exception as error:
        problems = [describe(error)]
    layouts = [(x.dtype, tuple(x.shape), x.stride(), x.storage_offset()) for x in args]
    about = f"{target}, {settings}, {layouts}\n{writer.source()}"
    return Counter(["failed" if problems else f"right {where[0]}"]), [f"{p}\n{about}" for p in problems[:1]]
