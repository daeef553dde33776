import math

import torch

from harness import BF16, check, check_calls, compile, counted, kernels_of


def rotate(x, turns, start):
    """Llama's rotary embedding."""
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    turn = torch.view_as_complex(turns)[start : start + x.shape[1]].view(1, x.shape[1], 1, -1)
    return torch.view_as_real(pairs * turn).flatten(3).type_as(x)


def test_a_rotary_embedding_is_one_kernel(new):
    args = new.normal(2, 5, 3, 16, dtype=BF16), new.normal(9, 8, 2), 2
    assert len(kernels_of(rotate, *args)) == 1
    check(rotate, *args, backward=True)
    check_calls(rotate, [(new.normal(2, n, 3, 16), new.normal(9, 8, 2), 1) for n in (4, 6)], dynamic=True)


def test_arithmetic_and_its_gradients(new):
    def fn(a, b):
        z, w = torch.complex(a, b), torch.polar(b.abs(), a)
        y = torch.sub(z * w.conj() + 2j, -z / (w + 3), alpha=0.5) * a
        return y.abs(), y.imag * 2, y.real + y.detach().sgn().real

    check(fn, new.normal(4, 6), new.normal(6), backward=True, tolerance=1e-4)


def test_the_gradient_of_a_product_with_a_complex_number(new):
    def fn(pairs):
        return torch.view_as_real(torch.view_as_complex(pairs).t().reciprocal() * (2 + 3j))

    # On a GPU, autograd holds the number as a tensor of the host's, which ATen multiplies by.
    check(fn, new.normal(4, 3, 2), backward=True, fallbacks=0 if new.device == "cpu" else None)


def test_complex_arguments_and_results_keep_eagers_strides_and_special_values(new):
    def fn(z, w):
        return z.transpose(0, 1) * w.conj() + 1, z / w[:, None], z.angle()

    z = torch.view_as_complex(new.normal(3, 5, 2))
    w = torch.view_as_complex(new.of([[0, 0], [1e30, 1e30], [math.nan, 1]]))
    with counted():
        results = compile(fn)(z, w)
    for got, wanted in zip(results, fn(z, w), strict=True):
        torch.testing.assert_close(got, wanted, check_stride=True, equal_nan=True)


def test_a_complex_result_can_be_updated_and_a_complex_argument_is(new):
    def fn(z, w):
        w.mul_(2j)
        return z * w

    z, w = (torch.view_as_complex(new.normal(6, 2)) for _ in range(2))
    outcomes = []
    for each in (fn, compile(fn)):
        leaf, written = z.clone().requires_grad_(), w.clone()
        result = each(leaf, written).mul_(3)
        result.abs().sum().backward()
        outcomes.append((result.detach(), written, leaf.grad))
    torch.testing.assert_close(*outcomes)
