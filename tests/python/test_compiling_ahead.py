"""PyTorch's ways to start sooner: `aot_compile`, the cache's artifacts, and automatic precompile."""

import io
import json
import os
import subprocess
import sys
import textwrap

import pytest
import torch

import recorded_programs
import warpweld
from harness import check, compile
from warpweld.frontend import portable

thorough = pytest.mark.thorough


@pytest.fixture
def ahead(new, tmp_path):
    """Compiles for these arguments, saves, and loads."""

    def through_a_file(fn, *args, **settings):
        with torch._dynamo.config.patch(enable_aot_compile=True):
            compile(fn, **settings).aot_compile((args, {})).save_compiled_function(str(tmp_path / "saved"))
            torch.compiler.reset()
            return torch.compiler.load_compiled_function(io.BytesIO((tmp_path / "saved").read_bytes()))

    return through_a_file


def plain(x):
    return (x.sin() * 2).softmax(-1)


region = torch.compiler.nested_compile_region(plain)


def with_regions(x):
    return region(region(x))


def with_a_branch(x):
    return torch.cond(x.sum() > 0, plain, lambda x: x.cos(), (x,))


def with_a_mask(x):
    return x[x > 0].sqrt() + 1


def with_a_custom_operator(x):
    return recorded_programs.gram(x + 1) * 2


@pytest.mark.parametrize(
    ("fn", "backward", "fallbacks"),
    [
        (plain, False, 0),
        (plain, True, 0),
        (with_regions, True, 0),
        pytest.param(with_a_branch, True, 0, marks=thorough),
        pytest.param(with_a_mask, True, 1, marks=thorough),
        pytest.param(with_a_custom_operator, False, 1, marks=thorough),
    ],
)
def test_a_function_that_is_compiled_ahead_is_saved_loaded_and_called(new, ahead, fn, backward, fallbacks):
    # PyTorch 2.11 cannot load the guards that it puts on `cond`.
    settings = {"guard_filter_fn": lambda guards: [False] * len(guards)} if fn is with_a_branch else {}
    loaded = ahead(fn, new.normal(4, 8).requires_grad_(backward), **settings)
    check(fn, new.normal(4, 8), compiled=loaded, backward=backward, fallbacks=fallbacks)


def updates(a, b):
    a.add_(1)
    return b * 2


def test_a_loaded_function_still_minds_arguments_that_overlap(new, ahead):
    loaded, whole = ahead(updates, new.whole(4), new.whole(4)), new.whole(6)
    check(updates, new.whole(4), new.whole(4), compiled=loaded)
    check(updates, whole[:4], whole[2:], compiled=loaded, launches=0, fallbacks=True)


def test_what_cannot_be_saved_or_loaded_says_why(new, ahead, monkeypatch):
    with pytest.raises(warpweld.UserError, match="unknown option"):
        ahead(plain, new.normal(4), fast=True)
    with pytest.raises(warpweld.UserError, match="runs in ATen"):
        ahead(plain, torch.empty(4, device="meta"))
    digests = iter("ab")
    monkeypatch.setattr(portable, "source_digest", lambda: next(digests))
    with pytest.raises(warpweld.UserError, match="another version of warpweld"):
        ahead(plain, new.normal(4))


# In a second process, with caches of its own

PROGRAM = """
    import json, pathlib, sys, torch

    def fn(total, x, w):
        total += 1
        return (x * w).sin().sum(1)

    def call(compiled):
        whole = torch.arange(12.0, device=device)
        w = torch.ones(4, device=device, requires_grad=True)
        seen = [compiled(torch.zeros(8, device=device), whole[:8].view(2, 4), w)]
        seen[0].sum().backward()
        seen += [w.grad, compiled(whole[:8], whole[4:].view(2, 4), w)]
        return torch.cat(seen)

    device, path, is_first = sys.argv[1], pathlib.Path("saved"), not pathlib.Path("saved").exists()
{}
    torch.testing.assert_close(got, call(fn))
    import warpweld
    counters = torch._dynamo.utils.counters
    traced = counters["aot_autograd"]["total"] - counters["aot_autograd"]["autograd_cache_hit"]
    print(json.dumps(vars(warpweld.stats()) | dict(graphs=counters["stats"]["unique_graphs"], traced=traced)))
"""
BY_AOT_COMPILE = """
    torch._dynamo.config.enable_aot_compile = True
    if is_first:
        x = torch.zeros(2, 4, device=device)
        args = torch.zeros(8, device=device), x, torch.ones(4, device=device, requires_grad=True)
        compiled = torch.compile(fn, backend="warpweld", fullgraph=True).aot_compile((args, {}))
        got = call(compiled)
        compiled.save_compiled_function(str(path))
    else:
        got = call(torch.compiler.load_compiled_function(path.open("rb")))
"""
BY_ARTIFACTS = """
    if not is_first:
        assert torch.compiler.load_cache_artifacts(path.read_bytes()) and "warpweld" not in sys.modules
    got = call(torch.compile(fn, backend="warpweld"))
    if is_first:
        path.write_bytes(torch.compiler.save_cache_artifacts()[0])
"""


@thorough
@pytest.mark.parametrize(
    ("lines", "precompiles", "graphs"),
    [(BY_AOT_COMPILE, False, 0), (BY_ARTIFACTS, False, 1), (BY_ARTIFACTS, True, 0)],
    ids=["aot_compile", "artifacts", "precompile"],
)
def test_a_second_process_compiles_nothing(device, tmp_path, lines, precompiles, graphs):
    (tmp_path / "program.py").write_text(textwrap.dedent(PROGRAM.format(lines)))

    def run(name):
        caches = {
            each: str(tmp_path / name / each) for each in ("WARPWELD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
        }
        env = os.environ | caches | {"TORCH_CACHING_PRECOMPILE": str(int(precompiles))}
        done = subprocess.run(
            [sys.executable, "program.py", device], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    first, second = run("first"), run("second")
    assert first["compiles"] and first["launches"] == second["launches"]
    assert (second["compiles"], second["traced"], second["graphs"]) == (0, 0, graphs)
