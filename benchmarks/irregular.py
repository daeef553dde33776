"""Programs and shapes that are awkward for 16-byte vectors or for strips of columns."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import programs as p
from benchmarks.workload import Tensors, Workload, affine


def rope_in_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2)


def norm_then_rope(x: Tensor, cos: Tensor, sin: Tensor, w: Tensor) -> Tensor:
    low, high = p.rms_norm(x, w).chunk(2, -1)
    return torch.cat((low * cos - high * sin, low * sin + high * cos), -1)


def norm_then_partial_rope(x: Tensor, cos: Tensor, sin: Tensor, w: Tensor) -> Tensor:
    low, high, rest = p.rms_norm(x, w).split((32, 32, 64), -1)
    cos, sin = cos[..., :32], sin[..., :32]
    return torch.cat((low * cos - high * sin, low * sin + high * cos, rest), -1)


def norm_then_concatenation(x: Tensor, y: Tensor) -> Tensor:
    return torch.cat((F.layer_norm(x, x.shape[-1:]), y), -1)


def softmax_with_a_sink(x: Tensor, sink: Tensor) -> Tensor:
    return torch.cat((x, sink), -1).softmax(-1)[..., :-1].contiguous()


def distillation(student: Tensor, teacher: Tensor) -> Tensor:
    return F.kl_div(student.float().log_softmax(-1), teacher.float().softmax(-1), reduction="batchmean")


def modulated_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


def heads_and_angles(new: Tensors) -> tuple[Tensor, ...]:
    return new(8, 2048, 32, 128), *new(2048, 1, 128).chunk(2, -1)


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return (a[:, None] - b[None]).square().sum(-1)


W, F32 = Workload, torch.float32
# fmt: off
IRREGULAR = [
    W("max_pool", "irregular", lambda x: F.max_pool2d(x, 3, 2, 1), lambda new: (new(128, 64, 112, 112),), 1.25),
    W("rope_in_pairs", "irregular", rope_in_pairs, heads_and_angles, 2),
    W("norm_then_rope", "irregular", norm_then_rope, lambda new: (*heads_and_angles(new), new(128)), 2),
    W("norm_then_partial_rope", "irregular", norm_then_partial_rope, lambda new: (*heads_and_angles(new), new(128)), 2),
    W("norm_then_glu", "irregular", lambda x: F.glu(F.layer_norm(x, x.shape[-1:])), lambda new: (new(16384, 4096),), 1.5),
    W("norm_then_concatenation", "irregular", norm_then_concatenation, lambda new: (new(16384, 4096), new(16384, 1024)), 2.5),
    W("softmax_with_a_sink", "irregular", softmax_with_a_sink, lambda new: (new(16384, 4096), new(16384, 1)), 2),
    W("distillation", "irregular", distillation, lambda new: (new(4096, 32000), new(4096, 32000)), 2),
    W("modulated_norm_train", "irregular", modulated_norm, lambda new: (new(32, 1024, 1152), new(32, 1, 1152), new(32, 1, 1152)), 5, train=True),
    W("layer_norm_3072_train", "irregular", p.layer_norm, lambda new: affine(new(16384, 3072)), 5, train=True),
    W("layer_norm_1537_train", "irregular", p.layer_norm, lambda new: affine(new(32768, 1537)), 5, train=True),
    W("batch_norm_96_channels", "irregular", p.batch_norm, lambda new: affine(new.channels_last(128, 96, 56, 56)), 2),
    W("batch_norm_1001_columns", "irregular", p.batch_norm, lambda new: affine(new(65536, 1001)), 2),
    W("softmax_dim0_16383_columns", "irregular", p.softmax_columns, lambda new: (new(4096, 16383),), 2),
    W("cumsum_one_row", "irregular", lambda x: x.cumsum(0), lambda new: (new(1 << 26, dtype=F32),), 2),
    W("cumsum_64_rows", "irregular", lambda x: x.cumsum(1), lambda new: (new(64, 1 << 20, dtype=F32),), 2),
    W("cumsum_513_columns", "irregular", lambda x: x.cumsum(1), lambda new: (new(64, 2048, 513, dtype=F32),), 2),
    W("bilinear_upsampling", "irregular", lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), lambda new: (new(16, 256, 64, 64),), 5),
    W("squared_distances", "irregular", squared_distances, lambda new: (new(8192, 3, dtype=F32), new(8192, 3, dtype=F32)), 8192 / 3),
]
# fmt: on
