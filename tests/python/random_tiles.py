"""Random tile kernels, against the same steps in NumPy or Python. For hunt.py, a case is a kind and a seed."""

import random
import runpy
import tempfile
import textwrap
import warnings
from collections import Counter
from pathlib import Path

import numpy
import torch

import warpweld
from judging import describe
from tile_harness import assert_equal, build, product, whole_numbers

DIALECTS = {"tile": "from warpweld import tile as T", "tilelang": "import warpweld.tilelang.language as T"}
SIDE = 150  # Of the argument that tiles are cut from.


class Program:
    """Operations on tiles, whose layouts often conflict. Each step is written twice.

    Values stay small whole numbers, so that every dtype holds them exactly.
    """

    imports = DIALECTS["tile"]

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.pick = self.random.choice
        self.threads = self.pick([32, 64, 96, 128, 128, 128, 256, 40])
        self.pitch = self.pick([160, 160, 151])
        sides = self.pick([(64, 32), (64, 16), (32, 16), (16, 48), (12, 20), (7, 33), (64, 64)])
        shapes = [(a, b) for a in sides for b in sides]
        self.tiles = {f"t{i}": shape for i, shape in enumerate(shapes + self.random.sample(shapes, 2))}
        self.rows = {f"r{i}": (side,) for i, side in enumerate(sides)}
        self.shapes = self.tiles | self.rows
        self.dtypes = {name: self.pick(["float16", "float16", "float32", "int32"]) for name in self.shapes}
        self.scopes = {name: self.pick(["fragment", "fragment", "shared"]) for name in self.shapes}
        self.kernel, self.reference, self.indent, self.counters = [], [], "", []
        for name in self.shapes:
            self.load(name)
        self.steps(self.random.randint(3, 6))

    def write(self, kernel, reference=None):
        self.kernel.append(textwrap.indent(kernel, self.indent))
        self.reference.append(textwrap.indent(reference or kernel, self.indent))

    def kinds(self):
        return [
            self.load,
            self.map,
            self.map,
            self.reduce,
            self.multiply,
            self.multiply,
            self.poke,
            self.copy,
        ]

    def steps(self, count):
        for _ in range(count):
            self.pick(self.kinds() + [self.nest] * 2 * (len(self.indent) < 8))(self.pick(list(self.shapes)))

    def nest(self, name):
        counter, count = f"k{len(self.kernel)}", self.random.randint(1, 4)
        if self.counters and self.random.random() < 0.4:
            self.write(f"if {self.counters[-1]} % 2 == 0:")
            counter = self.counters[-1]
        else:
            self.write(
                f"for {counter} in T.Pipelined({count}, num_stages={self.random.randint(0, 3)}):",
                f"for {counter} in range({count}):",
            )
        self.indent += "    "
        self.counters.append(counter)
        outer = self.indent[4:]
        if self.random.random() < 0.25:
            self.write(f"if {counter} != 1:")
            self.indent += "    "
        self.load(name)
        self.steps(self.random.randint(1, 3))
        self.counters.pop()
        self.indent = outer

    def load(self, name):
        corner = [f"{self.pick([0, 8, 3, 104])} + {self.pick([0, *self.counters])} * 16" for _ in range(2)]
        spans = [
            f"{start} : {start} + {side}"
            for start, side in zip(corner[::-1], self.shapes[name][::-1], strict=False)
        ][::-1]
        box = ", ".join(corner[: 2 - len(spans)] + spans)
        source = "H" if self.dtypes[name] == "float16" else "X"
        self.write(f"T.copy({source}[{box}], {name})", f"{name}[:] = X[{box}]")

    def copy(self, name):
        source = self.pick([other for other, shape in self.shapes.items() if shape == self.shapes[name]])
        self.write(f"T.copy({source}, {name})", f"{name}[:] = {source}")

    def element(self, name, counters):
        def index(side):
            counter = self.pick([c for c, extent in counters.items() if extent == side] or list(counters))
            odd = [f"{counter} // 2 % {side}", f"({counter} + 8) % {side}", str(side - 1)]
            return counter if counters[counter] <= side and self.random.random() < 0.8 else self.pick(odd)

        return f"{name}[{', '.join(map(index, self.shapes[name]))}]"

    def assign(self, name, value, extents=None):
        extents = extents or self.shapes[name]
        counters = ", ".join("ij"[: len(extents)])
        self.write(
            f"for {counters} in T.Parallel{extents}:\n    {name}[{counters}] = {value}",
            f"{counters}, = numpy.indices({extents})\n{name}[{counters}] = {value}",
        )

    def map(self, name):
        extents = tuple(side - self.pick([0, 0, 0, 3]) for side in self.shapes[name])
        counters = dict(zip("ij", extents, strict=False))
        a, b = (self.element(self.pick([n for n in self.shapes if n != name]), counters) for _ in range(2))
        self.assign(name, f"({name}[{', '.join(counters)}] + {a} * {b}) % 5 - 2", extents)

    def shrink(self, name):
        self.assign(name, f"{name}[{', '.join('ij'[: len(self.shapes[name])])}] % 5 - 2")

    def reduce(self, _):
        row, axis, kind = self.pick(list(self.rows)), self.pick([0, 1]), self.pick(["sum", "max", "min"])
        tile = self.pick([name for name, shape in self.tiles.items() if shape[1 - axis] == self.rows[row][0]])
        clear = self.pick([True, False])
        total = f"{tile}.{kind}({axis})"
        self.write(
            f"T.reduce_{kind}({tile}, {row}, dim={axis}, clear={clear})",
            f"{row}[:] = " + (total if clear else f"numpy.{kind}([{row}, {total}], 0)"),
        )
        self.shrink(row)

    def multiply(self, name):
        halves = [
            (t, flip, shape[:: -1 if flip else 1])
            for t, shape in self.tiles.items()
            for flip in (False, True)
            if self.dtypes[t] == "float16" and t != name
        ]
        pairs = [
            (a, b)
            for a in halves
            for b in halves
            if a[2][1] == b[2][0] and (a[2][0], b[2][1]) == self.shapes[name]
        ]
        if not pairs or self.dtypes[name] == "int32":
            return self.map(name)
        (a, flip_a, _), (b, flip_b, _) = self.pick(pairs)
        self.write(
            f"T.gemm({a}, {b}, {name}, {flip_a}, {flip_b})",
            f"{name} += {a}{'.T' * flip_a} @ {b}{'.T' * flip_b}",
        )
        return self.shrink(name)

    def poke(self, name):
        def anywhere(name):
            return f"{name}[{', '.join(str(self.random.randrange(side)) for side in self.shapes[name])}]"

        self.write(f"{anywhere(name)} = -{anywhere(self.pick(list(self.shapes)))}")

    def result_box(self, position):
        shape = list(self.shapes.values())[position]
        return f"{position}, {'0, ' * (len(shape) == 1)}{', '.join(f'0:{side}' for side in shape)}"

    def source(self):
        lines = [
            f"{name} = T.alloc_{self.scopes[name]}({shape}, '{self.dtypes[name]}')"
            for name, shape in self.shapes.items()
        ]
        lines += self.kernel + [
            f"T.copy({name}, Y[{self.result_box(i)}])" for i, name in enumerate(self.shapes)
        ]
        argument = self.pick([f"({SIDE}, {self.pitch})", "T.dynamic('m, n')", "T.dynamic('m, n', 'int64')"])
        return (
            f"{self.imports}\n@T.prim_func\n"
            f"def kernel(X: T.Tensor({argument}, 'float32'), H: T.Tensor({argument}, 'float16'), "
            f"Y: T.Tensor(({len(self.shapes)}, 64, 64), 'float32')):\n"
            + textwrap.indent(self.launch("\n".join(lines)), " " * 4)
        )

    def launch(self, body):
        return f"with T.Kernel(1, threads={self.threads}):\n" + textwrap.indent(body, " " * 4)

    def expected(self, x):
        y = numpy.zeros((len(self.shapes), 64, 64))
        names = {name: numpy.zeros(shape) for name, shape in self.shapes.items()}
        lines = self.reference + [f"Y[{self.result_box(i)}] = {name}" for i, name in enumerate(self.shapes)]
        exec("\n".join(lines), names | {"X": numpy.pad(x, (0, 128)), "Y": y, "numpy": numpy})
        return torch.from_numpy(y)

    def check(self, kernel, device):
        x = numpy.random.default_rng(self.seed).integers(-2, 3, (SIDE, self.pitch))
        wanted, given = self.expected(x), torch.from_numpy(x).to(device)
        y = torch.zeros(wanted.shape, device=device)
        gpu = "sm_80" if device == "cpu" and self.seed % 3 == 0 else None
        build(kernel, gpu, out_idx=None)(given.float(), given.half(), y)
        assert_equal(y.cpu(), wanted)


class TileLangProgram(Program):
    """It also has views and negative indices, and either reducers or a role among idle warpgroups."""

    imports = DIALECTS["tilelang"]

    def __init__(self, seed):
        self.warpgroups = random.Random(seed).choice([None, None, (0,), (1,), (1, 2)])
        super().__init__(seed)

    def kinds(self):
        return [*super().kinds(), self.view, self.mirror, self.view if self.warpgroups else self.gather]

    def view(self, name):
        size = numpy.prod(self.shapes[name])
        rows = self.pick([n for n in range(1, 9) if size % n == 0])
        shape = (rows, int(size) // rows)
        other = self.pick([each for each, own in self.shapes.items() if numpy.prod(own) == size])
        if self.random.random() < 0.5 or other == name:
            kernel = f"T.copy(T.reshape({other}, {shape})[0, :], T.reshape({name}, {shape})[{rows - 1}, :])"
            return self.write(kernel, f"{name}.reshape{shape}[-1] = {other}.reshape{shape}[0]")
        return self.write(
            f"for i, j in T.Parallel{shape}:\n    T.reshape({name}, {shape})[i, j] = T.reshape({other}, {shape})[i, j]",
            f"{name}.flat = {other}.flatten()",
        )

    def mirror(self, name):
        other = self.pick([each for each in self.shapes if self.shapes[each][-1] == self.shapes[name][-1]])
        if other != name:
            last = "ij"[len(self.shapes[name]) - 1]
            self.assign(name, f"{other}[{'0, ' * (len(self.shapes[other]) - 1)}-1 - {last}]")

    def gather(self, _):
        row, kind = self.pick(list(self.rows)), self.pick(["sum", "max", "min"])
        tile = self.pick([name for name, shape in self.tiles.items() if shape[0] == self.rows[row][0]])
        self.write(
            f"r = T.alloc_reducer({self.rows[row]}, 'float32', '{kind}')\nT.reducer_init(r)\n"
            f"for i, j in T.Parallel{self.shapes[tile]}:\n    T.reducer_update(r[i], {tile}[i, j])\n"
            f"T.finalize_reducer(r, {row})",
            f"{row}[:] = {tile}.{kind}(1)",
        )
        self.shrink(row)

    def launch(self, body):
        if not self.warpgroups:
            return super().launch(body)
        return f"with T.Kernel(1, threads=384):\n    with T.ws{self.warpgroups}:\n" + textwrap.indent(
            body, " " * 8
        )


class Arithmetic:
    """Integers of mixed dtypes, and literals that fit them or nearly do. Python's integers follow the manual's rules."""

    DTYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")
    LITERALS = (1, 3, 127, 128, 255, 256, -1, -128, -129, 65535, 65536, 2**31 - 1, 2**31, 2**32)
    ROWS, LENGTH = 24, 16

    def __init__(self, seed):
        self.random, self.dialect = random.Random(seed), list(DIALECTS)[seed % 2]
        self.pick = self.random.choice
        self.inputs = [
            self.pick([*self.LITERALS, self.random.getrandbits(62)]) for _ in range(self.LENGTH + 2)
        ]
        self.rows = [self.expression(self.pick([1, 2, 3])) for _ in range(self.ROWS)]

    @staticmethod
    def holds(dtype, *numbers):
        return all(numpy.iinfo(dtype).min <= n <= numpy.iinfo(dtype).max for n in numbers)

    @staticmethod
    def wrapped(numbers, dtype):
        limits = numpy.iinfo(dtype)
        return [(n - limits.min) % 2**limits.bits + limits.min for n in numbers]

    def literal(self, number, beside):
        adapts = (self.dialect == "tilelang" or beside == "uint32") and self.holds(beside, number)
        dtype = beside if adapts else "int32" if self.holds("int32", number) else "int64"
        return f"({number})", dtype, [number] * self.LENGTH

    def common(self, a, b):
        widest = max(a, b, key=self.DTYPES.index)
        return widest if self.dialect == "tilelang" and widest.startswith("u") else self.lossless(a, b)

    def lossless(self, a, b):
        limits = [n for each in map(numpy.iinfo, (a, b)) for n in (each.min, each.max)]
        return next(dtype for dtype in self.DTYPES if self.holds(dtype, *limits))

    def expression(self, depth):
        """Its text, its dtype and its values."""
        if depth == 0:
            dtype, shift = self.pick(self.DTYPES), self.pick([0, 1, 2])
            return (
                f"T.{dtype}(X[i + {shift}])",
                dtype,
                self.wrapped(self.inputs[shift:][: self.LENGTH], dtype),
            )
        form = self.pick(["+", "-", "*", "&", "|", "^", "//", "%", "<<", ">>", "max", "min"])
        a = self.expression(depth - 1)
        if form in ("//", "%", "<<", ">>"):
            b = self.literal(self.pick([1, 4, 7] + [200] * (form in ("//", "%"))), a[1])
        elif self.random.random() < 0.5:
            b = self.literal(self.pick(self.LITERALS), a[1])
        else:
            b = self.expression(self.random.randrange(depth))
        # A literal that does not fit is kept whole.
        is_whole = b[0][1:-1].lstrip("-").isdigit() and b[1] != a[1]
        dtype = self.lossless(a[1], b[1]) if is_whole else self.common(a[1], b[1])
        if form not in ("//", "%", "<<", ">>") and self.random.random() < 0.5:
            a, b = b, a
        spelled = f"{form}({{}}, {{}})" if form in ("max", "min") else f"({{}} {form} {{}})"
        pairs = zip(self.wrapped(a[2], dtype), self.wrapped(b[2], dtype), strict=True)
        values = [eval(spelled.format(f"({x})", f"({y})")) for x, y in pairs]
        return (
            "T." * (form in ("max", "min")) + spelled.format(a[0], b[0]),
            dtype,
            self.wrapped(values, dtype),
        )

    def source(self):
        lines = "\n".join(f"Y[{row}, i] = {text}" for row, (text, _, _) in enumerate(self.rows))
        return f"""{DIALECTS[self.dialect]}
@T.prim_func
def kernel(X: T.Tensor(({self.LENGTH + 2},), "int64"), Y: T.Tensor(({self.ROWS}, {self.LENGTH}), "int64")):
    with T.Kernel(1, threads=32):
        for i in T.Parallel({self.LENGTH}):
{textwrap.indent(lines, " " * 12)}
"""

    def check(self, kernel, device):
        got = build(kernel)(torch.tensor(self.inputs, device=device)).tolist()
        for row, (text, _, wanted) in zip(got, self.rows, strict=True):
            assert row == wanted, text


class Roles:
    """One warpgroup fills a ring of stages, in any of its ways, and the others multiply what is there."""

    def __init__(self, seed):
        self.pick = random.Random(seed).choice
        self.consumers, self.stages, self.step = (
            self.pick([1, 2]),
            self.pick([1, 2, 3]),
            self.pick([16, 32, 64]),
        )
        self.sizes = self.pick([40, 64, 128]), self.pick([16, 24, 64]), self.pick([64, 91, 136, 200])

    def load(self, argument, ring, rows):
        corner, stage = f"{argument}[0, k * {self.step}]", f"{ring}[stage, :, :]"
        return self.pick(
            [
                f"T.tma_copy({corner}, {stage}, barrier=full[stage])",
                f"T.copy({corner}, {stage})",
                f"for i, j in T.Parallel({rows}, {self.step}): {ring}[stage, i, j] = 0 + {argument}[i, k * {self.step} + j]",
            ]
        )

    def source(self):
        (m, n, depth), rows, stages = self.sizes, self.pick([64, 128]), self.stages
        self.rows = min(rows, m)
        groups = list(range(self.consumers + 1))
        producer = groups.pop(self.pick([0, -1]))
        produce, consume = self.pick(
            [
                (f"with T.ws({producer}):", f"with T.ws{tuple(groups)}:"),
                (f"if T.get_warp_group_idx() == {producer}:", "else:"),
            ]
        )
        one_arrives = self.pick([False, True])
        arrive = "T.barrier_arrive(free[stage])"
        release = f"T.sync_threads()\n{' ' * 16}if T.get_thread_binding() == {128 * groups[-1] + 5}: {arrive}"
        loop = f"for k in T.serial({-(-depth // self.step)}):\n{' ' * 16}lap, stage = k // {stages}, k % {stages}"
        return f"""{DIALECTS["tilelang"]}
@T.prim_func
def kernel(A: T.Tensor(({m}, {depth}), "float16"), B: T.Tensor(({n}, {depth}), "float16"), C: T.Tensor(({self.rows}, {n}), "float32")):
    with T.Kernel(1, threads={128 * (self.consumers + 1)}):
        a, b = (T.alloc_shared(({stages}, rows, {self.step}), "float16") for rows in ({rows}, {n}))
        sums, c = T.alloc_fragment(({rows}, {n}), "float32"), T.alloc_shared(({rows}, {n}), "float32")
        full = T.alloc_barrier([128] * {stages})
        free = T.alloc_barrier([{1 if one_arrives else 128 * self.consumers}] * {stages})
        {produce}
            {loop}
                T.barrier_wait(free[stage], lap + 1)
                {self.load("A", "a", rows)}
                {self.load("B", "b", n)}
                T.barrier_arrive(full[stage])
        {consume}
            T.clear(sums)
            {loop}
                T.barrier_wait(full[stage], lap)
                T.gemm(a[stage, :, :], b[stage, :, :], sums, transpose_B=True)
                {release if one_arrives else arrive}
            T.copy(sums, c)
        {self.pick(["", "    "])}T.copy(c, C[0, 0])
"""

    def check(self, kernel, device):
        a, b = (whole_numbers(device, rows, self.sizes[2], dtype="float16") for rows in self.sizes[:2])
        assert_equal(build(kernel)(a, b), product(a, b.T)[: self.rows])


KINDS = {"tiles": Program, "tilelang": TileLangProgram, "arithmetic": Arithmetic, "roles": Roles}


def cases(options):
    seeds = range(options.seed, options.seed + (options.count or 400) // len(options.only or KINDS))
    return [f"{kind} {seed}" for seed in seeds for kind in options.only or KINDS]


def run(name, options):
    kind, seed = name.split()
    program = KINDS[kind](int(seed))
    source = program.source()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("error", warpweld.RaceWarning)
        Path(folder, "program.py").write_text(source)
        try:
            program.check(runpy.run_path(f"{folder}/program.py")["kernel"], options.device)
        except Exception as error:
            return Counter(["failed"]), [f"{describe(error)}\n{source}"]
    return Counter(["right in kernels"]), []
