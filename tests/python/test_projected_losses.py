"""A projection onto a large vocabulary, with its loss."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import random_losses
import warpweld
from harness import BF16, check, compile, largest_allocation
from warpweld._testing import overrides
from warpweld.frontend import epilogues

LOSSES = {
    "plain": lambda z, labels: F.cross_entropy(z.float(), labels),
    "capped_smoothed_per_token": lambda z, labels: F.cross_entropy(
        30 * torch.tanh(z.float() / 30), labels, reduction="none", label_smoothing=0.1
    ),
    "by_hand": lambda z, labels: z.float().logsumexp(-1) - z.gather(-1, labels.clamp(0)[:, None])[:, 0],
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


def projected(loss):
    return lambda x, w, labels: loss(F.linear(x, w), labels)


def explain(loss, tokens, backward, classes=128256, matmul="auto"):
    x, w = (
        torch.empty(rows, 2048, dtype=BF16, device="meta", requires_grad=backward)
        for rows in (tokens, classes)
    )
    labels = torch.empty(tokens, dtype=torch.int64, device="meta")
    return warpweld.explain(
        projected(loss), x, w, labels, backward=backward, arch="sm_90", options={"matmul": matmul}
    )


@pytest.mark.host
@each_loss
def test_a_loss_is_the_epilogue_of_its_projection_and_stores_no_logits(loss):
    report = explain(loss, 4096, backward=False)
    assert [kernel.name.startswith("matmul") for kernel in report.kernels].count(True) == 1
    assert not report.library_calls
    assert sum(kernel.bytes_moved for kernel in report.kernels) < 2 * 128256 * (2048 + 256)


@pytest.mark.host
def test_saved_logits_are_read_only_by_the_backward_pass():
    forward = [
        kernel for kernel in explain(LOSSES["plain"], 4096, backward=True).kernels if not kernel.backward
    ]
    assert sum(kernel.bytes_moved for kernel in forward) < 2 * 128256 * (2048 + 4096 + 256)


def bytes_outside_gemms(report):
    return sum(kernel.bytes_moved for kernel in report.kernels if kernel.scheduler != "matmul")


@pytest.mark.host
@pytest.mark.parametrize(
    ("name", "classes", "matmul"),
    [
        ("plain", 128256, "auto"),
        ("by_hand", 128256, "auto"),
        ("capped_smoothed_per_token", 50257, "generated"),
    ],
)
def test_no_pass_goes_over_saved_logits(name, classes, matmul):
    report = explain(LOSSES[name], 4096, backward=True, classes=classes, matmul=matmul)
    assert bytes_outside_gemms(report) < 4096 * classes / 10
    assert "prologue_matmul" in [kernel.name for kernel in report.kernels]


@pytest.mark.host
@pytest.mark.parametrize("name", ["capped_smoothed_per_token", "by_hand"])
def test_no_pass_goes_over_logits_that_are_computed_again(monkeypatch, name):
    monkeypatch.setattr(epilogues, "MOST_SAVED_LOGIT_BYTES", 0)
    assert bytes_outside_gemms(explain(LOSSES[name], 2048, backward=True)) < 2048 * 128256 / 10


@each_loss
def test_huge_logits_are_computed_again_in_bands(new, monkeypatch, loss):
    monkeypatch.setattr(epilogues, "MOST_SAVED_LOGIT_BYTES", 0)
    tokens, classes = 128, 1000
    x, w, labels = (
        new.normal(tokens, 16, dtype=BF16),
        new.normal(classes, 16, dtype=BF16) / 4,
        new.integers(0, classes, tokens),
    )
    labels[::5] = -100
    with overrides(device="few"):
        compiled = compile(projected(loss), matmul="generated")
        check(projected(loss), x, w, labels, compiled=compiled, backward=True)
        largest = largest_allocation(
            lambda: compiled(x.requires_grad_(), w.requires_grad_(), labels).sum().backward()
        )
    assert 0 < largest < tokens * classes


@pytest.mark.emulator
def test_a_label_out_of_range_is_an_error(new):
    x, w, labels = (
        new.normal(8, 16, dtype=BF16),
        new.normal(600, 16, dtype=BF16),
        new.of([600] * 8, torch.int64),
    )
    with pytest.raises(warpweld.Error, match="index out of range"):
        compile(projected(LOSSES["plain"]), matmul="generated")(x, w, labels)


@pytest.mark.gpu
def test_many_tokens_need_little_memory():
    x, w = (
        torch.randn(rows, 2048, dtype=BF16, device="cuda").div_(8).requires_grad_()
        for rows in (65536, 128256)
    )
    labels, compiled = torch.randint(128256, (65536,), device="cuda"), compile(projected(LOSSES["plain"]))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compiled(x, w, labels).backward()
    assert torch.cuda.max_memory_allocated() - before < 4.2 * 2**30
    few = x[:256].detach().requires_grad_()
    F.cross_entropy(F.linear(few, w.detach()).float(), labels[:256]).backward()
    torch.testing.assert_close(x.grad[:256].float() * 65536, few.grad.float() * 256, rtol=0.02, atol=0.002)


@pytest.mark.parametrize("seed", range(6))
def test_random_losses(device, seed):
    counts, failures = random_losses.run(str(seed), SimpleNamespace(device=device))
    assert not failures, failures[0]
    assert counts == {"right in kernels": 1}
