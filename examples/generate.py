"""Generates text from a pretrained language model, with a static cache and sampling. It needs transformers.

    python examples/generate.py "The tide came in" --model distilbert/distilgpt2 --tokens 64

The first request compiles the decoding step, and later ones reuse it. Without a GPU the kernels run in the emulator.
"""

import argparse
import os
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

import warpweld


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompt", nargs="?", default="The tide came in, and")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate for each request")
    parser.add_argument("--requests", type=int, default=3)
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token")
    parser.add_argument("--top-p", type=float, default=0.95)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not options.prompt or options.tokens < 2 or options.temperature < 0 or not 0 < options.top_p <= 1:
        parser.error("it takes a prompt, 2 tokens or more, a temperature from 0 up, and a top-p in (0, 1]")
    return options


def main() -> None:
    options = parse_options()
    compile_config = CompileConfig(backend="warpweld")  # Its mode is "reduce-overhead": CUDA graphs.
    if torch.cuda.is_available():
        device, dtype, place = "cuda", torch.bfloat16, torch.cuda.get_device_name()
    else:
        device, dtype, place = "cpu", torch.float32, "the emulator"
        os.environ["WARPWELD_DEVICE"] = "emulator"
        compile_config._compile_all_devices = True  # transformers compiles nothing for a CPU otherwise.

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    inputs = tokenizer(options.prompt, return_tensors="pt").to(device)
    sampling = {"temperature": options.temperature, "top_p": options.top_p} if options.temperature else {}

    torch.manual_seed(options.seed)
    for request in range(1, options.requests + 1):
        began, before = time.perf_counter(), warpweld.stats()
        (tokens,) = model.generate(
            **inputs,
            cache_implementation="static",
            compile_config=compile_config,
            max_new_tokens=options.tokens,
            pad_token_id=tokenizer.eos_token_id,
            do_sample=bool(sampling),
            **sampling,
        ).tolist()
        seconds, after = time.perf_counter() - began, warpweld.stats()
        count = len(tokens) - inputs["input_ids"].shape[1]
        print(tokenizer.decode(tokens, skip_special_tokens=True))
        print(
            f"[request {request}: {count} tokens, {count / seconds:.1f} tokens/s on {place}; "
            f"{after.launches - before.launches} launches, {after.compiles - before.compiles} kernels compiled]\n"
        )


if __name__ == "__main__":
    main()
