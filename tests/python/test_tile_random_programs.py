"""Random mixtures of tile operations, whose layouts often conflict, against the same steps in NumPy."""

import random
import runpy
import textwrap

import numpy
import pytest
import torch

from tile_harness import assert_equal, build, thorough

SIDE = 150  # Of the argument that tiles are cut from.


class Program:
    """Writes each step twice. Values stay small whole numbers, so that every dtype holds them exactly."""

    def __init__(self, seed):
        self.random = random.Random(seed)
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

    def steps(self, count):
        kinds = [
            self.load,
            self.map,
            self.map,
            self.reduce,
            self.multiply,
            self.multiply,
            self.poke,
            self.copy,
        ]
        for _ in range(count):
            self.pick(kinds + [self.nest] * 2 * (len(self.indent) < 8))(self.pick(list(self.shapes)))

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
            "from warpweld import tile as T\n@T.prim_func\n"
            f"def kernel(X: T.Tensor({argument}, 'float32'), H: T.Tensor({argument}, 'float16'), "
            f"Y: T.Tensor(({len(self.shapes)}, 64, 64), 'float32')):\n"
            f"    with T.Kernel(1, threads={self.threads}):\n" + textwrap.indent("\n".join(lines), " " * 8)
        )

    def expected(self, x):
        y = numpy.zeros((len(self.shapes), 64, 64))
        names = {name: numpy.zeros(shape) for name, shape in self.shapes.items()}
        lines = self.reference + [f"Y[{self.result_box(i)}] = {name}" for i, name in enumerate(self.shapes)]
        exec("\n".join(lines), names | {"X": numpy.pad(x, (0, 128)), "Y": y, "numpy": numpy})
        return torch.from_numpy(y)


def check_program(seed, device, folder):
    program, file = Program(seed), folder / f"program_{seed}.py"
    file.write_text(program.source())
    x = numpy.random.default_rng(seed).integers(-2, 3, (SIDE, program.pitch))
    wanted, given = program.expected(x), torch.from_numpy(x).to(device)
    y = torch.zeros(wanted.shape, device=device)
    gpu = "sm_80" if device == "cpu" and seed % 3 == 0 else None
    build(runpy.run_path(str(file))["kernel"], gpu, out_idx=None)(given.float(), given.half(), y)
    assert_equal(y.cpu(), wanted)


@pytest.mark.parametrize("seed", [*range(3), *map(thorough, range(3, 40))])
def test_a_random_program(seed, device, tmp_path):
    check_program(seed, device, tmp_path)
