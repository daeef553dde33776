"""Times saved models on the GPU: the first result in a new process, and a call without CUDA graphs.

    python -m benchmarks.saved --against aoti compile

The first result counts from the path of the file, after importing PyTorch and creating the CUDA context. It includes
copying the weights, so a plain copy of the file to the GPU is timed too. `compile` is the model under `torch.compile`.
"""

import argparse
import multiprocessing
import os
import runpy
import statistics
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import warpweld

Example = tuple[nn.Module, tuple[Tensor, ...]]


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Any:
        return self.model(tokens).logits


def bert(is_small: bool) -> Example:
    import transformers as hf

    small = {"vocab_size": 64, "hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 64}
    config = hf.BertConfig(**small, num_hidden_layers=1) if is_small else hf.BertConfig()
    return Logits(hf.BertForMaskedLM(config).bfloat16()), (torch.randint(64, (1, 16 if is_small else 128)),)


def llama_1b_decode(is_small: bool) -> Example:
    import transformers as hf

    width, layers, vocabulary = (256, 1, 64) if is_small else (2048, 16, 128256)
    config = hf.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width if is_small else 4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 256,
        tie_word_embeddings=True,
    )
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/cpp/save_language_model.py"))
    model = example["NextToken"](hf.LlamaForCausalLM(config).bfloat16(), capacity=16 if is_small else 1024)
    return model, (torch.tensor([7]), torch.tensor([9]))


MODELS: dict[str, Callable[[bool], Example]] = {"bert": bert, "llama_1b_decode": llama_1b_decode}


def timed(work: Callable[[], Any], calls: int = 1) -> tuple[float, Any]:
    began = time.perf_counter()
    for _ in range(calls):
        result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / calls, result


def call_time(model: Callable[..., Any], inputs: tuple[Tensor, ...]) -> str:
    calls = [timed(lambda: model(*inputs), 100)[0] for _ in range(5 if inputs[0].is_cuda else 0)]
    return f"{1e3 * statistics.median(calls):9.3f}" if calls else f"{'':9}"


def measure(path: str, inputs: tuple[Tensor, ...], device: str) -> tuple[str, Tensor]:
    """In a process of its own."""
    inputs = tuple(each.to(device) for each in inputs)
    is_ours = path.endswith(".ww")
    load_s, model = timed(
        lambda: warpweld.load(path, device=device) if is_ours else torch._inductor.aoti_load_package(path)
    )
    first_s, result = timed(lambda: model(*inputs))
    result, call = result.float().cpu(), call_time(model, inputs)
    copy_s, _ = timed(lambda: torch.from_file(path, size=os.path.getsize(path), dtype=torch.uint8).to(device))
    return f"{load_s:8.2f}{copy_s:8.2f}{load_s + first_s:16.2f}{call}{warpweld.stats().compiles:10}", result


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--against", nargs="+", default=[], choices=["aoti", "compile"])
    parser.add_argument("--dry-run", action="store_true", help="check small versions in the emulator")
    options = parser.parse_args()
    device, status = "cpu" if options.dry_run else "cuda", 0

    print(f"{'':28}  load s  copy s  first result s  call ms  compiles  error")
    for name in options.only:
        torch.manual_seed(0)
        with torch.device(device):
            model, inputs = MODELS[name](options.dry_run)
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            program = torch.export.export(model.eval(), inputs)
            paths = {"warpweld": f"{folder}/model.ww"}
            warpweld.save(program, paths["warpweld"], options={"strict": True})
            if "aoti" in options.against:
                try:
                    # It needs the cache as buffers, and only a strict export sees that it is.
                    paths["aoti"] = torch._inductor.aoti_compile_and_package(
                        torch.export.export(model, inputs, strict=True), package_path=f"{folder}/model.pt2"
                    )
                except RuntimeError as refusal:
                    print(f"{name:18}{'aoti':10}fails: {textwrap.shorten(str(refusal), 200)}", flush=True)
            wanted = model(*inputs).float().cpu()
            os.environ["WARPWELD_CACHE_DIR"] = f"{folder}/cache"  # An empty one, for the new processes.
            for contender, path in paths.items():
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    figures, result = process.submit(
                        measure, path, tuple(x.cpu() for x in inputs), device
                    ).result()
                error = ((result - wanted).norm() / wanted.norm()).item()
                status |= not error < 0.05
                print(f"{name:18}{contender:10}{figures}  {error:.1g}", flush=True)
            if "compile" in options.against:
                compiled = torch.compile(model, backend="warpweld")
                compiled(*inputs)
                print(f"{name:18}{'compile':42}{call_time(compiled, inputs)}", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
