"""The products of decoding, which are bound by reading their weights. Those come first among the arguments."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.products import gated_mlp, weight
from benchmarks.workload import Tensors, Workload

WIDTH, HIDDEN = 4096, 14336
GROUP = 128  # The weights that share a scale.


def int8_linear(w: Tensor, scale: Tensor, x: Tensor) -> Tensor:
    return F.linear(x, w.to(x.dtype)) * scale


def int4_linear(packed: Tensor, scale: Tensor, x: Tensor) -> Tensor:
    w = torch.stack((packed & 15, packed >> 4), -1).flatten(1).to(x.dtype) - 8
    return F.linear(x, (w.unflatten(1, (scale.shape[1], -1)) * scale[..., None]).flatten(1))


def workloads(rows: int) -> Iterator[Workload]:
    def linear_inputs(new: Tensors) -> tuple[Tensor, ...]:
        return weight(new, WIDTH, WIDTH), new(rows, WIDTH), new(rows, WIDTH)

    def mlp_inputs(new: Tensors) -> tuple[Tensor, ...]:
        return (
            weight(new, HIDDEN, WIDTH),
            weight(new, HIDDEN, WIDTH),
            weight(new, WIDTH, HIDDEN),
            new(rows, WIDTH),
        )

    def int8_inputs(new: Tensors) -> tuple[Tensor, ...]:
        codes = torch.randint(
            -127, 128, (new.size(2 * HIDDEN), new.size(WIDTH)), dtype=torch.int8, device=new.device
        )
        return codes, new(2 * HIDDEN) / 4096, new(rows, WIDTH)

    def int4_inputs(new: Tensors) -> tuple[Tensor, ...]:
        codes = torch.randint(
            256, (new.size(2 * HIDDEN), new.size(WIDTH) // 2), dtype=torch.uint8, device=new.device
        )
        return codes, new(2 * HIDDEN, WIDTH // GROUP) / 256, new(rows, WIDTH)

    yield Workload(f"linear_{rows}_rows", "decoding", lambda w, x, r: r + F.linear(x, w), linear_inputs, 1)
    yield Workload(
        f"gated_mlp_{rows}_rows", "decoding", lambda g, u, d, x: gated_mlp(x, g, u, d), mlp_inputs, 3
    )
    yield Workload(f"int8_linear_{rows}_rows", "quantised", int8_linear, int8_inputs, 1)
    yield Workload(f"int4_linear_{rows}_rows", "quantised", int4_linear, int4_inputs, 1 + 1 / 32)


FEW_ROWS = [workload for rows in (1, 16, 64) for workload in workloads(rows)]
