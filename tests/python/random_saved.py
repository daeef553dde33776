"""The random programs again, exported, saved and loaded. For hunt.py, a case is a kind of program and a seed."""

import random
import tempfile
from collections import Counter
from pathlib import Path

import torch

import random_programs
import warpweld
from harness import observe, twins
from judging import describe, problems_of
from program_writer import scope


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def cases(options):
    # An exported program has no gradients, and takes its arguments to lie apart.
    return [name for name in random_programs.cases(options) if not name.startswith(("gradients", "overlaps"))]


def exported(fn, calls):
    """The sizes that differ between the calls are dynamic."""
    shapes = [
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(first.shape) if size != last.shape[axis]}
        for first, last in zip(calls[0], calls[-1], strict=True)
    ]
    return torch.export.export(Model(fn), tuple(twins(calls[0])), dynamic_shapes=(tuple(shapes),))


def judge(fn, calls, path):
    try:
        program = exported(fn, calls)
    except Exception:
        return "refused by PyTorch's export", []
    warpweld.save(program, path)
    loaded, stock = warpweld.load(path), program.module()
    for args in calls:
        want = observe(fn, twins(args), backward=False)
        try:
            is_sound = not problems_of(
                observe(stock, twins(args), False), want, fn, args, False, strides=False
            )
        except Exception:
            is_sound = False
        try:
            got = observe(loaded, twins(args), backward=False)
        except warpweld.UserError:
            if args is calls[0]:
                raise
            return "a call outside the saved conditions" if is_sound else "right", []
        if is_sound and (problems := problems_of(got, want, fn, args, False, strides=False)):
            return "failed", problems
    return "right", []


def run(name, options):
    trial = random_programs.draw(random.Random(name), name.split("-")[0], options.dynamic, options.device)
    names, before = scope(options.device), warpweld.stats().launches
    exec(trial.text, names)
    with tempfile.TemporaryDirectory() as folder:
        try:
            outcome, problems = judge(names["fn"], names["calls"], Path(folder, "model.ww"))
        except Exception as error:
            outcome, problems = "failed", [describe(error)]
    counts = Counter({outcome: 1, "launches": warpweld.stats().launches - before})
    return counts, [f"{problem}\n{trial.text}" for problem in problems[:1]]
