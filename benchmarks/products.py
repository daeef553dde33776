"""Matrix products, bare and with the work that follows them in a model."""

import itertools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workload import Tensors, Workload


def weight(new: Tensors, outputs: int, inputs: int) -> Tensor:
    return new(outputs, inputs) / math.sqrt(inputs)


def linear_gelu(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.gelu(F.linear(x, w, b))


def gelu_mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return x + F.linear(linear_gelu(x, w1, b1), w2, b2)


def gated(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def gated_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return x + F.linear(gated(x, gate, up), down)


def project_and_rotate(
    x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    def rotate(t: Tensor) -> Tensor:
        low, high = t.chunk(2, -1)
        return t * cos + torch.cat((-high, low), -1) * sin

    q, k, v = (F.linear(x, w).unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2) for w in (wq, wk, wv))
    return rotate(q), rotate(k), v


def lora(x: Tensor, w: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return F.linear(x, w) + F.linear(F.linear(x, a), b) * 2.0


def linear_cross_entropy(x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, w).float(), labels)


def mlp_inputs(new: Tensors, rows: int, width: int) -> tuple[Tensor, ...]:
    hidden = 4 * width
    return new(rows, width), weight(new, hidden, width), new(hidden), weight(new, width, hidden), new(width)


def gated_inputs(new: Tensors, rows: int, width: int, hidden: int) -> tuple[Tensor, ...]:
    return (
        new(rows, width),
        weight(new, hidden, width),
        weight(new, hidden, width),
        weight(new, width, hidden),
    )


W = Workload
# fmt: off
PRODUCTS = [
    W("gemm_4096", "gemm", F.linear, lambda new: (new(4096, 4096), weight(new, 4096, 4096)), flops=2 * 4096**3),
    W("gemm_16384x768x3072", "gemm", F.linear, lambda new: (new(16384, 3072), weight(new, 768, 3072)), flops=2 * 16384 * 768 * 3072),
    W("gemm_8192x8192x2048_train", "gemm", F.linear, lambda new: (new(8192, 2048), weight(new, 8192, 2048)), flops=6 * 8192 * 8192 * 2048, train=True),
    W("linear_gelu", "epilogue", linear_gelu, lambda new: mlp_inputs(new, 16384, 768)[:3], flops=8 * 16384 * 768**2),
    W("gated", "epilogue", gated, lambda new: gated_inputs(new, 8192, 2048, 8192)[:3], flops=4 * 8192 * 2048 * 8192),
    W("project_and_rotate", "epilogue", project_and_rotate, lambda new: (new(4, 2048, 2048), weight(new, 2048, 2048), weight(new, 512, 2048), weight(new, 512, 2048), new(2048, 64), new(2048, 64)), flops=2 * 8192 * 2048 * 3072),
    W("narrow_gelu_mlp", "epilogue", gelu_mlp, lambda new: mlp_inputs(new, 200704, 96), flops=16 * 200704 * 96**2),
    W("linear_logsumexp", "epilogue", lambda x, w: F.linear(x, w).float().logsumexp(-1), lambda new: (new(8192, 512), weight(new, 32768, 512)), flops=2 * 8192 * 512 * 32768),
    W("gelu_mlp_train", "epilogue", gelu_mlp, lambda new: mlp_inputs(new, 16384, 768), flops=48 * 16384 * 768**2, train=True),
    W("gated_mlp_train", "epilogue", gated_mlp, lambda new: gated_inputs(new, 8192, 2048, 8192), flops=18 * 8192 * 2048 * 8192, train=True),
    W("lora_train", "epilogue", lora, lambda new: (new(8192, 2048), weight(new, 2048, 2048), weight(new, 16, 2048), weight(new, 2048, 16)), flops=4 * 8192 * 2048**2, train=True, frozen=(1,)),
    W("linear_cross_entropy_train", "loss", linear_cross_entropy, lambda new: (new(8192, 2048), weight(new, 128256, 2048), new.labels(8192, 128256)), flops=6 * 8192 * 2048 * 128256, train=True),
]

# M, N, K: square, tall, wide and deep ones, one wave and many, and sizes that are no multiple of 8.
SHAPES = [
    (128, 4096, 4096), (128, 768, 768), (200, 16384, 1024), (256, 1024, 16384), (512, 3072, 768), (512, 768, 3072),
    (777, 1001, 555), (1024, 1024, 1024), (1024, 64, 8192), (1500, 5120, 1280), (2048, 2048, 2048), (2048, 50257, 768),
    (2304, 768, 16384), (3000, 3001, 3002), (4096, 320, 320), (4096, 1280, 5120), (4096, 11008, 4096), (4097, 4096, 1023),
    (6272, 512, 2048), (8192, 1024, 64), (8192, 2047, 128), (8192, 4096, 1024), (8192, 128, 16384), (12544, 1536, 384),
    (16384, 768, 768), (16384, 200, 1000), (25088, 192, 768), (32768, 1280, 320), (32768, 100, 36), (50176, 768, 192),
    (65536, 64, 64), (65536, 512, 512),
]
# fmt: on


def sweep() -> Iterator[Workload]:
    """Each shape bare and with a bias and GELU. The layouts take turns: `t` marks a transposed operand."""
    layouts = itertools.cycle(["nt", "nn", "nt", "tn", "nt", "tt", "nt"])
    for (m, n, k), has_epilogue in itertools.product(SHAPES, (False, True)):
        layout = next(layouts)

        def inputs(
            new: Tensors, m: int = m, n: int = n, k: int = k, layout: str = layout
        ) -> tuple[Tensor, ...]:
            x = new(k, m).t() if layout[0] == "t" else new(m, k)
            w = weight(new, n, k)
            return x, w if layout[1] == "t" else w.t().contiguous().t(), new(n)

        family = "gelu_shapes" if has_epilogue else "bare_shapes"
        fn = linear_gelu if has_epilogue else lambda x, w, b: F.linear(x, w)
        yield W(f"{family}@{m}x{n}x{k}{layout}", family, fn, inputs, flops=2 * m * n * k, sampled=False)


PRODUCT_SHAPES = list(sweep())
