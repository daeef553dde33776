"""`x.view(dtype)`."""

import pytest
import torch

from harness import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, check, name_of

EVERY_WORD = torch.arange(-(2**15), 2**15, dtype=I32).short()


@pytest.mark.parametrize("dtype", [U8, I16, I32, I64, F32, F64], ids=name_of)
def test_a_view_as_wider_or_narrower_elements_fuses(new, dtype):
    def fn(x):
        return tuple((x * 2)[:, 8:].view(other).flip(1) for other in (I8, I16, I32, I64, F32, F64))

    x = new.normal(5, 40, dtype=dtype) if dtype.is_floating_point else new.integers(-99, 99, 5, 40).to(dtype)
    check(fn, x, exact=True)
    check(lambda x: x.view(I32).sum(1), x, launches=1)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=name_of)
def test_the_bits_of_every_computed_16_bit_float(new, dtype):
    x = EVERY_WORD.view(dtype).to(new.device)
    check(lambda x: (-x).view(I16) ^ 1, x[~x.isnan()], launches=1)


@pytest.mark.parametrize("dtype", [F16, BF16, BOOL], ids=name_of)
def test_bits_survive_a_dtype_in_which_they_mean_nothing(new, dtype):
    check(lambda x: (x + 1).view(dtype)[2:].view(I16) - 1, EVERY_WORD.to(new.device))


def test_rounding_by_hand_is_one_kernel(new):
    def fn(x, noise):
        return (((x * 3).view(I32) + noise) & -65536).view(F32).to(BF16)

    check(fn, new.normal(9, 77, offset=1), new.integers(0, 65536, 9, 77, dtype=I32), launches=1, exact=True)


def test_a_write_through_a_view_reaches_the_argument(new):
    def fn(x):
        before = x.view(I32).flip(1)
        x.view(I32).bitwise_and_(-256)
        return before

    check(fn, new.normal(9, 300, offset=3), exact=True)


def test_a_returned_view_shares_its_memory(new):
    def fn(x):
        y = x + 1
        return y, y.view(I32)

    y, bits = torch.compile(fn, backend="warpweld")(new.normal(40))
    assert bits.data_ptr() == y.data_ptr() and bits.dtype == I32
