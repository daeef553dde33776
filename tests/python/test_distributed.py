"""Data-parallel and sharded programs give eager's gradients: two gloo ranks in the emulator, or one NCCL rank."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from harness import F64, Tensors, counted
from ranks import run_ranks


class Block(nn.Sequential):
    """Under FSDP, Dynamo compiles only forward methods that are not PyTorch's own."""

    def forward(self, x):
        return x + self[2](self[1](self[0](x)))


def data_parallel(model, mesh, compile):
    return compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))


def sharded(model, mesh, compile):
    model[1] = compile(model[1])
    for module in (model[1], model):
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel(model, mesh, compile):
    parallelize_module(model[1], mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return compile(model)


def gradients(model, x):
    model(x).square().sum().backward()
    return [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in model.parameters()]


def check_pending_arguments(device, mesh):
    """A functional collective returns before it is done. Newer releases give one graph its result and plain tensors."""
    for fn, updates in ((lambda x: x * 2 + 1, False), (lambda x: x[1:].mul_(2).sum(0), True)):
        fast, x = torch.compile(fn, backend="warpweld"), Tensors(device).whole(6, 8)
        for is_pending in (True, False, True):
            total = x * mesh.size()
            argument = all_reduce(x, "sum", mesh) if is_pending else total.clone()
            with counted(launches=None if updates and is_pending else True, fallbacks=None):
                assert torch.equal(fast(argument), fn(total)) and torch.equal(argument, total)


def run_rank(device, rank, ranks, meeting_place):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{meeting_place}", rank=rank, world_size=ranks)
    mesh = init_device_mesh(device, (ranks,))
    torch.manual_seed(0)
    block = Block(nn.Linear(8, 16384), nn.GELU(), nn.Linear(16384, 8))  # Two buckets for DDP.
    model = nn.Sequential(nn.LayerNorm(8), block, nn.Tanh()).to(device, F64)
    for spread in (data_parallel, sharded, tensor_parallel):
        x = Tensors(device, seed=0 if spread is tensor_parallel else rank).normal(6, 8, dtype=F64)
        wanted = gradients(spread(copy.deepcopy(model), mesh, lambda module: module), x)
        torch.compiler.reset()
        with counted(fallbacks=None):
            found = gradients(spread(copy.deepcopy(model), mesh, torch.compile(backend="warpweld")), x)
        torch.testing.assert_close(found, wanted)
    check_pending_arguments(device, mesh)
    dist.destroy_process_group()


def test_gradients_are_eagers(device, tmp_path, monkeypatch):
    run_ranks(__file__, device, tmp_path, monkeypatch)


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
