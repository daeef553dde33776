"""Products of FP8, and the grouped products of a mixture of experts."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.products import weight
from benchmarks.workload import Tensors, Workload

CHOSEN = 8  # Experts of each token.


def fp8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    axes = (0, 1) if x.is_cpu else 1  # For a dry run: there, eager takes one scale for all rows.
    scale = x.abs().amax(axes, keepdim=True).float() / 448
    return (x / scale).to(torch.float8_e4m3fn), scale


def fp8_linear(x: Tensor, w: Tensor, w_scale: Tensor) -> Tensor:
    codes, scale = fp8_rows(x)
    return torch._scaled_mm(codes, w.t(), scale, w_scale.t(), out_dtype=torch.bfloat16)


def fp8_gated(x: Tensor, gate: Tensor, gate_scale: Tensor, up: Tensor, up_scale: Tensor) -> Tensor:
    return F.silu(fp8_linear(x, gate, gate_scale)) * fp8_linear(x, up, up_scale)


def sorted_experts(x: Tensor, gate_up: Tensor, down: Tensor, ends: Tensor) -> Tensor:
    gate, up = torch._grouped_mm(x, gate_up.mT, ends).chunk(2, -1)
    return torch._grouped_mm(F.silu(gate) * up, down.mT, ends)


def experts(x: Tensor, gate_up: Tensor, down: Tensor, logits: Tensor) -> Tensor:
    shares, chosen = logits.float().softmax(-1).topk(CHOSEN)
    expert, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(expert, torch.arange(len(down), device=x.device), right=True).int()
    y = sorted_experts(x[order // CHOSEN], gate_up, down, ends) * shares.flatten()[order, None].to(x.dtype)
    return torch.empty_like(y).index_copy(0, order, y).view(len(x), CHOSEN, -1).sum(1)


def expert_inputs(new: Tensors, tokens: int) -> tuple[Tensor, ...]:
    gate_up = torch.cat([new(64, 768, 2048), new(64, 768, 2048)], 1) / 2048**0.5
    return new(tokens, 2048), gate_up, new(64, 2048, 768) / 768**0.5, new(tokens, 64, dtype=torch.float32)


def fp8_weights(new: Tensors, outputs: int, count: int) -> list[Tensor]:
    return [each for _ in range(count) for each in fp8_rows(weight(new, outputs, 4096))]


W = functools.partial(Workload, widens=False)
EXPERT_FLOPS = 6 * 8192 * CHOSEN * 2048 * 768

# fmt: off
SPECIAL_PRODUCTS = [
    W("fp8_linear", "fp8", fp8_linear, lambda new: (new(8192, 4096), *fp8_weights(new, 4096, 1)), flops=2 * 8192 * 4096**2),
    W("fp8_gated", "fp8", fp8_gated, lambda new: (new(4096, 4096), *fp8_weights(new, 14336, 2)), flops=4 * 4096**2 * 14336),
    W("experts", "experts", experts, lambda new: expert_inputs(new, 8192), flops=EXPERT_FLOPS),
    W("experts_train", "experts", experts, lambda new: expert_inputs(new, 8192), flops=3 * EXPERT_FLOPS, train=True),
    W("experts_16_tokens", "experts", experts, lambda new: expert_inputs(new, 16)),
]
# fmt: on
