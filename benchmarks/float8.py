"""How accurate FP8 is beside eager's. It needs transformers and torchao.

    python -m benchmarks.float8

First the errors of products with K = 16,384 against float64. Then a small GPT learns, under torchao's float8 recipe, a
language in which each token has four possible successors: once in eager and once compiled, from the same start.
"""

import argparse
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from benchmarks.networks import in_float8

E4M3 = torch.float8_e4m3fn
SUCCESSORS = 4
WINDOW = 20  # The steps whose losses are averaged.

Product = tuple[str, Callable[..., Tensor], tuple[Tensor, ...], Tensor]

generated = functools.partial(torch.compile, backend="warpweld", options={"matmul": "generated"})


def products(size: int, depth: int, device: str) -> Iterator[Product]:
    """Each with its name, arguments and true value. Where all terms are positive, errors of truncation add up."""
    for signs, signed in (("any sign", Tensor.clone), ("positive", Tensor.abs)):
        a, b = (signed(torch.randn(size, depth, device=device)).to(E4M3) for _ in range(2))
        sums = a.double() @ b.double().t()
        recipes = {"tensor": (torch.rand((), device=device), torch.rand((), device=device))}
        if device == "cuda":  # On a CPU, eager has no others.
            recipes["row"] = torch.rand(size, 1, device=device), torch.rand(1, size, device=device)
        for recipe, (of_a, of_b) in recipes.items():
            for dtype in (torch.bfloat16, torch.float32):
                product = functools.partial(torch._scaled_mm, out_dtype=dtype)
                yield (
                    f"FP8 by {recipe} to {dtype}, {signs}",
                    product,
                    (a, b.t(), of_a, of_b),
                    sums * of_a * of_b,
                )
        rows, weights = a.bfloat16(), b.bfloat16().expand(2, -1, -1).contiguous()
        ends = torch.tensor([size // 2, size], dtype=torch.int32, device=device)
        yield f"groups, {signs}", torch._grouped_mm, (rows, weights.mT, ends), sums
        if device == "cuda":
            yield from _with_many_scales(a, b, ends, signs)


def _with_many_scales(a: Tensor, b: Tensor, ends: Tensor, signs: str) -> Iterator[Product]:
    (size, depth), block = a.shape, 128
    of_rows, of_groups = torch.rand(size, device=a.device), torch.rand(size, device=a.device).repeat(2, 1)
    truth = a.double() @ b.double().t() * of_rows[:, None] * of_groups[0]
    args = a, torch.stack((b, b)).mT, of_rows, of_groups, ends
    product = functools.partial(torch._scaled_grouped_mm, out_dtype=torch.bfloat16)
    yield f"FP8 in groups, {signs}", product, args, truth

    of_a = torch.rand(depth // block, size, device=a.device).t()
    of_b = torch.rand(size // block, depth // block, device=a.device)
    scaled_b = b.double() * of_b.repeat_interleave(block, 0).repeat_interleave(block, 1)
    truth = a.double() * of_a.repeat_interleave(block, 1) @ scaled_b.t()
    product = functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16)
    yield f"FP8 by block, {signs}", product, (a, b.t(), of_a, of_b.t()), truth


def compare_errors(size: int, depth: int, device: str) -> None:
    for name, product, args, truth in products(size, depth, device):
        torch.compiler.reset()
        compiled = generated(lambda *args, fn=product: fn(*args))
        ours, eager = (((fn(*args) - truth).norm() / truth.norm()).item() for fn in (compiled, product))
        print(f"{name:48}{ours:10.2e}, eager {eager:.2e}, ratio {ours / eager:.2f}", flush=True)


def sentences(successors: Tensor, count: int, length: int) -> Tensor:
    tokens = [torch.randint(len(successors), (count,))]
    for choices in torch.randint(SUCCESSORS, (length - 1, count)):
        tokens.append(successors[tokens[-1], choices])
    return torch.stack(tokens, 1)


def losses(wrap: Callable[..., Any], steps: int, width: int, device: str) -> Tensor:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": 4 * width}
    config = hf.GPTNeoXConfig(num_hidden_layers=2, num_attention_heads=width // 32, use_cache=False, **sizes)
    model = in_float8(hf.GPTNeoXForCausalLM(config).to(device, torch.bfloat16))
    successors = torch.randint(config.vocab_size, (config.vocab_size, SUCCESSORS))
    batches = sentences(successors, steps * width // 16, width // 2).to(device).chunk(steps)
    forward, optimizer, seen = wrap(model), torch.optim.AdamW(model.parameters(), 1e-3), []
    for tokens in batches:
        loss = forward(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(loss.detach())
    return torch.stack(seen)


def compare_losses(steps: int, width: int, device: str) -> None:
    ours, eager = (losses(wrap, steps, width, device) for wrap in (generated, lambda model: model))
    for first in range(0, steps, WINDOW):
        own = slice(first, first + WINDOW)
        print(f"steps from {first:3}: loss {ours[own].mean():.4f}, eager {eager[own].mean():.4f}")
    print(f"largest difference in one step: {(ours / eager - 1).abs().max():.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dry-run", action="store_true", help="check tiny versions in the emulator")
    if parser.parse_args().dry_run:
        os.environ["WARPWELD_DEVICE"] = "emulator"
        compare_errors(32, 256, "cpu")
        compare_losses(2, 32, "cpu")
    elif torch.cuda.is_available():
        compare_errors(2048, 16384, "cuda")
        compare_losses(200, 256, "cuda")
    else:
        parser.error("there is no GPU. --dry-run needs none")


if __name__ == "__main__":
    main()
