"""uint16 and uint32. ATen has few operators for them, so most references are computed in int64."""

import pytest
import torch

from harness import assert_same, check_against_cpu, compile, counted

pytestmark = pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32], ids=str)


@pytest.fixture
def numbers(new, dtype):
    top = torch.iinfo(dtype).max
    return new.of([0, 1, 2, 7, 255, 256, top // 2, top // 2 + 1, top - 1, top], torch.int64)


def test_they_are_moved_and_cast(new, numbers, dtype):
    def fn(x, signed, rows):
        wide = x.expand(10, 10).t().contiguous()
        return (
            torch.cat([wide[rows], torch.full_like(wide, torch.iinfo(dtype).max)]),
            [
                x.to(each)
                for each in (torch.bool, torch.int8, torch.int32, torch.int64, torch.half, torch.float)
            ],
            (x.double() * 0.75).to(dtype),
            signed.to(dtype).long(),
            x.view(torch.uint8) + 1,
            (signed + 1).view(dtype).long(),
        )

    signed = new.of([-128, -2, 0, 5, 126, -7, 3, 1], torch.int8)
    check_against_cpu(fn, numbers.to(dtype), signed, new.of([9, -2, 0], torch.int64), exact=True)


def test_arithmetic_wraps_and_order_has_no_sign(numbers, dtype):
    def fn(x):
        a, b = x[:, None], x[1:]
        pairs = a + b, a - b, a * b, a // b, a % b, a >> 3, a << 3, a ^ b, ~a, torch.maximum(a, b)
        return *pairs, a < b, b.amin(), x.amax(), x.argmax(), x.sum(dtype=torch.int64)

    with counted():
        results = compile(fn)(numbers.to(dtype))
    for got, want in zip(results, fn(numbers), strict=True):
        assert_same(got, want.to(got.dtype))


def test_an_argument_is_updated(new, numbers, dtype):
    def fn(x, places, values):
        x[2:4] = values[:2]
        return x.index_add_(0, places, values)

    x, places = numbers.to(dtype), new.of([9, 9, 2, 0], torch.int64)
    with counted():
        compile(fn)(x, places, numbers[6:].to(dtype))
    assert_same(x, fn(numbers.clone(), places, numbers[6:]).to(dtype))
