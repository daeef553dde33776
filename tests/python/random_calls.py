"""Random sequences of calls under `cudagraphs`. One script is played twice, compiled and in eager PyTorch.

A script is a list of phases. Each repeats one kind of step a few times, so that it gets recorded, and differs a little
from the phase before it. Without a GPU, a rehearsal stands in for the capture.
"""

import dataclasses
import random
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

import rehearsal
import warpweld
from judging import describe
from recorded_programs import HOST, PROGRAMS, WIDTH
from warpweld import errors

MOST_ROWS = 12
DELAY = 4_000_000  # In cycles. The host gets to its next replay sooner.
MODES = {"training": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}
CHOICES = {
    "rows": None,  # Each case has a few.
    "mode": None,
    "argument": ["new", "new", "static", "ring", "misaligned", "last result"],
    "place": ["here", "here", "here", "side stream", "thread"],
    "saved": ["as usual", "as usual", "read on a side stream", "transposed", "on the CPU"],
    "gradients": ["dropped", "dropped", "zeroed", "accumulated", "kept", "read on a side stream"],
    "forwards": [1, 1, 1, 2],
    "backwards": [1, 1, 1, 2],
}
INTERLUDES = ["nothing", "nothing", "move parameters", "seed", "free workspaces", "own graph", "change host"]


@dataclasses.dataclass(frozen=True)
class Phase:
    steps: int
    interlude: str
    subject: int
    rows: int
    mode: str
    argument: str = "new"
    place: str = "here"
    saved: str = "as usual"
    gradients: str = "dropped"
    forwards: int = 1
    backwards: int = 1


@dataclasses.dataclass(frozen=True)
class Script:
    program: str
    entry: str
    phases: list[Phase]


def draw(chance):
    program = chance.choice(["Mlp", "LongProduct", *PROGRAMS])
    entry = chance.choice(["static", "dynamic", "jit"])
    choices = CHOICES | {
        "rows": [5, 8, MOST_ROWS] if entry == "dynamic" else [8, 8, 8, 5],
        "mode": ["training"] * 3 + [chance.choice(list(MODES))] if chance.random() < 0.7 else list(MODES)[1:],
        "subject": [0, 1],  # Two instances, which under `torch.compile` share their graphs.
    }
    phase = Phase(0, "", 0, 8, choices["mode"][0])
    phases = []
    for _ in range(chance.randint(5, 8)):
        changes = {name: chance.choice(choices[name]) for name in chance.sample(sorted(choices), 3)}
        phase = dataclasses.replace(
            phase, steps=chance.choice([1, 3, 4, 5, 6]), interlude=chance.choice(INTERLUDES), **changes
        )
        phases.append(phase)
    return Script(program, entry, phases)


class Player:
    """Plays a script, and collects all that a user could see."""

    def __init__(self, script, wrap, device, delay):
        torch.manual_seed(0)
        HOST.update(scale=1.0, effects=0)
        self.modules = [PROGRAMS[script.program]().to(device, torch.float64) for _ in range(2)]
        self.functions = [wrap(module) for module in self.modules]
        self.samples = iter(torch.randn(200, MOST_ROWS, WIDTH, dtype=torch.float64, device=device))
        self.buffers = torch.zeros(3, MOST_ROWS * WIDTH + 1, dtype=torch.float64, device=device)
        self.device, self.delay, self.on_gpu = device, delay, device == "cuda"
        self.side, self.reader = (torch.cuda.Stream() if self.on_gpu else None for _ in range(2))
        self.seen, self.own_graphs, self.last_result, self.calls = [], [], None, 0
        self.last_delayed = None
        for self.number, phase in enumerate(script.phases):
            getattr(self, phase.interlude.replace(" ", "_"))(phase)
            self.play(phase)
        for module in self.modules:
            self.see("the final state", *module.state_dict().values())
        self.see("effects", torch.tensor(HOST["effects"], device=device))

    def see(self, what, *tensors):
        """Keeps the tensors themselves, so that a later write to one shows."""
        self.seen += [(f"phase {self.number}: {what} {i}", each.detach()) for i, each in enumerate(tensors)]

    def play(self, phase):
        def steps():
            for _ in range(phase.steps):
                with MODES[phase.mode]():
                    self.step(phase)

        if phase.place == "thread":
            with ThreadPoolExecutor(1) as thread:
                thread.submit(steps).result()
        else:
            with self.on_side_stream() if phase.place == "side stream" and self.on_gpu else nullcontext():
                steps()

    @contextmanager
    def on_side_stream(self):
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            yield
        torch.cuda.current_stream().wait_stream(self.side)

    def step(self, phase):
        module, loss = self.modules[phase.subject], 0
        for _ in range(phase.forwards):
            x = self.argument(phase)
            with self.hooks(phase.saved):
                results = self.functions[phase.subject](x)
            self.see("argument", x.clone())
            self.see("result", *results)
            self.last_result = results[0].detach()
            loss = loss + results[0].sin().sum()
        if phase.mode == "training":
            for later in reversed(range(phase.backwards)):
                loss.backward(retain_graph=bool(later))
            self.use_gradients(phase, [each for each in module.parameters() if each.grad is not None])

    def argument(self, phase):
        self.calls += 1
        x, last = next(self.samples)[: phase.rows], self.last_result
        if phase.argument == "last result" and last is not None and last.shape == x.shape:
            return last.tanh() if phase.mode != "no_grad" or last.is_inference() else last
        if phase.argument in ("new", "last result") or (phase.mode == "training" and phase.forwards > 1):
            return x.clone()
        buffer = self.buffers[self.calls % 3 if phase.argument == "ring" else 0]
        start = int(phase.argument == "misaligned")
        return buffer[start : start + x.numel()].view_as(x).copy_(x)

    def hooks(self, saved):
        if saved == "on the CPU":
            return save_on_cpu()
        if saved == "transposed":
            return saved_tensors_hooks(lambda x: x.mT.contiguous().mT if x.ndim == 2 else x, lambda x: x)
        if saved == "read on a side stream" and self.on_gpu:
            return saved_tensors_hooks(self.offload, self.fetch)
        return nullcontext()

    def read_late(self, tensors):
        self.reader.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.reader):
            if self.delay and self.last_delayed != self.calls:
                torch.cuda._sleep(self.delay)
                self.last_delayed = self.calls
            copies = [each.clone() for each in tensors]
        for each in tensors:
            each.record_stream(self.reader)
        return copies

    def offload(self, activation):
        return self.read_late([activation.detach()])[0]

    def fetch(self, copy):
        torch.cuda.current_stream().wait_stream(self.reader)
        copy.record_stream(torch.cuda.current_stream())
        return copy

    @torch.no_grad()
    def use_gradients(self, phase, parameters):
        for i, each in enumerate(parameters):
            each.grad.mul_(1 - i / 100)  # As clipping does. It shows two that share memory.
            each.sub_(each.grad.tanh(), alpha=0.01)
        gradients = [each.grad for each in parameters]
        if phase.gradients == "read on a side stream" and self.on_gpu:
            self.see("gradient", *self.read_late(gradients))
        else:
            self.see("gradient", *(gradients if phase.gradients == "kept" else map(torch.clone, gradients)))
        if phase.gradients != "accumulated":
            self.modules[phase.subject].zero_grad(set_to_none=phase.gradients != "zeroed")

    # Interludes

    def nothing(self, phase):
        pass

    def move_parameters(self, phase):
        for each in self.modules[phase.subject].parameters():
            old, each.data = each.data, each.data.clone()
            old.fill_(torch.nan)

    def seed(self, phase):
        self.see("random numbers", torch.rand(4, device=self.device))
        torch.manual_seed(self.calls)

    def change_host(self, phase):
        HOST["scale"] += 0.25

    def free_workspaces(self, phase):
        """As Inductor does when it records. The memory then goes to others."""
        if self.on_gpu:
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
            self.see("bystander", *(torch.zeros(4 << 20, dtype=torch.int64, device="cuda") for _ in range(2)))

    def own_graph(self, phase):
        """The user records random numbers, and replays all such graphs so far."""
        if not self.on_gpu:
            return
        graph = torch.cuda.CUDAGraph()
        with self.on_side_stream():
            graph.capture_begin()
            self.own_graphs.append((graph, torch.rand(8, device="cuda")))
            graph.capture_end()
        for graph, numbers in self.own_graphs:
            graph.replay()
            self.see("recorded random numbers", numbers.clone())


def compiler(entry, **options):
    if entry == "jit":
        return lambda module: warpweld.jit(module, options=options)
    return torch.compile(backend="warpweld", dynamic=entry == "dynamic", options=options or None)


def first_difference(got, want):
    if [(name, each.shape) for name, each in got] != [(name, each.shape) for name, each in want]:
        return "the two saw different things"
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    pairs = zip(got, want, strict=True)
    agree = torch.stack(
        [torch.isclose(a, b, rtol=1e-6, atol=1e-8).all() for (_, a), (_, b) in pairs]
    ).tolist()
    return None if all(agree) else f"{got[agree.index(False)][0]} differs"


def judge(script, device):
    """How often a graph was replayed, and what went wrong."""
    program = PROGRAMS[script.program]
    torch.compiler.reset()
    # Kernels draw other random numbers than eager, and a replay draws those of a plain run.
    want = Player(script, compiler(script.entry) if program.is_random else lambda module: module, device, 0)
    torch.compiler.reset()
    errors.notify_once.cache_clear()
    graphs = torch.cuda.CUDAGraph if device == "cuda" else rehearsal.Graph
    replays, replay = [], graphs.replay
    with (
        nullcontext() if device == "cuda" else rehearsal.rehearsing(),
        mock.patch.object(graphs, "replay", lambda graph: replays.append(replay(graph))),
        warnings.catch_warnings(record=True) as notices,
    ):
        warnings.simplefilter("always", warpweld.Notice)
        warnings.simplefilter("error", warpweld.FaultWarning)
        got = Player(script, compiler(script.entry, cudagraphs=True), device, DELAY)
    refusals = [str(each.message) for each in notices if "without CUDA graphs" in str(each.message)]
    problem = first_difference(got.seen, want.seen) or (program.is_recorded and refusals and refusals[0])
    return len(replays) - sum(range(len(got.own_graphs) + 1)), problem or None


def cases(options):
    return options.only or [str(options.seed + i) for i in range(options.count or 300)]


def run(name, options):
    script = draw(random.Random(name))
    try:
        replays, problem = judge(script, options.device)
    except Exception as error:
        replays, problem = 0, describe(error)
    outcome = "failed" if problem else "right in kernels"
    counts = Counter({outcome: 1, "cases with replays": int(replays > 0), "replays": replays})
    return counts, [f"{problem}\n{script}"] if problem else []
