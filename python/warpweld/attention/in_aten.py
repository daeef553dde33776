"""Attention's operators in plain PyTorch, for a pass that the compiler has failed on.

They hold all scores in memory. They hide and drop the very weights that the kernels do, since the other pass may
have run in those.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from warpweld.lowering.random import philox

DROPOUT_STEPS = 2**16


class Settings(NamedTuple):
    """The operators take these as a list of integers."""

    dropped: int  # Of DROPOUT_STEPS.
    block_queries: int
    block_keys: int
    is_formula: int
    blind_is_nan: int
    is_deterministic: int


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1)


def products(q: Tensor, k: Tensor, gradient: Tensor | None = None) -> Tensor:
    return q.float() @ _for_each_head(k, q).mT


def _listed(counts: Tensor, indices: Tensor, score: Tensor, settings: Settings) -> Tensor:
    """Whether each score lies in a listed block."""
    queries, keys, places = (
        torch.arange(n, device=score.device) for n in (*score.shape[2:], indices.shape[3])
    )
    spare = max(len(places), -(-len(keys) // settings.block_keys))
    used = torch.where(places < counts[..., None], indices.long(), spare).clamp_max(spare)
    blocks = used.new_zeros((*counts.shape, spare + 1), dtype=torch.bool).scatter_(3, used, True)
    return blocks[:, :, queries // settings.block_queries][..., keys // settings.block_keys]


def _visible_scores(
    score: Tensor, visible: Tensor | None, settings: Settings, lists: Sequence[Tensor]
) -> Tensor:
    if lists:
        masked = _listed(lists[0], lists[1], score, settings)
        visible = masked if visible is None else visible & masked
        if len(lists) > 2:
            visible = visible | _listed(lists[2], lists[3], score, settings)
    return score if visible is None else score.masked_fill(~visible, -math.inf)


def _weights(score: Tensor, settings: Settings) -> Tensor:
    weights = score.softmax(3)
    return weights if settings.blind_is_nan else weights.masked_fill(score.amax(3, True) == -math.inf, 0)


def _dropout_factors(score: Tensor, seed: Tensor | None, dropped: int) -> Tensor | int:
    """As src/device/attention/dropout.cuh draws them: eight for each lane of a patch of 16 queries by 16 keys."""
    if seed is None:
        return 1
    batch, heads, queries, keys = score.shape
    sizes = batch * heads, -(-queries // 16), -(-keys // 16), 32
    head, row, column, lane = torch.meshgrid(
        *(torch.arange(n, device=score.device) for n in sizes), indexing="ij"
    )
    words = philox(0, (seed & 0xFFFFFFFF ^ head, column, seed >> 32, row * 32 + lane), rounds=7)
    patches = torch.stack(words, -1).int().view(torch.float16).view(*sizes[:3], 8, 4, 2, 2, 2)
    drawn = patches.permute(0, 1, 6, 3, 2, 5, 4, 7).reshape(batch, heads, 16 * sizes[1], 16 * sizes[2])

    # The lowest patterns of a float16 are dropped, and its NaNs only where that is more than all negative numbers.
    negatives, nans, minus_infinity = 0x7C00, 2046, 0xFC00
    below = dropped if dropped <= negatives else dropped - nans
    pattern = minus_infinity - below if below <= negatives else below - negatives - 1
    threshold = torch.tensor(pattern, device=score.device).short().view(torch.float16)
    kept = ~(drawn < threshold) if dropped <= negatives else drawn >= threshold
    return kept[..., :queries, :keys].float() * (DROPOUT_STEPS / (DROPOUT_STEPS - dropped))


def forward(
    q: Tensor, k: Tensor, v: Tensor, score: Tensor, visible: Tensor | None, seed: Tensor | None,
    numbers: Sequence[int], lists: Sequence[Tensor], order: Sequence[int],
) -> tuple[Tensor, ...]:  # fmt: skip
    settings = Settings(*numbers)
    score = _visible_scores(score, visible, settings, lists)
    weights = _weights(score, settings) * _dropout_factors(score, seed, settings.dropped)
    peak = score.amax(3, keepdim=True).clamp_min(torch.finfo(score.dtype).min)
    return weights @ _for_each_head(v, q), torch.cat((peak, (score - peak).logsumexp(3, keepdim=True)), 3)


def backward(
    q: Tensor, k: Tensor, v: Tensor, score: Tensor, visible: Tensor | None, seed: Tensor | None,
    numbers: Sequence[int], lists: Sequence[Tensor], transposed_lists: Sequence[Tensor],
    slope: Tensor, out: Tensor, log_sum_exp: Tensor, of_out: Tensor, of_log_sum_exp: Tensor | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    settings, of_out = Settings(*numbers), of_out.float()
    score = _visible_scores(score, visible, settings, lists)
    weights, factors = _weights(score, settings), _dropout_factors(score, seed, settings.dropped)
    of_weights = of_out @ _for_each_head(v, q).mT * factors
    common = (weights * of_weights).sum(3) - (0 if of_log_sum_exp is None else of_log_sum_exp)
    of_scores = weights * (of_weights - common[..., None])
    of_products = (of_scores * slope).masked_fill((score == -math.inf) | (slope == 0), 0)
    of_k, of_v = (
        each.unflatten(1, (k.shape[1], -1)).sum(2)
        for each in (of_products.mT @ q.float(), (weights * factors).mT @ of_out)
    )
    return of_products @ _for_each_head(k, q), of_k, of_v, of_scores
