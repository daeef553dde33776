"""GEMMs with few rows: their prologues, quantised weights, and the loads that precede the wait."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import quantised
import random_weights
import warpweld
from benchmarks import few_rows
from harness import (
    ARCHITECTURES,
    BF16,
    F16,
    F32,
    I8,
    U8,
    assert_same,
    check,
    check_calls,
    compile,
    counted,
    kernels_of,
    name_of,
)
from test_matmul import GENERATED, check_generated, meta, rotate, small
from warpweld._testing import overrides


def check_skinny(fn, *args, **settings):
    *arranging, kernel = check_generated(fn, *args, **settings)
    assert len(arranging) <= ("wgmma" in kernel.plan)
    assert kernel.plan.startswith("skinny")
    return kernel


@pytest.mark.parametrize("plan", range(3))
@pytest.mark.parametrize("rows", [1, 19])
def test_each_plan_gives_eagers_bits_on_ragged_tiles(new, rows, plan):
    def fn(x, w, bias, residual):
        return F.linear(x[:, :1003], w[:, :1003], bias).relu() + residual

    check_skinny(
        fn, small(new, rows, 1008), small(new, 301, 1008), small(new, 301), small(new, rows, 301), plan=plan
    )


@pytest.mark.parametrize("target", ["few", "sm_80"])
def test_weights_are_read_in_the_layout_that_they_have(new, target):
    x, w = small(new, 3, 520, dtype=F16), small(new, 520, 200, dtype=F16)
    check_skinny(torch.mm, x, w[:, :197], target=target)
    check_skinny(torch.mv, w.t().contiguous(), x[0], target=target)


def test_a_long_k_is_split_among_blocks_where_columns_are_few(new):
    gemm, _ = check_generated(F.linear, small(new, 2, 16384), small(new, 16, 16384), target="sm_90")
    assert gemm.plan.startswith("skinny") and "K split" in gemm.plan


def test_one_kernel_serves_a_class_of_row_counts(new):
    w = small(new, 64, 256)
    calls = [(small(new, rows, 256), w) for rows in (2, 5, 8)]
    compiled = compile(F.linear, **GENERATED)
    torch._dynamo.mark_dynamic(calls[0][0], 0)
    compiled(*calls[0])
    before = warpweld.stats().compiles
    check_calls(F.linear, calls, compiled=compiled, tolerance=0, launches=3)
    assert warpweld.stats().compiles == before


NORMS = {
    "rms": lambda x, g: F.rms_norm(x, g.shape, g, 1e-5),
    "layer": lambda x, g: F.layer_norm(x, g.shape, g, g),
    "softmax": lambda x, g: (x * g).softmax(-1),
}


@pytest.mark.parametrize(("norm", "rows"), [("rms", 1), ("layer", 3), ("softmax", 12)])
def test_a_norm_is_a_prologue_and_is_rounded_as_if_it_were_stored(new, norm, rows):
    def fn(x, g, w):
        return F.linear(NORMS[norm](x, g), w)

    x, g, w = (
        new.normal(rows, 264, dtype=BF16),
        new.normal(264, dtype=BF16),
        torch.eye(264, dtype=BF16, device=new.device),
    )
    with counted(launches=1):
        fused = compile(fn, **GENERATED)(x, g, w)
    assert_same(fused, NORMS[norm](x, g), tolerance=2**-7)


def test_a_norm_that_is_also_used_elsewhere_keeps_its_kernel(new):
    def fn(x, w):
        h = x - x.amax(-1, keepdim=True)
        return F.linear(h, w) + h

    assert len(check_generated(fn, small(new, 2, 128), small(new, 128, 128))) == 2


def test_a_prologue_reads_nothing_that_its_kernel_writes(new):
    def fn(x, w):
        x.add_(F.linear(x - x.amax(-1, keepdim=True), w))

    check(fn, small(new, 2, 128), small(new, 128, 128), compiled=compile(fn, **GENERATED), tolerance=0)


def test_norm_projections_rotation_and_cache_writes_are_one_launch(new):
    def fn(x, wq, wk, wv, cos, sin, keys, values, position):
        h = x - x.amax(-1, keepdim=True)
        keys.index_copy_(2, position, rotate(h, wk, cos, sin))
        values.index_copy_(2, position, F.linear(h, wv).unflatten(-1, (-1, 64)).transpose(1, 2))
        return rotate(h, wq, cos, sin)

    shapes = (2, 1, 128), (256, 128), (128, 128), (128, 128), (1, 64), (1, 64), (2, 2, 9, 64), (2, 2, 9, 64)
    args = *(small(new, *shape) for shape in shapes), torch.tensor([5], device=new.device)
    check(fn, *args, compiled=compile(fn, **GENERATED), launches=1, tolerance=0)


@pytest.mark.parametrize("format", quantised.FORMATS, ids=name_of)
def test_a_weight_is_unpacked_inside_its_product(new, format):
    unpack, tensors = format(new, 40, 384, BF16)
    kernel = check_skinny(lambda x, *tensors: F.linear(x, unpack(*tensors)), small(new, 3, 384), *tensors)
    assert kernel.name.startswith("dequantise")


@pytest.mark.parametrize(
    ("format", "k"), [(quantised.int4, 384), (quantised.int8_by_row, 416)], ids=["int4", "int8"]
)
def test_with_dozens_of_rows_unpacked_weights_go_to_wgmma(new, format, k):
    unpack, tensors = format(new, 500, k, BF16)
    kernel = check_skinny(lambda x, *tensors: F.linear(x, unpack(*tensors)), small(new, 43, k), *tensors)
    assert "wgmma" in kernel.plan


@pytest.mark.thorough
def test_wgmma_gets_its_own_rows_in_each_batch_and_for_each_product(new):
    def batched(x, q):
        return x @ q.to(BF16).mT

    def both(x, y, q, r):
        return F.linear(x, q.to(BF16)), F.linear(y, r.to(BF16))

    x, q = small(new, 2, 50, 1024), new.integers(-128, 128, 2, 250, 1024, dtype=I8)
    assert "wgmma" in check_skinny(batched, x, q).plan
    assert "wgmma" in check_generated(both, *x.unbind(), *q.unbind())[-1].plan


@pytest.mark.thorough
def test_wgmma_gets_the_steps_of_its_own_split_of_k(new):
    x, q = small(new, 64, 4192), new.integers(-4, 4, 120, 4192, dtype=I8)
    plan = check_generated(lambda x, q: F.linear(x, q.to(BF16)), x, q)[0].plan
    assert "wgmma" in plan and "K split" in plan


def test_a_block_has_as_many_warps_as_its_share_of_the_columns_needs(new):
    (unpack, gate), (_, up) = (quantised.int4(new, 300, 256, BF16) for _ in range(2))

    def fn(x, *tensors):
        h = x - x.amax(-1, keepdim=True)
        return F.linear(h, unpack(*tensors[:2])).sign() * F.linear(h, unpack(*tensors[2:]))

    assert check_skinny(fn, small(new, 2, 256), *gate, *up).plan.startswith("skinny, 10 x")


def test_both_weights_of_a_gate_are_unpacked_and_can_be_stored_first(new):
    (unpack, gate), (_, up) = (quantised.int4(new, 24, 256, F16) for _ in range(2))

    def fn(x, *tensors):
        return F.linear(x, unpack(*tensors[:2])).sign() * F.linear(x, unpack(*tensors[2:]))

    args = small(new, 9, 256, dtype=F16), *gate, *up
    plans = check_skinny(fn, *args).plans
    last = next(i for i, plan in enumerate(plans) if plan.startswith("weights stored first"))
    assert len(check_generated(fn, *args, plan=last)) == 3


SCALED_CODES = {
    "nibbles": lambda q: torch.stack((q & 15, q >> 4), -1).flatten(1).to(BF16) - 8,
    "signed nibbles": lambda q: torch.stack((q.to(I8) >> 4, q.to(I8) << 4 >> 4), -1).flatten(1).to(BF16),
    "bytes": lambda q: q.view(I8).to(BF16),
}


@pytest.mark.parametrize(
    "codes", ["nibbles", pytest.param("signed nibbles", marks=pytest.mark.thorough), "bytes"]
)
def test_scales_of_any_size_round_each_weight_as_eager_does(new, codes):
    """Those below 2^-5 take a shortcut, unless a warp has a larger one. Each row picks one weight of each column."""

    def fn(x, q, scales):
        return F.linear(x, quantised.by_group(SCALED_CODES[codes](q), torch.mul, scales))

    q = new.integers(0, 256, 96, 256, dtype=U8)
    k = SCALED_CODES[codes](q).shape[1]
    sizes = new.of([2**-5 * 0.997, 1e-3, 1e-30, 1e-39, 2**-5, 1e30]).repeat_interleave(16)[:, None]
    scales = (new.normal(96, k // 128).clamp(-1, 1) * sizes).to(BF16)
    x = torch.eye(k, dtype=BF16, device=new.device)[:: k // 16 + 1].contiguous()
    assert "allows_shortcut" in check_skinny(fn, x, q, scales).source


@pytest.mark.host
def test_int4_is_decoded_two_weights_to_an_instruction():
    args = meta(4096, 2048, dtype=torch.uint8), meta(4096, 32), meta(1, 4096)
    (kernel,) = warpweld.explain(few_rows.int4_linear, *args, arch="sm_90").kernels
    assert "fma.rn.bf16x2" in kernel.ptx and "cvt.rn.f32" not in kernel.ptx
    assert kernel.bytes_moved == 4096 * (2048 + 64 + 4)


@pytest.mark.host
def test_with_many_rows_a_weight_is_dequantised_first():
    args = meta(4096, 2048, dtype=torch.uint8), meta(4096, 32), meta(1024, 4096)
    assert warpweld.explain(few_rows.int4_linear, *args, arch="sm_90").kernels[0].scheduler == "pointwise"


@pytest.mark.host
def test_large_gathered_weights_are_not_loaded_one_element_at_a_time():
    args = meta(8, 4096, 4096), meta(2, dtype=torch.int64), meta(4096)
    kernels = warpweld.explain(lambda w, chosen, x: w[chosen] @ x, *args, arch="sm_90").kernels
    assert kernels and not any(kernel.name.startswith("dequantise") for kernel in kernels)


@pytest.mark.host
def test_a_small_table_is_read_inside_a_large_product():
    def fn(codes, table, x):
        return F.linear(x, table[torch.stack((codes >> 4, codes & 15), -1).flatten(1).long()])

    args = meta(4096, 2048, dtype=torch.uint8), meta(16), meta(1, 4096)
    (kernel,) = warpweld.explain(fn, *args, arch="sm_90").kernels
    assert kernel.name.startswith("dequantise")


@pytest.mark.host
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_quantised_product_assembles_without_spills(arch):
    args = meta(14336, 4096, dtype=torch.int8), meta(14336), meta(16, 4096)
    (kernel,) = warpweld.explain(few_rows.int8_linear, *args, arch=arch).kernels
    assert (kernel.spill_bytes, kernel.plan) == (0, kernel.plans[0])


def loads_early(kernel):
    return "cp.async" in kernel.ptx.partition("griddepcontrol.wait")[0] and "griddepcontrol" in kernel.ptx


def test_weights_are_loaded_before_the_wait_for_the_previous_kernel(new):
    def fn(x, w):
        return F.linear(F.linear(x, w).sign(), w)

    kernels = check_generated(fn, small(new, 2, 128), small(new, 128, 128))
    assert [loads_early(kernel) for kernel in kernels] == [False, True]


def test_autocast_casts_the_weights_inside_and_the_bias_before(new):
    def fn(x, w, bias):
        return F.linear(x.to(BF16), w.to(BF16), bias.to(BF16))

    kernels = check_generated(fn, *(small(new, *shape, dtype=F32) for shape in ((2, 128), (32, 128), (32,))))
    assert "dequantise" in kernels[-1].name


def test_an_activation_is_not_taken_for_a_weight_to_unpack():
    def fn(x, up, down):
        return F.linear(F.gelu(F.linear(x, up)), down)

    kernels = warpweld.explain(fn, meta(200704, 96), meta(384, 96), meta(96, 384), arch="sm_90").kernels
    assert "gelu" in kernels[0].name and not any(kernel.plan.startswith("skinny") for kernel in kernels)


def test_a_weight_that_the_program_writes_is_not_loaded_early(new):
    def fn(x, w, row, position):
        w.index_copy_(0, position, row)
        return F.linear(x, w)

    args = small(new, 2, 128), small(new, 64, 128), small(new, 1, 128), torch.tensor([3], device=new.device)
    check(fn, *args, compiled=compile(fn, **GENERATED), tolerance=0)
    *_, gemm = kernels_of(fn, *args, options=GENERATED)
    assert gemm.plan.startswith("skinny") and not loads_early(gemm)


@torch.library.custom_op("skinny::alias_free_copy", mutates_args=())
def foreign_copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


foreign_copy.register_fake(torch.empty_like)


def test_a_weight_that_another_kernel_has_just_written_is_not_loaded_early(new):
    """The emulator reports any early load that follows a kernel which is not the program's own."""

    def fn(x, w):
        return F.linear(foreign_copy(x), w)

    x, w = small(new, 2, 128), small(new, 64, 128)
    compiled, update = compile(fn, **GENERATED), torch.compile(lambda w: w.neg_(), backend="warpweld")
    assert loads_early(kernels_of(fn, x, w, options=GENERATED)[-1])
    with overrides(device=None if new.device == "cuda" else "few"):
        results = [compiled(x, update(w)) for _ in range(200 if new.device == "cuda" else 2)]
    assert_same(
        torch.stack(results[1::2]), F.linear(x, w).expand(len(results) // 2, -1, -1).contiguous(), tolerance=0
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_weights(device, seed):
    counts, failures = random_weights.run(str(seed), SimpleNamespace(device=device, gpu=device == "cuda"))
    assert not failures, failures[0]
    assert sum(counts.values()) == 1
