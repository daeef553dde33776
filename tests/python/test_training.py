"""What surrounds the kernels in a real program: saved tensors, libraries, optimizers, caches, odd graphs."""

import inspect
import io
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import warpweld
from harness import (
    BF16,
    F16,
    F64,
    assert_same,
    check,
    check_calls,
    compile,
    counted,
    run_python,
    twins,
)
from judging import without_dynamo
from warpweld import progress
from warpweld._testing import overrides


def bytes_saved(fn, *args):
    """Beyond the arguments, for the backward pass."""
    storages = set()
    for arg in args:
        arg.requires_grad_(arg.is_floating_point())
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: storages.add(x.untyped_storage()) or x, lambda x: x
    ):
        compile(fn)(*args)
    return sum(storage.nbytes() for storage in storages - {arg.untyped_storage() for arg in args})


def test_norms_and_cross_entropy_save_only_statistics(new):
    x, vector = new.normal(16, 512, dtype=BF16), new.normal(512, dtype=BF16)
    assert bytes_saved(lambda x, w: F.gelu(F.layer_norm(x, (512,), w)), x, vector) <= 16 * 8
    assert bytes_saved(lambda x, t: F.cross_entropy(x.float(), t), x, new.integers(0, 512, 16)) <= 17 * 8
    image = new.channels_last(4, 8, 16, 16)
    assert bytes_saved(lambda x: F.batch_norm(x, None, None, training=True).relu(), image) <= 8 * 8


def test_checkpointing_repeats_even_matrix_products(new):
    def fn(x, w):
        return checkpoint(lambda x: ((x @ w).tanh() @ w).sin(), x, use_reentrant=False)

    check(fn, new.normal(5, 8, dtype=F64), new.normal(8, 8, dtype=F64), backward=True)
    assert bytes_saved(fn, new.normal(5, 8), new.normal(8, 8)) == 0


def test_the_backward_pass_recomputes_nothing_from_an_argument_that_was_overwritten(new):
    def body(x, activation, counter):
        activation.mul_(x)
        scaled = x * (counter + 1)
        counter.mul_(3)
        return scaled + activation

    def with_arguments(fn):
        return lambda x: fn(x, x.sin(), x.detach().cos())

    check(with_arguments(body), new.normal(5, 7), compiled=with_arguments(compile(body)), backward=True)


@pytest.mark.parametrize("budget", [1.0, 0.3, 0.0])
def test_a_buffer_that_is_read_and_then_updated_gives_its_old_value_to_the_gradient(new, budget):
    def fn(x, levels, counts):
        level, count = levels.detach(), counts.detach()
        y = (x * level[1].exp() / count.sqrt()).sin()
        level.lerp_(x[:3].detach(), 0.5)
        count.add_(1)
        return y * level[0].cos(), level.clone()

    def observe(run, x, *buffers):
        results = run(x.requires_grad_(), *buffers)
        return *results, *buffers, *torch.autograd.grad(results[0].sum(), x)

    args = new.normal(40, 24), new.normal(3, 24), new.of(2.0)
    with torch._functorch.config.patch(activation_memory_budget=budget), counted():
        for got, want in zip(observe(compile(fn), *twins(args)), observe(fn, *twins(args)), strict=True):
            assert_same(got, want, tolerance=1e-4)


MASKS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "in ATen": lambda x: x * torch.poisson(torch.ones_like(x)),
    "in ATen with two results": lambda x: -F.rrelu(-x, 0.5, 2, training=True),
}


@pytest.mark.parametrize("budget", [0.3, 0.0])
@pytest.mark.parametrize("masked", MASKS.values(), ids=MASKS)
def test_random_numbers_are_not_drawn_again_under_a_memory_budget(new, masked, budget):
    def fn(x, w):
        for _ in range(3):
            x = masked(x @ w)
        return x

    x = torch.ones(64, 16, device=new.device, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget), counted(fallbacks=None):
        y = compile(fn)(x, torch.eye(16, device=new.device, requires_grad=True))
        y.sum().backward()
    assert_same(x.grad, y.detach())  # With these arguments, both are the product of the masks.


@pytest.mark.parametrize(("dtype", "scale"), [(F16, 2.0**15), (BF16, 1.0)])
def test_a_float32_region_inside_autocast_has_a_float32_backward_pass(new, dtype, scale):
    def head(x, w):
        with torch.autocast(new.device, enabled=False):
            return (x @ w).sin()

    x, w = new.normal(8, 16), new.normal(16, 4).requires_grad_()
    with torch.autocast(new.device, dtype), counted():
        results = compile(head)(x, w), head(x, w)
    upstream = new.normal(8, 4) * scale
    assert_same(*(torch.autograd.grad(y, w, upstream)[0] for y in results), tolerance=1e-4)


def test_a_backward_pass_keeps_its_dtypes_when_only_it_is_called_under_autocast(new):
    def fn(x, w):
        return (x @ w).sin().sum()

    x, w = new.normal(8, 16), new.normal(16, 4).requires_grad_()
    loss = compile(fn)(x, w)
    with torch.autocast(new.device, BF16), counted():
        (got,) = torch.autograd.grad(loss, w)
    assert_same(got, torch.autograd.grad(fn(x, w), w)[0], tolerance=1e-4)


def test_compiled_autograd_hands_over_a_whole_backward_pass(new):
    x = new.normal(9).requires_grad_()
    loss = x.sin().sum()
    with counted(), torch._dynamo.compiled_autograd._enable(torch.compile(backend="warpweld")):
        loss.backward()
    assert_same(x.grad, x.detach().cos())


def test_a_retained_graph_runs_backward_twice(new):
    x = new.normal(6, 6).requires_grad_()
    y = compile(lambda x: (x @ x).sin().sum())(x)
    (first,) = torch.autograd.grad(y, x, retain_graph=True)
    assert_same(torch.autograd.grad(y, x)[0], first, exact=True)


def test_explain_has_a_backward_pass_on_the_meta_device():
    logits, targets = torch.empty(64, 1000, device="meta"), torch.empty(64, dtype=torch.int64, device="meta")
    assert any(
        kernel.backward
        for kernel in warpweld.explain(F.cross_entropy, logits, targets, backward=True).kernels
    )


def test_explain_goes_on_after_a_graph_break_and_restores_the_arguments(new):
    def fn(x):
        x.add_(1)
        return x.softmax(0) if x.sum() > -100 else x

    x = new.normal(9)
    before = x.clone()
    with counted(launches=0):
        assert any("persistent" in kernel.scheduler for kernel in warpweld.explain(fn, x).kernels)
    assert_same(x, before, exact=True)


@pytest.mark.parametrize("backward", [False, True])
def test_a_convolution_keeps_eagers_layout_and_fuses_its_bias(new, backward):
    def fn(x, weight, bias):
        return F.conv2d(F.silu(F.conv2d(x, weight, bias, padding=1)), weight)

    x, weight, bias = (new.normal(*shape, dtype=BF16) for shape in ((2, 8, 6, 7), (8, 8, 3, 3), (8,)))
    check(fn, x, weight / 8, bias, backward=backward, tolerance=0.06)


@pytest.mark.parametrize("dynamic", [False, True])
def test_convolutions_train_on_channels_last_tensors_that_are_saved_once(new, dynamic):
    def fn(x, wide, pointwise, depthwise):
        y = F.batch_norm(F.conv2d(x, wide, padding=1), None, None, training=True).tanh()
        z = F.conv2d(F.avg_pool2d(y, 2), pointwise)
        return F.conv2d(z.tanh(), depthwise, groups=16, padding=1), z

    args = [
        new.normal(*shape, dtype=BF16) / 4
        for shape in ((2, 3, 6, 8), (8, 3, 3, 3), (16, 8, 1, 1), (16, 1, 3, 3))
    ]
    fast, saved = compile(fn, dynamic=dynamic), []
    check(fn, *args, compiled=fast, backward=True, tolerance=0.06)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        fast(*(each.requires_grad_() for each in args))
    images = [each for each in saved if each.shape == (2, 8, 6, 8) or each.shape == (2, 8, 3, 4)]
    assert images and all(each.is_contiguous(memory_format=torch.channels_last) for each in images)


@pytest.mark.parametrize("is_needed_later", [False, True])
def test_an_activation_overwrites_a_product_only_if_nothing_else_needs_it(new, is_needed_later):
    def fn(x, w):
        product = x @ w
        result = F.gelu(product) @ w
        return result, product[:2] @ result[:64] if is_needed_later else result.sum()

    args = new.normal(1024, 64), new.normal(64, 64) / 8
    with overrides(device="tiny"):
        check(fn, *args)
        activation = warpweld.explain(fn, *args).kernels[0]
    assert ("__restrict__ in" in activation.source) == is_needed_later


def test_later_kernels_start_early_and_load_coherently():
    x = torch.empty(64, 64, device="meta")
    first, second = warpweld.explain(lambda x: (x.sin() @ x).softmax(1), x).kernels
    assert "griddepcontrol" not in first.ptx
    assert "griddepcontrol.wait" in second.ptx and "ld.global.nc" not in second.ptx
    assert "griddepcontrol" not in warpweld.explain(lambda x: (x @ x).sin(), x, arch="sm_80").kernels[0].ptx


def test_a_norm_saves_its_input_in_the_layout_that_the_gradient_arrives_in(new):
    def fn(x, weight):  # As a group norm is on a GPU: its result is contiguous.
        return F.silu(F.group_norm(x.contiguous(), 4, weight))

    args = new.channels_last(3, 32, 16, 24, dtype=BF16), new.normal(32, dtype=BF16)
    # On a GPU, eager applies statistics that it has rounded to bfloat16. That alone moves one gradient by 0.07.
    check(fn, *args, backward=True, tolerance=0.08)
    kernels = warpweld.explain(fn, *(each.to("meta") for each in args), backward=True).kernels
    large = [each for each in kernels if each.bytes_moved > args[0].nbytes]
    assert len(large) == 3 and sum(each.bytes_moved for each in large) < 9.1 * args[0].nbytes


def test_an_optimizer_step_with_clipping_is_eagers(new):
    def run(wrap):
        torch.manual_seed(0)
        parameters = [nn.Parameter(torch.randn(3 + i, 7, device=new.device)) for i in range(6)]
        optimizer = torch.optim.AdamW(parameters, lr=0.1, foreach=True)

        @wrap
        def step():
            nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()

        for _ in range(3):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            step()
        return parameters

    with counted():
        torch.testing.assert_close(run(torch.compile(backend="warpweld")), run(lambda step: step))


def test_operators_on_lists_keep_the_factor_of_each_tensor(new):
    def fn(first, second, rate):
        return (
            torch._foreach_sub(first, second, alpha=2.5),
            torch._foreach_add(first, rate, alpha=-3),
            torch._foreach_addcdiv(first, second, first, [0.5, -4]),
            torch._foreach_lerp(first, second, [0.1, 0.9]),
            torch._foreach_pow(1.5, second),
            torch._foreach_norm(first, 1),
        )

    check(fn, *([new.normal(33), new.normal(4, 9)] for _ in range(2)), new.of(0.7))


def test_hundreds_of_tensors_are_updated_in_a_handful_of_launches(new):
    def step(weights, gradients):
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        torch._foreach_add_(weights, torch._foreach_div(gradients, norm), alpha=-0.1)

    lists = [[new.normal(size) for size in (*range(5, 700, 7), *[33] * 20, 1 << 17)] for _ in range(2)]
    before = warpweld.stats().launches
    check(step, *lists, compiled=warpweld.jit(step))
    assert warpweld.stats().launches - before <= 7


@pytest.mark.emulator
def test_weights_mapped_at_an_odd_address_are_read():
    weights = torch.frombuffer(bytearray(range(41)), dtype=torch.float32, offset=1)
    with counted():
        assert_same(warpweld.jit(torch.neg)(weights), -weights, exact=True)


def test_an_assignment_to_an_argument_writes_only_its_slice(new):
    def fn(cache, newest, position):
        cache[:, position] = newest
        cache[:, 1:-1:500] = cache[:, 2::500] + 1

    cache, newest = new.normal(3, 1002, 8), new.normal(3, 8)
    check_calls(fn, [(cache, newest, position) for position in (2, 501, -1)], dynamic=True, exact=True)
    assert (
        sum(kernel.bytes_moved for kernel in warpweld.explain(fn, cache, newest, 2).kernels)
        < cache.nbytes / 20
    )


def test_sizes_that_depend_on_data_go_to_aten_and_the_rest_fuses(new):
    def fn(x):
        chosen = x[x.sin() > 0]
        return chosen * 2, (chosen.sum() + x).exp() * chosen.shape[0], x * x.argmax().item()

    check_calls(fn, [(new.normal(9),), (new.normal(9),)], fallbacks=True)


def test_a_size_that_depends_on_data_can_be_sliced_even_if_it_is_zero_or_one(new):
    def fn(x):
        places, kept = (x > 0).nonzero(), x[x > 0]
        return places[:-1] * 2, kept[1:].cumsum(0), x / (1 + kept[-2:].sum())

    none = -new.normal(5, 6).abs()
    one = none.clone()
    one[2, 3] = 1
    check_calls(fn, [(new.normal(5, 6),), (none,), (one,)], fallbacks=True)


def test_gradients_flow_through_sizes_that_depend_on_data(new):
    def fn(x, kept):
        rows = F.dropout(F.layer_norm(x[kept], (7,)), 0.0)
        return rows.log_softmax(1).square().sum(0)

    masks = ([1, 0, 1, 1], [0, 0, 1, 0], [0, 0, 0, 0])
    calls = [(new.normal(4, 7, dtype=F64), new.of(mask, torch.bool)) for mask in masks]
    check_calls(fn, calls, backward=True, fallbacks=True)


def test_arithmetic_on_dynamic_sizes(new):
    def fn(x):
        rows, columns = x.shape
        return (
            x[: rows // 2, -3:] * columns**-0.5,
            x.new_full((rows * columns,), rows / 3),
            x.flatten()[rows:].cumsum(0),
        )

    check_calls(
        fn, [(new.normal(*shape),) for shape in ((6, 9), (11, 4), (7, 30))], dynamic=True, backward=True
    )


def test_a_custom_operator_may_write_to_its_argument(new):
    @torch.library.custom_op("warpweld_tests::double_", mutates_args=["x"])
    def double_(x: torch.Tensor) -> None:
        x.mul_(2)

    def fn(x):
        before = x + 1
        double_(x)
        return before * x

    check(fn, new.normal(9), fallbacks=1)


def test_a_custom_operator_is_called_below_autograd(new):
    @torch.library.custom_op("warpweld_tests::cubed", mutates_args=[])
    def cubed(x: torch.Tensor) -> torch.Tensor:
        callers.append({frame.function for frame in inspect.stack(0)})
        return x**3

    cubed.register_fake(torch.empty_like)
    cubed.register_autograd(
        lambda ctx, gradient: 3 * ctx.saved_tensors[0] ** 2 * gradient,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    callers = []
    check(lambda x: cubed(x + 1), new.normal(9), backward=True, fallbacks=1)
    assert ["autograd_impl" in names for names in callers] == [True, False]  # Eager's call, and ours.


def test_a_write_waits_for_a_view_that_aten_holds(new):
    def fn(x):
        turned = torch.view_as_real(torch.view_as_complex(x).exp())
        x.add_(1)
        return turned + 1

    check(fn, new.normal(5, 2), fallbacks=True)


def test_a_graph_that_swaps_a_storage_runs_in_aten(new):
    def fn(x, y):
        x.set_(y.sin())
        return (x + y,)

    check(fn, new.normal(5), new.normal(5), compiled=without_dynamo(fn), launches=0, fallbacks=True)


def test_a_terminal_hears_of_long_work_and_is_left_clean(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    with progress.showing("tracing"):
        pass
    assert not terminal.getvalue()
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0)
    with progress.showing("tracing"):
        while not terminal.getvalue():
            time.sleep(0.01)
    assert "warpweld: tracing" in terminal.getvalue()
    assert terminal.getvalue().endswith("\r\x1b[K")


def test_a_second_process_traces_no_graph_again(device, tmp_path):
    script = f"""
        import torch
        fast = torch.compile(lambda x: torch.nn.functional.dropout(x, 0.0).softmax(1).square(), backend="warpweld", dynamic=True)
        x = torch.arange(12.0, device="{device}").view(3, 4).requires_grad_()
        fast(x).sum().backward()
        print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"], x.grad.tolist())
    """
    first, second = (run_python(script, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert first.stdout.startswith("0 "), first.stderr
    assert second.stdout == "1" + first.stdout[1:], second.stderr


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_hook_may_hand_back_saved_tensors_in_another_layout(new, dynamic):
    def fn(a, b, c, d):
        return (a * b * c * d).sin()

    def gradients(run, arguments):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
            result = run(*arguments)
        return torch.autograd.grad(result.sum(), arguments)

    views = (
        new.normal(5, 4).t(),
        new.normal(4, 20)[:, 3:13:2],
        new.normal(5).expand(4, 5),
        new.normal(8).unfold(0, 5, 1),
    )
    arguments = [each.requires_grad_() for each in views]
    with counted():
        for got, want in zip(
            gradients(compile(fn, dynamic), arguments), gradients(fn, arguments), strict=True
        ):
            assert_same(got, want, strides=False)
