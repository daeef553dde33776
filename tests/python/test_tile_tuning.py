"""The examples, and choosing among configurations."""

import runpy
from pathlib import Path

import pytest
import torch

import warpweld
from harness import assert_same, counted
from warpweld import tile as T
from warpweld.tile.autotuner import AutoTuner, autotune, set_autotune_inputs

EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "tile").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_agrees_with_pytorch(example):
    with counted():
        runpy.run_path(str(example), run_name="__main__")


def doubling(n, block=32, factor=2):
    @T.prim_func
    def kernel(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, block), threads=32) as b:
            tile = T.alloc_shared((block,), "float32")
            T.copy(x[b * block], tile)
            for i in T.Parallel(block):
                y[b * block + i] = tile[i] * factor

    return kernel


def test_configurations_that_fail_or_are_wrong_are_passed_over(new):
    configs = [{"block": 1 << 20}, {"block": 0}, {"block": 64, "factor": 3}, {"block": 64}]
    tuned = autotune(configs=configs, ref_prog=lambda x: x * 2, rep=1, warmup=1)(T.jit(doubling, out_idx=1))
    kernel, x = tuned(100), new.normal(100)
    assert kernel.config == {"block": 64}
    assert tuned(100) is kernel
    assert_same(kernel(x), x * 2)
    with pytest.raises(
        warpweld.UserError, match=r"(?s)none of the 3 configurations works.*differs from the reference"
    ):
        tuned(100, factor=5)


def test_given_values_are_not_tuned_and_given_inputs_are_not_touched(new):
    tuned = T.autotune(configs=lambda n, **_: [{"block": 64}], rep=1, warmup=1)(T.jit(doubling))
    assert tuned(100, block=32).config is None
    size, x, y = T.dynamic("n"), new.normal(100), new.normal(100)
    with pytest.raises(warpweld.UserError, match="set_autotune_inputs"):
        tuned(size)
    before = y.clone()
    with set_autotune_inputs(x, y):
        assert tuned(size).config == {"block": 64}
    assert_same(y, before)


def test_a_function_of_tensors_is_tuned_by_its_first_call(new):
    @T.autotune(configs=[{"threads": 2048}, {"threads": 64}], rep=1, warmup=1)
    @T.jit
    def increment(x, threads=32):
        x: T.Tensor[[int], "float32"]
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(len(x)):
                x[i] += threads

    x = torch.zeros(5, device=new.device)
    increment(x)
    torch.compile(lambda x: increment(x), backend="warpweld", fullgraph=True)(x)
    assert x.tolist() == [128] * 5


def test_tuning_under_a_tracer_runs_on_real_tensors(new):
    tuned = T.autotune(configs=[{"factor": 3}, {"factor": 2}], ref_prog=lambda x: x * 2, rep=1, warmup=1)(
        T.jit(doubling, out_idx=1)
    )
    x = new.normal(100)
    assert_same(warpweld.jit(lambda x: tuned(len(x))(x))(x), x * 2)


@pytest.mark.gpu
def test_the_fastest_configuration_wins():
    tuner = AutoTuner.from_kernel(
        lambda block: doubling(1 << 22, block), [{"block": 2}, {"block": 1024}, {"block": 4}]
    )
    result = (
        tuner.set_compile_args(out_idx=-1).set_profile_args(ref_prog=lambda x: x * 2).run(warmup=1, rep=2)
    )
    assert result.config == {"block": 1024}
    assert 0 < result.latency < 1 and 0 < result.ref_latency < 1
    # Other tests share the GPU, and can only make a time longer.
    quickest = result.kernel.get_profiler().do_bench(warmup=1, rep=5, return_mode="min")
    assert 0 < quickest < 1.5 * result.latency


@pytest.mark.emulator
def test_the_emulator_is_not_timed():
    with pytest.raises(warpweld.UserError, match="timing needs a GPU"):
        T.compile(doubling(100)).get_profiler().do_bench()


def test_a_tuned_function_can_be_compiled_for_named_sizes(new):
    @autotune(configs=[{"block": 64}, {"block": 128}], rep=1, warmup=1)
    @T.jit
    def double(x, block=32):
        M = T.const("M")
        x: T.Tensor((M,), "float32")
        y = T.empty((M,), "float32")
        with T.Kernel(T.ceildiv(M, block)) as b:
            for i in T.Parallel(block):
                y[b * block + i] = 2 * x[b * block + i]
        return y

    for size, given in ((256, {"block": 16}), (256, {}), (100, {})):
        kernel, x = double.compile(M=size, **given), new.normal(size)
        assert kernel.config is None if given else kernel.config["block"] in (64, 128)
        assert_same(kernel(x), 2 * x)
