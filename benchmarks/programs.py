"""The longer programs of the workloads, as plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x = x.transpose(1, 2)
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


def adamw(p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> Tensor:
    m.lerp_(g, 0.1)
    v.mul_(0.999).addcmul_(g, g, value=0.001)
    return p.mul_(0.9999).addcdiv_(m, v.sqrt() + 1e-8, value=-1e-3)


def relu_to_nhwc(x: Tensor) -> Tensor:
    return x.relu().permute(0, 2, 3, 1).contiguous()


def max_dim1(x: Tensor) -> Tensor:
    return torch.max(x, dim=1)[0]


def softmax_rows(x: Tensor) -> Tensor:
    return x.softmax(1)


def softmax_columns(x: Tensor) -> Tensor:
    return x.softmax(0)


def rms_norm(x: Tensor, w: Tensor) -> Tensor:
    h = x.float()
    return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    return rms_norm(h, w), h


def layer_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], w, b)


def group_norm_silu(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 32, w, b))


def batch_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, w, b, training=True)


def batch_norm_relu(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return batch_norm(x, w, b).relu()


def batch_norm_add_relu(x: Tensor, w: Tensor, b: Tensor, residual: Tensor) -> Tensor:
    return (batch_norm(x, w, b) + residual).relu()


def standardize_pixels(x: Tensor) -> Tensor:
    var, mean = torch.var_mean(x.float(), (2, 3), correction=0, keepdim=True)
    return ((x - mean) * torch.rsqrt(var + 1e-5)).to(x.dtype)
