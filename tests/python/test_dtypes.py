"""Integer arithmetic, promotion and casts."""

import pytest
import torch

from harness import BF16, F16, F32, F64, I32, I64, check, check_calls, name_of
from warpweld._testing import overrides


def test_integer_division_signs(new):
    """Floor division or remainder of negative integers follows C and rounds towards zero."""

    def fn(a, b):
        by_tensor = a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b)
        return *by_tensor, a // 4, a % 4, a // -3, a % -3

    def operands(dtype, limit):
        return new.integers(-limit, limit, 97, 1, dtype=dtype), new.of([-7, -2, -1, 1, 3, 8], dtype)

    check_calls(fn, [operands(torch.int8, 100), operands(torch.int32, 2**30), operands(torch.int64, 2**60)])


@pytest.mark.emulator
@pytest.mark.parametrize("dtype", [I32, I64], ids=name_of)
def test_an_integer_division_keeps_the_mask_of_its_divisor(new, dtype):
    """Only the optimiser that NVRTC has for sm_100 and later dropped it."""

    def fn(a, b):
        a, b = a[::2], b[::2]
        return torch.cat([a % b, a]), a.div(b, rounding_mode="trunc").sum()

    with overrides(device="sm_120"):
        check(fn, new.integers(-99, 99, 13, dtype=dtype), new.integers(1, 9, 13, dtype=dtype))


def test_narrow_integers_wrap(new):
    """An 8- or 16-bit intermediate stays wide in a register and does not wrap."""

    def fn(a, b):
        return (a + b).int(), (a * b).float(), -a < b, (a - b).abs().sum(1), (a + a).amax(0)

    def full_range(dtype):
        return new.integers(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, 9, 150, dtype=dtype)

    check_calls(
        fn, [(full_range(t), full_range(t)) for t in (torch.uint8, torch.int8, torch.int16)], exact=True
    )


def test_boolean_arithmetic(new):
    """Booleans are computed as bytes, so True + True is 2 or 0 and 256 becomes False."""

    def fn(a, b, counts):
        pointwise = (a + b).int(), (a * b).float(), (~a).long(), counts.bool(), (counts * 0.125).bool()
        return *pointwise, a.sum(1), a.sum(1, dtype=torch.bool), a.any(1), a.all(1)

    a, b = (new.integers(0, 2, 4, 512, dtype=torch.bool) for _ in range(2))
    a[0], a[1] = True, False
    check_calls(fn, [(a, b, new.of([0, 1, 2, 256, -256, 65536], torch.int32))], exact=True)


def test_scalar_promotion(new):
    """A Python number or a 0-d tensor is promoted as though it had dimensions."""

    def fn(x, n, real, whole):
        compared = x == 0.7, x > 0.7, x <= 0.7
        return *compared, x * real, n + whole, n * real, n / 2, n + x, real * whole, real.mean(0)

    def arguments(dtype):
        x = new.normal(70, dtype=dtype)
        x[::3] = 0.7
        return x, new.integers(0, 100, 70, dtype=torch.uint8), new.of(1.3, F64), new.of(9, torch.int64)

    check_calls(fn, [arguments(BF16), arguments(F16), arguments(F32)])


def test_explicit_casts_round(new):
    """A cast to 16 bits and back is dropped, or does not round as eager does."""

    def fn(x):
        coarse, half = x.to(BF16).float(), x.to(F16).float()
        return coarse, half, x - coarse, half.isinf(), coarse.amax()

    edges = new.of([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 65519.0, 65520.0, -1e5, 3e-6, 1e-9])
    check_calls(fn, [(torch.cat((new.normal(995) * 30, edges)),)], exact=True)


def test_evenly_spaced_numbers_between_fractions(new):
    def fn(x):
        return tuple(x + torch.linspace(4.3, 0, 50, dtype=dtype, device=x.device) for dtype in (I32, None))

    check(fn, new.normal(50), fallbacks=1)
