"""What is generated for GPUs other than the H100, and by other releases of NVRTC. No GPU is needed."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import warpweld
from harness import BF16
from warpweld import tile as T
from warpweld.runtime import runtime

pytestmark = pytest.mark.host


@pytest.mark.skipif(runtime().nvrtc_info().version == "12.6", reason="this NVRTC has no other form")
def test_no_bulk_load_for_sm_120_calls_the_driver():
    """Such a call makes the driver reserve gigabytes. See WW_OWN_SHARED."""
    x = torch.empty(100_000, 197, dtype=BF16, device="meta")
    (rows,) = warpweld.explain(lambda x: F.layer_norm(x, (197,)), x, arch="sm_120").kernels
    assert set(re.findall(r"cp\.async\.bulk\.(\S+)\.global\.mbarrier", rows.ptx)) == {"shared::cta"}

    @T.prim_func
    def kernel(A: T.Tensor((64, 256), "float16"), B: T.Tensor((64, 64), "float16")):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, k * 64], tile)
                T.atomic_add(B, tile)

    (boxes,) = T.compile(kernel).get_binaries(arch="sm_120")
    assert "cp.async.bulk.tensor" in boxes.ptx
    assert b"__cuda_syscall" not in boxes.cubin


def test_a_setting_chooses_the_nvrtc(monkeypatch, tmp_path):
    monkeypatch.setenv("WARPWELD_NVRTC", runtime().nvrtc_info().path)
    assert runtime.__wrapped__().nvrtc_info().version == runtime().nvrtc_info().version
    monkeypatch.setenv("WARPWELD_NVRTC", str(tmp_path / "libnvrtc.so"))
    with pytest.raises(warpweld.Error, match=rf"(?s)WARPWELD_NVRTC.*{re.escape(str(tmp_path))}"):
        runtime.__wrapped__().nvrtc_info()


def test_only_a_volatile_asm_has_a_tied_operand():
    """See types.cuh."""
    headers = list((Path(__file__).parents[2] / "src" / "device").rglob("*.cuh"))
    movable = [
        asm for path in headers for asm in re.findall(r"\basm\(.*?\);\s*$", path.read_text(), re.S | re.M)
    ]
    assert len(movable) > 10
    assert not [asm for asm in movable if re.search(r'"\+\w"', asm)]
