"""Times the decoding of Llama models with random weights and a static cache, on the GPU. It needs transformers.

    python -m benchmarks.decoding --against eager inductor inductor-graphs

A step is one call of the model with one new token for each sequence, by the wall clock. Its floor is the weights that
it reads and the filled part of the cache, over the copy bandwidth of the same run. A mixture of experts has a second,
lower one: the weights of the chosen experts, and nothing else. `generate` serves ten requests of different lengths, and
its rate is that of the last eight. Each contender has a process of its own for each case.

Logits are compared with those of float32, over 200 tokens for `generate`, and may be a quarter further off than eager's.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import warpweld
from benchmarks.worker import CallFailed, Worker
from warpweld import compat, timing

Row = dict[str, Any]

COMPILERS = {
    "warpweld": {"backend": "warpweld", "mode": "default"},
    "warpweld-graphs": {"backend": "warpweld", "mode": "reduce-overhead"},
    "inductor": {"backend": "inductor", "mode": "default"},
    "inductor-graphs": {"backend": "inductor", "mode": "reduce-overhead"},
}

GROUP = 128  # The weights that share a scale.
WARMUPS = 4
LARGEST_ERROR = 5e-2  # Where eager's own is not known.
CHECKED_TOKENS = 200

# The lengths of each request's prompt and of its answer.
REQUESTS = (
    (24, 64), (180, 96), (7, 128), (333, 48), (64, 200), (512, 32), (41, 150), (97, 77), (256, 256), (13, 111)
)  # fmt: skip


@dataclass(frozen=True)
class Llama:
    layers: int
    width: int
    hidden: int
    is_tied: bool
    heads: int = 32
    key_heads: int = 8
    words: int = 128256
    experts: int = 0  # If any, it is an OLMoE, which gives each token to an eighth of them.


LLAMA_1B = Llama(16, 2048, 8192, is_tied=True)
LLAMA_8B = Llama(32, 4096, 14336, is_tied=False)
OLMOE = Llama(4, 2048, 1024, is_tied=False, heads=16, key_heads=16, words=50304, experts=64)
TINY = Llama(1, GROUP, GROUP, is_tied=True, heads=4, key_heads=2, words=96)


@dataclass(frozen=True)
class Case:
    llama: Llama
    batch: int = 1
    room: int = 1024  # In the cache, for each sequence.
    filled: int = 512
    weights: Literal["bfloat16", "int4", "torchao"] = "bfloat16"
    requests: tuple[tuple[int, int], ...] = ()  # With none, single steps are timed.

    def small(self) -> "Case":
        requests = tuple((2 + prompt // 20, 3 + answer % 3) for prompt, answer in self.requests)
        llama = dataclasses.replace(TINY, experts=min(self.llama.experts, 16))
        return dataclasses.replace(
            self, llama=llama, batch=min(self.batch, 2), room=32, filled=8, requests=requests
        )


CASES = {
    "llama_1b": Case(LLAMA_1B),
    "llama_1b_batch_32": Case(LLAMA_1B, batch=32, room=2048),
    "llama_8b": Case(LLAMA_8B),
    "llama_8b_int4": Case(LLAMA_8B, weights="int4"),
    "llama_1b_torchao_int4": Case(LLAMA_1B, weights="torchao"),
    "olmoe_batch_16": Case(OLMOE, batch=16),
    "generate_1b": Case(LLAMA_1B, requests=REQUESTS),
}


class Int4Linear(nn.Module):
    """Two random weights to a byte, as large as those that it replaces."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        rows, columns = linear.weight.shape
        low, high = torch.randint(1, 16, (2, rows, columns // 2), dtype=torch.uint8)  # Centred on 8.
        self.packed = nn.Buffer(low | high << 4)
        self.scales = nn.Buffer(linear.weight.detach().unflatten(1, (-1, GROUP)).std(2, keepdim=True) / 4.3)

    def forward(self, x: Tensor) -> Tensor:
        levels = torch.stack((self.packed & 15, self.packed >> 4), -1).flatten(1).to(x.dtype) - 8
        return F.linear(x, (levels.unflatten(1, (-1, GROUP)) * self.scales).flatten(1))


def build(case: Case) -> Any:
    llama = case.llama
    mixture = functools.partial(
        hf.OlmoeConfig, num_experts=llama.experts, num_experts_per_tok=llama.experts // 8
    )
    config = (mixture if llama.experts else hf.LlamaConfig)(
        num_hidden_layers=llama.layers,
        hidden_size=llama.width,
        intermediate_size=llama.hidden,
        num_attention_heads=llama.heads,
        num_key_value_heads=llama.key_heads,
        vocab_size=llama.words,
        tie_word_embeddings=llama.is_tied,
        eos_token_id=None,
    )
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    layers = model.model.layers
    for name, module in list(layers.named_modules()):
        if case.weights == "int4" and isinstance(module, nn.Linear):
            layers.set_submodule(name, Int4Linear(module))
    if case.weights == "torchao":
        quantise_with_torchao(layers, model.device)
    return model


def quantise_with_torchao(layers: nn.Module, device: torch.device) -> None:
    """Its int4 needs a GPU, so a dry run takes its int8."""
    from torchao import quantization as ao

    int4 = ao.Int4WeightOnlyConfig(GROUP, set_inductor_config=False, int4_packing_format="tile_packed_to_4d")
    ao.quantize_(layers, int4 if device.type == "cuda" else ao.Int8WeightOnlyConfig())


class WidenedWeights(TorchFunctionMode):
    """One at a time, so that a large model needs no copy. torchao's stay as they are."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and type(args[1]) is nn.Parameter:
            args = args[0], args[1].float(), *args[2:]
        return func(*args, **(kwargs or {}))


def errors(model: Any, tokens: Tensor, logits: Tensor) -> Row:
    """Of the last logits of a sequence, and of eager's."""
    predict = functools.partial(model, use_cache=False, logits_to_keep=len(logits))
    eager = predict(input_ids=tokens[None]).logits[0]
    with WidenedWeights():
        exact = predict(inputs_embeds=model.get_input_embeddings()(tokens[None]).float()).logits[0]
    error, eager_error = (((each - exact).norm() / exact.norm()).item() for each in (logits, eager))
    return {"error": error, "eager_error": eager_error}


def least_bytes(case: Case, model: Any) -> int:
    """Of an embedding that is not also the head, a step reads next to nothing."""
    llama = case.llama
    weights: int = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    unread: int = 0 if llama.is_tied else model.get_input_embeddings().weight.nbytes
    cached = 2 * llama.layers * case.batch * case.filled * llama.key_heads * llama.width // llama.heads
    return weights - unread + cached * torch.bfloat16.itemsize


def bytes_of_idle_experts(model: Any, work: Callable[[], object]) -> int:
    """Of those that no token chooses, summed over the steps of the work."""
    idle: list[int] = []

    def count(experts: nn.Module, args: tuple[Tensor, ...]) -> None:
        chosen = len(args[1].unique())
        idle.extend((len(each) - chosen) * each[0].nbytes for each in experts.parameters())

    with contextlib.ExitStack() as hooks:
        for layer in model.model.layers:
            hooks.enter_context(layer.mlp.experts.register_forward_pre_hook(count))
        work()
    return sum(idle)


def seconds(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def time_steps(case: Case, model: Any, contender: str, steps: int) -> Row:
    cache = hf.StaticCache(model.config, max_cache_len=case.room)
    tokens = torch.randint(case.llama.words, (case.batch, case.filled + 1), device=model.device)
    prompt, token = tokens[:, :-1], tokens[:, -1:].contiguous()
    model(input_ids=prompt, past_key_values=cache, logits_to_keep=1)
    compiled = torch.compile(model, **COMPILERS[contender]) if contender in COMPILERS else model  # type: ignore[call-overload]

    def decode(call: Any, count: int) -> Tensor:
        """From the same place in the cache each time."""
        for layer in cache.layers:
            layer.cumulative_length.fill_(case.filled)
        for _ in range(count):
            torch.compiler.cudagraph_mark_step_begin()
            logits: Tensor = call(input_ids=token, past_key_values=cache).logits
        return logits

    first_call = seconds(lambda: decode(compiled, 1))
    row = errors(
        model, torch.cat((prompt[-1], token[-1].expand(WARMUPS))), decode(compiled, WARMUPS)[-1].clone()
    )
    step = statistics.median(seconds(lambda: decode(compiled, steps)) for _ in range(5)) / steps
    idle = bytes_of_idle_experts(model, lambda: decode(model, steps)) / steps if case.llama.experts else 0
    return row | {"first_call_s": first_call, "ms": 1e3 * step, "idle_bytes": idle}


def time_requests(case: Case, model: Any, contender: str, checked_tokens: int) -> Row:
    settings: Row = {"disable_compile": True}
    if contender in COMPILERS:
        settings = {"compile_config": hf.CompileConfig(**COMPILERS[contender])}
        settings["compile_config"]._compile_all_devices = True
    generate = functools.partial(model.generate, cache_implementation="static", do_sample=False, **settings)
    times, compiles = [], []
    for prompt, answer in case.requests:
        tokens = torch.randint(case.llama.words, (1, prompt), device=model.device)
        times.append(seconds(functools.partial(generate, tokens, max_new_tokens=answer)))
        compiles.append(compat.count_graphs() + warpweld.stats().compiles)
    checked = generate(
        tokens, max_new_tokens=checked_tokens, output_logits=True, return_dict_in_generate=True
    )
    return errors(model, checked.sequences[0, :-1], torch.cat(checked.logits)) | {
        "first_call_s": times[0],
        "tokens_per_s": sum(answer for _, answer in case.requests[2:]) / sum(times[2:]),
        "late_compiles": compiles[-1] - compiles[1],  # Graphs, and warpweld's kernels.
    }


def copy_bandwidth() -> float:
    with torch.cuda.stream(torch.cuda.Stream()):  # The default stream cannot be captured.
        return timing.copy_bytes_per_microsecond()


@torch.no_grad()
def measure(name: str, contender: str, dry_run: bool) -> Row:
    case, before = CASES[name].small() if dry_run else CASES[name], warpweld.stats()
    torch.compiler.reset()
    torch.manual_seed(0)
    bandwidth = float("inf") if dry_run else copy_bandwidth()
    with torch.device("cpu" if dry_run else "cuda"):
        model = build(case)
    if case.requests:
        row = time_requests(case, model, contender, checked_tokens=3 if dry_run else CHECKED_TOKENS)
    else:
        row = time_steps(case, model, contender, steps=1 if dry_run else 20)
        if case.weights != "torchao":  # Whose tensors do not tell their sizes.
            row["floor_ms"] = (least_bytes(case, model) - row["idle_bytes"]) / bandwidth / 1e3
        if case.llama.experts:
            weights = (each.nbytes for layer in model.model.layers for each in layer.mlp.experts.parameters())
            row["experts_floor_ms"] = (sum(weights) - row["idle_bytes"]) / bandwidth / 1e3
    after = warpweld.stats()
    return row | {
        "launches": after.launches - before.launches,
        "fallbacks": after.fallbacks - before.fallbacks,
    }


def set_up(dry_run: bool) -> None:
    if dry_run:
        os.environ["WARPWELD_DEVICE"] = "emulator"


def describe(row: Row, dry_run: bool) -> str:
    if "failed" in row:
        return str(row["failed"])
    if dry_run:
        return f"{row['launches']} launches, {row['fallbacks']} fallbacks"
    if "ms" not in row:
        speed = (
            f"{row['tokens_per_s']:.0f} tokens/s, {row['late_compiles']} compiles after the second request"
        )
    elif "floor_ms" in row:
        speed = f"{row['ms']:.3f} ms, {row['floor_ms'] / row['ms']:.2f} of the floor"
        if "experts_floor_ms" in row:
            speed += f", {row['experts_floor_ms'] / row['ms']:.2f} of that of the chosen experts alone"
    else:
        speed = f"{row['ms']:.3f} ms"
    return (
        f"{speed}; error {row['error']:.3f}, eager's {row['eager_error']:.3f}; "
        f"first call {row['first_call_s']:.1f} s; {row['fallbacks']} fallbacks"
    )


def parse_options(about: str | None, cases: list[str], peers: list[str], out: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--only", nargs="+", default=cases, choices=cases)
    add("--against", nargs="+", default=[], choices=peers)
    add("--timeout", type=float, default=900, help="seconds after which a case counts as hung")
    add("--out", default=out)
    add("--dry-run", action="store_true", help="check tiny versions in the emulator, and time nothing")
    options = parser.parse_args()
    if not options.dry_run and not torch.cuda.is_available():
        parser.error("there is no GPU. --dry-run needs none")
    return options


def run_rows(
    rows: list[Row],
    measure: Callable[[str, str, bool], Row],
    describe: Callable[[Row, bool], str],
    options: argparse.Namespace,
) -> int:
    """Measures, prints and writes each. Returns the exit status."""
    worker = Worker(functools.partial(set_up, options.dry_run))
    with open(options.out, "w") as out:
        for row in rows:
            try:
                row |= worker.call(options.timeout, measure, row["name"], row["contender"], options.dry_run)
            except CallFailed as reason:
                row["failed"] = str(reason)
            if not row.get("error", 0) <= (
                1.25 * row["eager_error"] if "eager_error" in row else LARGEST_ERROR
            ):
                row["failed"] = f"wrong by {row['error']:.0e}"
            if not options.dry_run:
                worker.stop()
            print(f"{row['name']:24}{row['contender']:18}{describe(row, options.dry_run)}", flush=True)
            print(json.dumps(row), file=out, flush=True)
    worker.stop()
    return 1 if any("failed" in row for row in rows) else 0


def main() -> int:
    options = parse_options(
        __doc__, list(CASES), ["eager", "warpweld", "inductor", "inductor-graphs"], "decoding.jsonl"
    )
    rows = [
        {"name": name, "contender": c} for name in options.only for c in ("warpweld-graphs", *options.against)
    ]
    return run_rows(rows, measure, describe, options)


if __name__ == "__main__":
    sys.exit(main())
