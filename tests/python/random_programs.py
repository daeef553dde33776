"""Random programs against eager. For hunt.py, a case is a kind of program and a seed."""

import random
from collections import Counter
from dataclasses import dataclass

import torch

import warpweld
from harness import kernels_of, observe, twins
from judging import describe, problems_of, tallied, without_dynamo
from program_steps import KINDS, update
from program_writer import Program, scope
from warpweld._testing import overrides

# A program's kind follows from its seed, in these shares. Gradients take several times as long as the others.
COMMON = ("moves", "reductions", "updates", "scans", "transposes")
ROTATION = (
    *COMMON * 3,
    "long",
    "long",
    "rows",
    "rows",
    "blocks",
    "blocks",
    "updates",
    "parts",
    "parts",
    "overlaps",
    "gradients",
)


@dataclass
class Trial:
    text: str
    backward: bool
    dynamic: bool
    target: dict

    def __str__(self):
        return f"backward={self.backward}, dynamic={self.dynamic}, {self.target}\n{self.text}"


def draw(random, kind, dynamic, device):
    program = Program(random, kind, dynamic)
    (program.overlapping_arguments if kind == "overlaps" else program.argument)(program.first_shapes())
    steps = [
        random.choice(KINDS[kind]) for _ in range(random.randint(*(1, 3) if program.is_long else (2, 6)))
    ]
    for step in steps + [update] * (kind in ("updates", "overlaps")):
        if program[x := program.recent()].ndim:
            step(program, x)
    target = {
        "device": program.pick("tiny", "tiny", "tiny", "tiny", "sm_90", "sm_90", "sm_80", "sm_120"),
        "plan": program.pick(0, 0, 0, 1, 1, 2, 2, 3, 4, 5),
        "wide_offsets": program.chance(0.15),
    }
    if program.is_long and program.chance(0.7):
        target["device"] = "tiny"
    if device == "cuda" and target["device"] != "tiny":
        target["device"] = None
    return Trial(program.text(), not program.exact, dynamic, target)


def attempt(trial, device, compile):
    """Where it ran, and its problems."""
    names = scope(device)
    exec(trial.text, names)
    fn, where, problems = names["fn"], [], []
    wanted = [observe(fn, twins(args), trial.backward) for args in names["calls"]]
    torch.compiler.reset() if trial.dynamic else None
    try:
        with overrides(**trial.target), tallied(where):
            compiled = compile(fn)
            seen = [observe(compiled, twins(args), trial.backward) for args in names["calls"]]
    except Exception as error:
        return None, [describe(error)]
    for args, got, want in zip(names["calls"], seen, wanted, strict=True):
        # PyTorch's tracer and its eager kernels disagree on some strides of such odd layouts.
        problems += problems_of(got, want, fn, args, trial.backward, slack=10 * trial.backward, strides=False)
    return where[0], problems


def judge(trial, device):
    def through(backend):
        return lambda fn: torch.compile(fn, backend=backend, fullgraph=True, dynamic=trial.dynamic)

    where, problems = attempt(trial, device, through("warpweld") if trial.dynamic else without_dynamo)
    if not problems:
        return f"right {where}", []
    torch.compiler.reset()
    # With a backend that does nothing.
    stock_where, stock_problems = attempt(trial, device, through("aot_eager"))
    if stock_problems and where is stock_where is None:
        return "refused by PyTorch's own tracing", []
    return "wrong in PyTorch's own tracing" if stock_problems else "failed", problems


def plans_of(trial, device):
    names = scope(device)
    exec(trial.text, names)
    with overrides(**trial.target):
        kernels = kernels_of(names["fn"], *names["calls"][0], backward=trial.backward)
    return range(max((len(kernel.plans) for kernel in kernels), default=1))


def cases(options):
    seeds = range(options.seed, options.seed + (options.count or 1000))
    names = [f"{ROTATION[seed % len(ROTATION)]}-{seed}" for seed in seeds]
    only = options.only or KINDS
    return [name for name in only if name not in KINDS] or [
        name for name in names if name.split("-")[0] in only
    ]


def run(name, options):
    trial = draw(random.Random(name), name.split("-")[0], options.dynamic, options.device)
    counts, failures, before = Counter(), [], warpweld.stats().launches
    for plan in plans_of(trial, options.device) if options.every_plan else [trial.target["plan"]]:
        trial.target["plan"] = plan
        outcome, problems = judge(trial, options.device)
        counts[outcome] += 1
        failures += [f"{outcome}: {problem}\n{trial}" for problem in problems[:1]]
    counts["launches"] = warpweld.stats().launches - before
    return counts, failures[:1]
