"""Runs the blocks of docs/recipes.md, each beside a twin that compiles nothing."""

import copy
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.tensor.parallel
from torch import nn
from torch.testing import assert_close

from harness import BF16, F64, Tensors, counted
from ranks import run_ranks
from warpweld import compat

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
WORDS = 50

thorough = pytest.mark.thorough


def follow(heading, make_scope, observe, launches=True, fallbacks=0):
    """Runs a recipe in a new scope, first in eager and then compiled. `observe` gives what must be the same.

    Most models are in float32, for a tight comparison, so each pass of their attention is a fallback.
    """
    (source,) = re.findall(
        rf"^## {re.escape(heading)}\n.*?```python\n(.*?)```", PAGE.read_text(), re.M | re.S
    )

    def run():
        torch.manual_seed(0)
        exec(source, scope := {"torch": torch} | make_scope())
        return observe(scope)

    with torch.compiler.set_stance("force_eager"), counted(launches=0):
        wanted = run()
    torch.compiler.reset()
    with counted(launches, fallbacks):
        assert_close(run(), wanted, rtol=1e-4, atol=1e-5)


def llama(device):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=WORDS, eos_token_id=None, **sizes)
    return {"transformers": transformers, "model": transformers.LlamaForCausalLM(config).to(device)}


def gradients(model):
    found = [each.grad for each in model.parameters() if each.requires_grad]
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found]


@thorough
def test_trainer(new, device, tmp_path):
    dataset = [{"input_ids": row, "labels": row} for row in new.integers(0, WORDS, 12, 8).cpu()]

    def scope():
        names = llama(device)
        settings = {
            "per_device_train_batch_size": 4,
            "num_train_epochs": 1,
            "optim": "sgd",
            "learning_rate": 0.5,
        }
        arguments = names["transformers"].TrainingArguments(
            tmp_path, report_to=[], use_cpu=device == "cpu", **settings
        )
        return names | {"arguments": arguments, "dataset": dataset}

    follow("transformers' `Trainer`", scope, lambda scope: scope["model"].state_dict(), fallbacks=6)


@thorough
def test_generate(new, device, monkeypatch):
    monkeypatch.setattr("transformers.CompileConfig._compile_all_devices", True)
    prompt = new.integers(0, WORDS, 1, 5)
    follow(
        "transformers' `generate`",
        lambda: llama(device) | {"prompt": prompt},
        lambda scope: scope["tokens"],
        fallbacks=7,
    )


@thorough
def test_peft(new, device):
    import peft

    names = {"peft": peft, "tokens": new.integers(0, WORDS, 2, 8)}
    follow("peft", lambda: llama(device) | names, lambda scope: gradients(scope["model"]), fallbacks=2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@thorough
def test_lightning(new, device, tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network()

        def training_step(self, x):
            self.log("loss", loss := self.network(x).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    loader = torch.utils.data.DataLoader(new.normal(12, 8).cpu(), batch_size=4)

    def scope():
        trainer = lightning.Trainer(
            accelerator=device, devices=1, max_epochs=1, logger=False, default_root_dir=tmp_path
        )
        return {"module": Module(), "trainer": trainer, "loader": loader}

    follow("Lightning", scope, lambda scope: scope["module"].state_dict())


@thorough
@torch.no_grad()
def test_diffusers(new, device):
    import diffusers

    sizes = {
        "attention_head_dim": 16,
        "num_attention_heads": 2,
        "joint_attention_dim": 8,
        "pooled_projection_dim": 8,
    }
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=2, num_single_layers=2, axes_dims_rope=(4, 4, 8), **sizes
    )
    inputs = {
        "hidden_states": new.normal(1, 16, 4),
        "encoder_hidden_states": new.normal(1, 6, 8),
        "pooled_projections": new.normal(1, 8),
        "timestep": new.of([0.5]),
        "img_ids": new.whole(16, 3),
        "txt_ids": new.whole(6, 3),
    }
    graphs = compat.count_graphs()
    follow(
        "diffusers",
        lambda: {"transformer": copy.deepcopy(model).to(device), "inputs": inputs},
        lambda scope: scope["noise"],
        fallbacks=4,
    )
    # One for each kind of block, and one more since later single blocks get slices of a longer tensor.
    assert compat.count_graphs() - graphs == 3


@torch.no_grad()
def test_torchaos_int8_linear_with_few_rows_is_one_kernel(new, device):
    import torchao.quantization

    x = new.whole(2, 256, dtype=BF16)  # So sums are exact, and results have eager's bits.

    def scope():
        model = nn.Sequential(nn.Linear(256, 512, device=device, dtype=BF16))
        return {"torchao": torchao, "model": model, "x": x}

    follow("torchao", scope, lambda scope: scope["y"], launches=1)


def run_rank(device, rank, ranks, meeting_place):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{meeting_place}", rank=rank, world_size=ranks)
    mesh = dist.device_mesh.init_device_mesh(device, (ranks,))
    for heading, seed, fallbacks in (("FSDP2", rank, 0), ("Tensor parallelism", 0, None)):
        x = Tensors(device, seed).normal(6, 8, dtype=F64)

        def step(scope, x=x):
            scope["model"](x).square().sum().backward()
            return gradients(scope["model"])

        follow(heading, lambda: {"model": Network().to(device, F64), "mesh": mesh}, step, fallbacks=fallbacks)
    dist.destroy_process_group()


@thorough
def test_fsdp2_and_tensor_parallelism(device, tmp_path, monkeypatch):
    run_ranks(__file__, device, tmp_path, monkeypatch)


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
