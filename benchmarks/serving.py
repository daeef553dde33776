"""Attention of one new token in each of 32 sequences to their caches. The floor is one read of what is filled."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workload import Tensors, Workload

BATCH, HEADS, KEY_HEADS, SIZE = 32, 32, 8, 128


def _paged(keys: Tensor, values: Tensor, q: Tensor, pages: Tensor, lengths: Tensor) -> Tensor:
    k, v = (x[pages].flatten(1, 2).transpose(1, 2).to(q.dtype) for x in (keys, values))
    seen = torch.arange(k.shape[2], device=q.device) < lengths[:, None, None, None]
    return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)


def _paged_inputs(new: Tensors, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Lengths are spread evenly, so half of the pool is in use."""
    batch, per_sequence, page = new.size(BATCH), new.size(256), new.size(16)
    pool = [
        torch.randn(batch * per_sequence, page, KEY_HEADS, new.size(SIZE), device=new.device).to(dtype)
        for _ in range(2)
    ]
    pages = torch.randperm(batch * per_sequence, device=new.device).view(batch, per_sequence)
    lengths = (2 * torch.arange(batch, device=new.device) + 1) * per_sequence * page // (2 * batch)
    return *pool, new(BATCH, HEADS, 1, SIZE), pages, lengths


def _static(k: Tensor, v: Tensor, q: Tensor, position: Tensor) -> Tensor:
    seen = torch.arange(k.shape[2], device=q.device) <= position
    return F.scaled_dot_product_attention(q, k, v, seen[None], enable_gqa=True)


def _static_inputs(new: Tensors) -> tuple[Tensor, ...]:
    k, v = (new(BATCH, KEY_HEADS, 8192, SIZE) for _ in range(2))
    return k, v, new(BATCH, HEADS, 1, SIZE), torch.tensor([k.shape[2] // 8 - 1], device=new.device)


SERVING = [
    Workload("paged_decoding", "serving", _paged, lambda new: _paged_inputs(new, torch.bfloat16), 1),
    Workload("paged_decoding_fp8", "serving", _paged, lambda new: _paged_inputs(new, torch.float8_e4m3fn), 1),
    Workload("cache_one_eighth_full", "serving", _static, _static_inputs, 2 / 8),
]
