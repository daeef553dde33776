"""Saves a language model of `transformers`, with its cache, for generate.cpp.

python save_language_model.py distilbert/distilgpt2 model.ww
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import warpweld


class NextToken(torch.nn.Module):
    """From tokens and their positions to the scores of the token that follows. It remembers earlier positions."""

    def __init__(self, model: Any, capacity: int) -> None:
        super().__init__()
        model.generation_config.update(use_cache=True, cache_implementation="static")
        self.cached = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=capacity)

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.cached(input_ids=tokens[None], cache_position=positions)
        return logits[0, -1].float()


def save(model: Any, path: Path, capacity: int, prompt_length: int, arch: str | None = None) -> None:
    """With the kernels for a prompt of about this length, and for one token."""

    def arguments(count: int) -> tuple[torch.Tensor, torch.Tensor]:
        positions = torch.arange(count, device=model.device)
        return torch.zeros_like(positions), positions

    length = {0: torch.export.Dim("length", min=1, max=capacity - 1)}
    with torch.no_grad():
        program = torch.export.export(
            NextToken(model.eval(), capacity),
            arguments(max(prompt_length, 2)),
            dynamic_shapes=(length, length),
        )
    warpweld.save(program, path, arch=arch, options={"strict": True}, examples=[(arguments(1), {})])


def main() -> None:
    parser = argparse.ArgumentParser(description="Saves a language model for generate.cpp.")
    parser.add_argument("model", help="its name on the hub, or its folder")
    parser.add_argument("path", type=Path)
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--capacity", type=int, default=256, help="of the cache, in tokens")
    parser.add_argument("--arch")
    given = parser.parse_args()

    prompt = transformers.AutoTokenizer.from_pretrained(given.model).encode(given.prompt)
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model)
    save(model, given.path, given.capacity, len(prompt), given.arch)
    print(*prompt)


if __name__ == "__main__":
    main()
