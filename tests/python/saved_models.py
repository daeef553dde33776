"""What the tests of saved models share, and the models that are kept in models/ for every later release to open.

`python tests/python/saved_models.py FILE` writes one, which needs PyTorch if its name ends in `_aten.ww`. Add files for
a new format, and never replace one.
"""

import json
import struct
import sys
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim, export

import warpweld
from warpweld import tile as T

KEPT = Path(__file__).parent / "models"
n = T.dynamic("n")


@T.jit(out_idx=-1)
def scaling():
    @T.prim_func
    def kernel(x: T.Tensor((n,), "float32"), by: T.float32, plus: T.int32, y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 64), threads=32) as b:
            for i in T.Parallel(64):
                y[b * 64 + i] = x[b * 64 + i] * by + plus

    return kernel


def wavy(*shape):
    """Values that no random generator's release changes."""
    count = torch.Size(shape).numel()
    return (torch.arange(count) * 7 % 11 - 5).view(shape) / 8


class Kept(nn.Module):
    """It has most kinds of node, a dynamic size, tied weights, a cache and a tile kernel."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(8, 16), nn.Linear(16, 8, bias=False)
        self.head.weight = self.embedding.weight = nn.Parameter(wavy(8, 16))
        self.register_buffer("cache", wavy(8, 16).flip(0))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.scale = scaling()

    def forward(self, tokens, *, positions):
        x = self.embedding(tokens)
        self.cache[positions] = x
        self.calls += 1
        q, k = x.half()[None, None], self.cache.half()[None, None]
        x = nn.functional.scaled_dot_product_attention(q, k, k)[0, 0].float()
        logits = self.head(torch.cat([x[:, 8:], x[:, :8]], 1))
        counts = torch.zeros(8).index_add(0, tokens, torch.arange(tokens.shape[0]).float())
        return {"logits": logits.log_softmax(1), "totals": self.scale(counts.cumsum(0), 0.5, tokens.shape[0])}


def save_kept(path):
    length = {0: Dim("length", max=8)}
    arguments = (torch.tensor([1, 2, 3]),), {"positions": torch.arange(3)}
    program = export(Kept(), *arguments, dynamic_shapes={"tokens": length, "positions": length})
    warpweld.save(program, path, arch="sm_90")


class KeptWithAten(nn.Module):
    """It calls PyTorch's operators, with values that kernels never see and with arithmetic on a size."""

    def __init__(self):
        super().__init__()
        self.filters = nn.Parameter(wavy(2, 2, 3))
        self.register_buffer("phases", torch.complex(wavy(4), wavy(4).flip(0)))

    def forward(self, x):
        y = nn.functional.conv1d(x, self.filters).relu()
        return torch.fft.fft(y * self.phases).abs() / x.shape[0] ** 0.5, x.shape[0] + 1


def save_kept_with_aten(path):
    program = export(KeptWithAten(), (wavy(3, 2, 6),), dynamic_shapes=[{0: Dim.DYNAMIC}])
    warpweld.save(program, path, arch="sm_90")


class Contents:
    """A file taken apart as docs/saving.md describes it, without warpweld's help."""

    def __init__(self, path):
        data = Path(path).read_bytes()
        (length,) = struct.unpack_from("<Q", data)
        self.header = json.loads(data[8 : 8 + length])
        self.metadata = self.header.pop("__metadata__")
        arrays = data[8 + length :]
        self.arrays = {name: arrays[slice(*each["data_offsets"])] for name, each in self.header.items()}

    def json(self, name):
        return json.loads(self.arrays[name])

    def set_json(self, name, value):
        self.arrays[name] = json.dumps(value).encode()
        self.header[name]["shape"] = [len(self.arrays[name])]
        self.metadata[f"checksum/{name}"] = checksum(self.arrays[name])

    def write(self, path):
        offset = 0
        for name, array in self.arrays.items():
            self.header[name]["data_offsets"] = [offset, offset := offset + len(array)]
        header = json.dumps({"__metadata__": self.metadata, **self.header}).encode()
        header += b" " * (-(8 + len(header)) % 256)
        Path(path).write_bytes(struct.pack("<Q", len(header)) + header + b"".join(self.arrays.values()))
        return path


def checksum(data):
    total = total_of_totals = 0
    for (word,) in struct.iter_unpack("<I", data + bytes(-len(data) % 4)):
        total += word
        total_of_totals += total
    return f"{total % 2**64} {total_of_totals % 2**64}"


if __name__ == "__main__":
    (save_kept_with_aten if sys.argv[1].endswith("_aten.ww") else save_kept)(sys.argv[1])
