"""FP8, uint16, uint32 and tfloat32 in the tile language."""

import pytest
import torch

from tile_harness import assert_equal, build, product, thorough, whole_numbers
from warpweld import tile as T

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


def gemm(left, right, transposes_b=True):
    @T.prim_func
    def kernel(
        A: T.Tensor((32, 96), left),
        B: T.Tensor((24, 96) if transposes_b else (96, 24), right),
        C: T.Tensor((32, 24), "float32"),
    ):
        with T.Kernel(1, threads=64):
            a, b = T.alloc_shared(A.shape, left), T.alloc_shared(B.shape, right)
            c = T.alloc_fragment((32, 24), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, transpose_B=transposes_b, clear_accum=True)
            T.copy(c, C)

    return kernel


@pytest.mark.parametrize(
    ("left", "right", "transposes_b", "gpu"),
    [
        (E4M3, E5M2, False, None),
        pytest.param(E4M3, E4M3, True, "sm_80", marks=pytest.mark.emulator),
        pytest.param(E5M2, E4M3, True, "sm_89", marks=[pytest.mark.emulator, pytest.mark.thorough]),
        thorough(E5M2, E5M2, True, None),
    ],
)
def test_a_product_of_fp8_is_on_the_tensor_cores_that_have_it(left, right, transposes_b, gpu, device):
    a, b = whole_numbers(device, 32, 96) / 4, whole_numbers(device, 96, 24)
    kernel = build(gemm(left, right, transposes_b), gpu)
    given = (b.T.contiguous() if transposes_b else b).to(getattr(torch, right))
    assert_equal(kernel(a.to(getattr(torch, left)), given), product(a, b))
    if device == "cpu":
        instruction = f"m16n8k32.row.col.f32.{left[7:11]}.{right[7:11]}.f32"
        assert (instruction in kernel.get_binaries()[0].ptx) == (gpu != "sm_80")


@pytest.mark.host
@pytest.mark.thorough
@pytest.mark.parametrize("arch", ["sm_89", "sm_100", "sm_120"])
def test_a_product_of_fp8_assembles(arch):
    (binary,) = build(gemm(E4M3, E4M3)).get_binaries(arch=arch)
    assert binary.cubin
    assert "mma.sync" in binary.ptx


@pytest.mark.host
def test_tfloat32_is_float32_that_the_tensor_cores_take():
    assert "mma<float>" in build(gemm(T.tfloat32, T.tfloat32)).get_kernel_source()
    assert "mma<float>" not in build(gemm(T.tfloat32, T.float32)).get_kernel_source()


@pytest.mark.parametrize("dtype", [E4M3, thorough(E5M2), thorough("float8_e8m0fnu")])
def test_fp8_is_computed_with_as_float32(dtype, device):
    @T.prim_func
    def kernel(X: T.Tensor((2, 37), dtype), Y: T.Tensor((4, 37), dtype), Z: T.Tensor((2,), "float32")):
        with T.Kernel(1):
            held = T.alloc_fragment((2, 37), dtype)
            T.copy(X, held)
            T.fill(Y[3, :], 2)
            for i in T.Parallel(37):
                Y[0, i] = held[0, i] * held[1, i] + 0.3
                Y[1, i] = held[0, i] if held[0, i] > held[1, i] else held[1, i]
                Y[2, i] = T.reinterpret(T.reinterpret(held[0, i], "uint8"), dtype)
            T.reduce_max(held, Z, dim=1)

    x = (torch.rand(2, 37, device=device) * 9 + 0.1).to(getattr(torch, dtype))
    (y, z), (a, b) = build(kernel, out_idx=[1, 2])(x), x.float()
    assert_equal(y.float(), torch.stack([a * b + 0.3, a.maximum(b), a, a * 0 + 2]).to(x.dtype).float())
    assert_equal(z, x.float().amax(1))


@pytest.mark.parametrize("bits", [16, 32])
def test_unsigned_arithmetic_wraps_and_compares_without_a_sign(bits, device):
    dtype, top = f"uint{bits}", 2**bits

    @T.prim_func
    def kernel(
        X: T.Tensor((1, 5), dtype),
        step: T.dtype(dtype),
        Y: T.Tensor((9, 5), "int64"),
        Total: T.Tensor((1,), dtype),
    ):
        with T.Kernel(1):
            for i in T.Parallel(5):
                x = X[0, i]
                for row, value in enumerate(
                    [x + step, x * x, x >> 3, x // 7, ~x, x > 5, x + T.int32(-9), T.popcount(x)]
                ):
                    Y[row, i] = value
                T.atomic_max(Total[0], x)
            T.reduce_min(X, Y[8, 0:1])

    values = [top - 1, top // 2, 3, top - 1000, 77]
    x, total = (torch.tensor(each, device=device).to(getattr(torch, dtype)) for each in ([values], [4]))
    got = build(kernel, out_idx=2)(x, top - 2, total).tolist()
    wanted = [
        [(v - 2) % top, v * v % top, v >> 3, v // 7, top - 1 - v, v > 5, v - 9, v.bit_count()] for v in values
    ]
    assert got[:8] == [list(row) for row in zip(*wanted, strict=True)]
    assert (got[8][0], total.long().item()) == (3, top - 1)
