"""What a workload is, and where its inputs come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Function = Callable[..., Tensor | tuple[Tensor, ...]]
Step = Callable[[], Sequence[Tensor]]


class Tensors:
    """Makes random inputs on one device."""

    def __init__(self, device: str) -> None:
        self.device = device

    def size(self, size: int) -> int:
        return size

    def __call__(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn([self.size(size) for size in shape], dtype=dtype, device=self.device)

    def channels_last(self, *shape: int) -> Tensor:
        return self(*shape, dtype=torch.float16).contiguous(memory_format=torch.channels_last)

    def labels(self, count: int, classes: int) -> Tensor:
        return torch.randint(self.size(classes), (self.size(count),), device=self.device)


class SmallTensors(Tensors):
    """Stand-ins that the emulator can afford. Equal sizes stay equal, and odd ones odd."""

    def size(self, size: int) -> int:
        return 32 if size >= 128 and size % 32 == 0 else min(size, 8 + size % 8)


def affine(x: Tensor, dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
    """`x`, with a weight and a bias for its axis 1."""
    return x, *(torch.randn(x.shape[1], dtype=dtype or x.dtype, device=x.device) for _ in range(2))


@dataclass(frozen=True)
class Workload:
    name: str
    family: str
    fn: Function
    inputs: Callable[[Tensors], tuple[Tensor, ...]]
    passes: float = 0  # The least memory traffic, in multiples of the first input's size.
    flops: float = 0  # For attention and products. A causal mask halves the count.
    train: bool = False  # Forward and backward together.
    exact: bool = False  # The result must equal eager's.
    random: bool = False  # Results differ from eager's, so only their norms are compared.
    sampled: bool = True  # Inductor takes seconds for each point of a sweep, so it gets only these.

    about: str = ""  # Printed beside its figures.
    frozen: tuple[int, ...] = ()  # Arguments that get no gradient.
    widens: bool = True  # Whether its reference can run in float32.

    def least_bytes(self) -> float:
        return self.passes * self.inputs(Tensors("meta"))[0].nbytes

    def arguments(self, new: Tensors, seed: int = 0, widen: bool = False) -> list[Tensor]:
        torch.manual_seed(seed)
        args = [a.float() if widen and self.widens and a.is_floating_point() else a for a in self.inputs(new)]
        learns = [self.train and a.is_floating_point() and i not in self.frozen for i, a in enumerate(args)]
        return list(map(Tensor.requires_grad_, args, learns))


def make_step(fn: Function, args: Sequence[Tensor]) -> Step:
    """One call of `fn`, and its backward pass if an argument needs a gradient."""
    leaves = [a for a in args if a.requires_grad]
    upstream: list[Tensor] = []

    def step() -> Sequence[Tensor]:
        result = fn(*args)
        outputs = list(result) if isinstance(result, tuple) else [result]
        if not leaves:
            return outputs
        if not upstream:
            torch.manual_seed(1)
            # In bfloat16, so that a widened reference gets the same values.
            upstream.extend(
                torch.empty_like(o).copy_(torch.randn(o.shape, device=o.device).bfloat16()) for o in outputs
            )
        return [o.detach() for o in outputs] + list(torch.autograd.grad(outputs, leaves, upstream))

    return step
