"""`warpweld.save` and `warpweld.load`. test_saved_files.py has what may be wrong with a file."""

import copy
import dataclasses
import types

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim, export
from torch.utils import _pytree as pytree

import random_saved
import random_scans
import warpweld
from harness import BF16, F16, assert_same, counted, run_python
from saved_models import scaling
from warpweld import tile as T

DYNAMIC = Dim.DYNAMIC


class Lambda(nn.Module):
    """Its function takes the module first."""

    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, *args):
        return self.function(self, *args)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle.ww"


@pytest.fixture
def saved(path, device):
    def save_and_load(model, *args, dynamic=None, **settings):
        shapes = (tuple(dynamic),) if dynamic and isinstance(model, Lambda) else dynamic
        warpweld.save(export(model, args, dynamic_shapes=shapes), path, **settings)
        return warpweld.load(path, device=device)

    return save_and_load


def check(loaded, model, *args, fallbacks=0, **closeness):
    with counted(fallbacks=fallbacks):
        got = loaded(*args)
    with torch.no_grad():
        want = model(*args)
    for ours, theirs in zip(pytree.tree_leaves(got), pytree.tree_leaves(want), strict=True):
        assert_same(ours, theirs, **closeness)


def perceptron(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 33), nn.LayerNorm(33), nn.Linear(33, 8)).to(device)


def test_a_new_process_needs_no_tracer_no_nvrtc_and_no_pickle(new, saved, path, tmp_path):
    model, x = perceptron(new.device), new.normal(5, 16)
    saved(model, x, dynamic=[{0: Dim("batch")}], examples=[((x[:1],), {})], options={"strict": True})
    safetensors.torch.save_file({"x": x, "y": model(x).detach()}, tmp_path / "call")
    done = run_python(
        f"""
        import sys, safetensors.torch, torch, warpweld
        call = safetensors.torch.load_file({str(tmp_path / "call")!r}, device={new.device!r})
        sys.addaudithook(lambda event, _: event == "pickle.find_class" and sys.exit("it unpickles"))
        model = warpweld.load({str(path)!r})
        for rows in (5, 1):
            assert torch.allclose(model(call["x"][:rows]), call["y"][:rows], atol=1e-5)
        assert warpweld.stats().launches and not warpweld.stats().compiles
        assert "torch._dynamo" not in sys.modules and "sympy" not in sys.modules
        """,
        WARPWELD_NVRTC=str(tmp_path / "missing.so"),
    )
    assert done.returncode == 0, done.stderr


def test_other_sizes_and_other_gpus_compile_from_the_graph(new, saved, path):
    model = perceptron(new.device)
    check(
        saved(model, new.normal(5, 16), dynamic=[{0: Dim("batch")}], arch="sm_80"), model, new.normal(40, 16)
    )


def test_sizes_outside_the_exported_ones_are_refused(new, saved):
    def function(_, x, y):
        return x[::2] + y if y.shape[0] % 3 == 0 else y

    size = Dim("size", min=3, max=50)
    loaded = saved(Lambda(function), new.normal(12), new.normal(6), dynamic=[{0: DYNAMIC}, {0: DYNAMIC}])
    check(loaded, Lambda(function), new.normal(18), new.normal(9))
    with pytest.raises(warpweld.UserError, match=r"saved for calls where .*shape\[0\]"):
        loaded(new.normal(8), new.normal(4))
    with pytest.raises(warpweld.UserError):
        loaded(new.normal(18), new.normal(6))

    model = Lambda(lambda _, x: x.view(-1, 2).sum(1))
    loaded = saved(model, new.normal(12), dynamic=[{0: 2 * size}])
    check(loaded, model, new.normal(100))
    for wrong in (4, 13, 102):
        with pytest.raises(warpweld.UserError, match="saved for calls where"):
            loaded(new.normal(wrong))
    with pytest.raises(warpweld.UserError, match="'args_0' has too few axes"):
        loaded(new.normal(2)[0])
    with pytest.raises(warpweld.UserError, match="an example is not among the model's calls"):
        saved(model, new.normal(12), dynamic=[{0: 2 * size}], examples=[((new.normal(13),), {})])


def test_a_size_may_be_one_unless_that_changes_the_program(new, saved):
    def attending(_, x):
        x = x.transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(x, x, x) + x.contiguous()

    model, length = Lambda(attending), [{1: Dim("length", min=1, max=7)}]
    check(saved(model, new.normal(1, 3, 2, 8), dynamic=length), model, new.normal(1, 1, 2, 8))
    for function in (lambda _, x: x.squeeze(1) + 1, lambda _, x: x.squeeze() + 1):
        loaded = saved(Lambda(function), new.normal(2, 3), dynamic=[{1: DYNAMIC}])
        with pytest.raises(warpweld.UserError, match="saved for calls where"):
            loaded(new.normal(2, 1))


def test_an_example_may_have_gaps(new, saved):
    model = Lambda(lambda _, x, y: torch.maximum(x, y))
    loaded = saved(model, new.normal(4, 9)[:, 1:], new.normal(8, 4).t(), dynamic=[{1: DYNAMIC}] * 2)
    check(loaded, model, new.normal(4, 12)[:, 1:], new.normal(4, 11))


def test_buffers_are_updated_and_the_file_is_not(new, saved, path):
    def function(self, x, position):
        self.cache.index_copy_(0, position, x)
        return self.cache.sum(0)

    model = Lambda(function, cache=new.normal(8, 4))
    loaded = saved(model, new.normal(2, 4), new.integers(0, 1, 2), dynamic=[{0: DYNAMIC}] * 2)
    first, before = model.cache.clone(), path.read_bytes()
    for positions in ([0, 1, 2], [3], [4]):
        check(loaded, model, new.normal(len(positions), 4), new.of(positions, torch.int64))
    assert_same(loaded.weights["cache"], model.cache, exact=True)
    assert_same(warpweld.load(path).weights["cache"], first, exact=True)
    assert path.read_bytes() == before


def test_a_decomposed_program_that_was_stored_updates_its_argument(new, path, tmp_path):
    model = Lambda(lambda _, x, y: x.add_(y).sum(1))
    program = export(model, (new.normal(4, 6), new.normal(6)), dynamic_shapes=(({0: DYNAMIC}, None),))
    torch.export.save(program.run_decompositions({}), tmp_path / "model.pt2")
    warpweld.save(torch.export.load(tmp_path / "model.pt2"), path)
    for x in (new.normal(3, 6), new.normal(6, 3).t()):
        y, twin = new.normal(6), x.clone()
        assert_same(warpweld.load(path)(x, y), model(twin, y))
        assert_same(x, twin)


def test_weights_are_replaced_by_name(new, saved, path):
    model, x = perceptron(new.device), new.normal(5, 16)
    saved(model, x)
    other = copy.deepcopy(model)
    other[0].weight.data = new.normal(16, 33).t()
    other[2].bias.data += 1
    loaded = warpweld.load(path, weights=other.state_dict())
    check(loaded, other, x)
    assert loaded.weights["2.bias"].data_ptr() == other[2].bias.data_ptr()
    with pytest.raises(warpweld.UserError, match=r"no weight named '3\.bias'"):
        warpweld.load(path, weights={"3.bias": x})
    with pytest.raises(warpweld.UserError, match=r"'2\.bias' is torch\.float32 of shape \[8\], but"):
        warpweld.load(path, weights={"2.bias": x})


def test_safetensors_reads_the_weights_and_tied_ones_are_stored_once(new, saved, path):
    model = nn.Sequential(nn.Embedding(7, 3), nn.Linear(3, 7)).to(new.device)
    model[1].weight = model[0].weight
    loaded = saved(model, new.integers(0, 7, 4))
    check(loaded, model, new.integers(0, 7, 4))
    assert loaded.weights["0.weight"] is loaded.weights["1.weight"]
    stored = {k: v for k, v in safetensors.torch.load_file(path).items() if not k.startswith("warpweld/")}
    assert len(stored) == 2
    for name, tensor in stored.items():
        assert torch.equal(tensor, model.state_dict()[name].cpu())


def test_weights_of_any_layout_and_size(new, saved):
    buffers = {"turned": new.normal(3, 5).t(), "gaps": new.normal(10)[::2], "none": new.normal(0, 3)}
    buffers |= {"flag": new.of(True, torch.bool), "spread": new.normal(1, 3).expand(5, 3)}

    def function(self, x):
        rows = torch.cat([self.turned + self.gaps[:, None] + self.spread, self.none])
        return rows * x * self.flag + torch.tensor([1.0, 2.0, 3.0], device=x.device)

    model = Lambda(function, **buffers)
    check(saved(model, new.normal(3)), model, new.normal(3))


def test_what_is_indexed_by_its_storage_must_start_it(new, saved):
    model = Lambda(
        lambda self, x: x.as_strided([2], [2], 1) + self.table.as_strided([2], [1], 2), table=new.normal(4)
    )
    loaded = saved(model, new.normal(4))
    check(loaded, model, new.normal(4))
    with pytest.raises(warpweld.UserError, match="indexed by its storage, and must start it"):
        loaded(new.normal(5)[1:])
    model.table = new.normal(5)[1:]
    with pytest.raises(warpweld.UserError, match="'table' is indexed by its storage"):
        saved(model, new.normal(4))


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


torch.export.register_dataclass(Pair, serialized_type_name="test_saving.Pair")


class Nested(nn.Module):
    def forward(self, pair, rest, count, factor, *, named):
        total = pair.first + rest[0] * factor + named["shift"]
        return {"pair": Pair(total[:count], pair.second), "sizes": (count * 2, None, 1.5)}


def test_it_has_the_models_signature(new, path):
    x, y = new.normal(6), new.normal(6)
    shapes = {
        "pair": [None, None],
        "rest": [None],
        "count": DYNAMIC,
        "factor": None,
        "named": {"shift": None},
    }
    arguments = Pair(x, y), [y + 1], 3, 0.5
    warpweld.save(export(Nested(), arguments, {"named": {"shift": x + 1}}, dynamic_shapes=shapes), path)
    loaded = warpweld.load(path)

    result = loaded(Pair(y, x), [y], factor=0.5, named={"shift": x}, count=4)
    assert_same(result["pair"].first, (y + y * 0.5 + x)[:4])
    assert result["pair"][1] is result["pair"]["second"] is x
    assert result["sizes"] == (8, None, 1.5)

    for wrong, message in [
        ({"factor": 0.25}, "factor was fixed at 0.5"),
        ({"rest": [x, y]}, "rest must be a tuple or a list of 1"),
        ({"rest": [3]}, r"rest\[0\] must be a plain tensor"),
        ({"rest": [x.double()]}, r"'rest\[0\]' is float64"),
        ({"rest": [x[None]]}, r"'rest\[0\]' is float32\[1, 6\]"),
        ({"named": {}}, "named must be a dict with the keys"),
        ({"count": 2.0}, "count must be an integer"),
        ({"count": 7}, "saved for calls where"),
        ({"other": 1}, r"takes \(pair, rest, count, factor, named=\)"),
    ]:
        given = {"rest": [y], "count": 3, "factor": 0.5, "named": {"shift": x}} | wrong
        with pytest.raises(warpweld.UserError, match=message):
            loaded(Pair(x, y), **given)


def test_a_model_that_needs_aten_says_so_and_runs_in_python(new, saved):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()).to(new.device, memory_format=torch.channels_last)
    x = new.channels_last(2, 3, 6, 6)
    with pytest.warns(warpweld.Notice, match=r"only Python can load .* aten\.convolution"):
        loaded = saved(model, x, dynamic=[{0: DYNAMIC}])
    check(loaded, model, new.channels_last(20, 3, 6, 6), tolerance=1e-2)
    assert not loaded(x).requires_grad
    with pytest.raises(warpweld.UserError, match=r"'strict' is set.* aten\.convolution"):
        saved(model, x, options={"strict": True})


def test_values_that_only_python_can_hold(new, saved):
    def function(self, x):
        spectrum = torch.fft.fft(x * 2) * self.phases
        return spectrum.abs() / x.shape[0] ** 0.5, x[x > 0].exp() + x.mode(1).values.sum()

    model = Lambda(function, phases=torch.complex(new.normal(4), new.normal(4)))
    check(saved(model, new.normal(3, 4), dynamic=[{0: DYNAMIC}]), model, new.normal(5, 4), fallbacks=True)


def test_random_numbers_differ_from_call_to_call(new, saved):
    loaded = saved(Lambda(lambda _, x: torch.rand_like(x) + x), new.normal(64))
    x = new.normal(64)
    assert not torch.equal(loaded(x), loaded(x))


def test_attention_is_fused_with_its_heads_in_groups_and_float32_needs_no_aten(new, saved, path):
    def function(_, q, k):
        k = k[:, :, None].expand(1, 1, 2, -1, 64).reshape(1, 2, -1, 64)
        return ((q @ k.transpose(2, 3)) * 0.125).softmax(-1) @ k

    q, k = new.normal(1, 2, 3, 64, dtype=F16), new.normal(1, 1, 9, 64, dtype=F16)
    check(saved(Lambda(function), q, k), Lambda(function), q, k, tolerance=2e-2)
    assert {kernel.scheduler for kernel in warpweld.explain(path).kernels} == {"attention"}

    model = Lambda(lambda _, x: nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True))
    x = new.normal(1, 2, 5, 8)
    check(saved(model, x, options={"strict": True}), model, x)


n = T.dynamic("n")


@T.prim_func
def counting(x: T.Tensor((n,), "float32"), last: T.Tensor((1,), "float32"), y: T.Tensor((n,), "float32")):
    with T.Kernel(1, threads=32):
        for i in T.serial(n):
            y[i] = x[i] + 1
        last[0] = y[n - 1]


@pytest.mark.filterwarnings("ignore::warpweld.OverlapWarning")
def test_tile_kernels_travel_in_the_file(new, saved):
    scale, count = scaling(), T.compile(counting, out_idx=1)

    def function(self, x):
        memory = scale(x + 1, 2.0, x.shape[0])
        before = memory * 3
        return count(memory[:-1], memory[1:]) + count(x[:4], self.state) + memory + before

    model = Lambda(function, state=new.normal(4))
    loaded = saved(model, new.normal(9), dynamic=[{0: Dim("size", min=5)}], options={"strict": True})
    check(loaded, model, new.normal(70))
    assert_same(loaded.weights["state"], model.state, exact=True)


@T.prim_func
def relaying(x: T.Tensor((128,), "float32"), y: T.Tensor((128,), "float32")):
    workspace = T.alloc_global((128,), "float32")
    with T.Kernel(
        1, threads=128, prelude="__device__ float scaled(const float* x, int by) { return *x * by; }"
    ):
        tx = T.get_thread_binding()
        workspace[tx] = T.call_pure_extern("float32", "scaled", T.access_ptr(x[tx], "r"), tx)
    with T.Kernel(1, threads=256):
        staged, full = T.alloc_shared((128,), "float32"), T.alloc_barrier([128])
        with T.ws(0):
            T.tma_copy(workspace, staged, barrier=full[0])
            T.barrier_arrive(full[0])
        with T.ws(1):
            T.barrier_wait(full[0], 0)
            T.copy(staged, y)


def test_tile_kernels_keep_their_workspaces_roles_and_cpp(new, saved):
    returning, writing = T.compile(relaying, out_idx=1), T.compile(relaying)

    def function(self, x):
        writing(returning(x), self.state)
        return self.state + 1

    x = new.normal(128)
    loaded = saved(Lambda(function, state=new.normal(128)), x, options={"strict": True})
    steps = torch.arange(128, device=x.device)
    assert_same(loaded(x), x * steps * steps + 1, exact=True)


def test_sampling_needs_no_aten(new, saved):
    model = Lambda(lambda _, x: (*x.topk(3), x.sort(descending=True).values))
    check(saved(model, new.normal(2, 40), options={"strict": True}), model, new.normal(2, 40), exact=True)


def test_a_scan_keeps_its_combiner(new, saved):
    model = Lambda(lambda _, x: random_scans.scan(random_scans.segmented, (x > 5, x), 1)[1])
    check(saved(model, new.whole(2, 40)), model, new.whole(2, 40), exact=True, strides=False)


def test_explain_reports_what_a_call_launches(new, saved, path):
    model = Lambda(lambda _, x: (x @ x).relu().mode(1).values)
    x = new.normal(16, 16, dtype=BF16)
    loaded = saved(model, x, options={"matmul": "generated"})
    report = warpweld.explain(path)
    with counted(len(report.kernels), fallbacks=1):
        loaded(x)
    assert report.kernels[0].operators == ["aten.mm.default", "aten.relu.default"]
    assert [(each.op, each.location.partition(":")[0]) for each in report.fallbacks] == [
        ("aten.mode.default", "test_saving.py")
    ]
    assert "sm_80" in warpweld.explain(path, arch="sm_80").kernels[0].ptx


def test_what_cannot_be_saved_is_refused_and_leaves_no_file(new, path, tmp_path):
    x = new.normal(4)
    program = export(nn.ReLU(), (x,))
    branch = Lambda(lambda _, x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)))
    whole = new.normal(8)
    shared = Lambda(lambda self, x: self.part.add_(x) + self.whole[:4], part=whole[:4], whole=whole)
    for attempt, message in [
        (lambda: warpweld.save(nn.ReLU(), path), "torch.export.export returns, not a ReLU"),
        (lambda: warpweld.save(program, path, arch="sm_1"), "unknown architecture"),
        (lambda: warpweld.save(program, path, options={"autotune": True}), "no option 'autotune'"),
        (lambda: warpweld.save(program, path, examples=[(x,)]), "must be a pair"),
        (lambda: warpweld.save(program, tmp_path / "no" / "model.ww"), "folder does not exist"),
        (lambda: warpweld.save(program, tmp_path), "is not a file"),
        (lambda: warpweld.save(export(nn.Linear(4, 4, device="meta"), (x.to("meta"),)), path), "meta device"),
        (lambda: warpweld.save(export(branch, (x,)), path), "cond"),
        (lambda: warpweld.save(export(shared, (x,)), path), "shares its storage"),
    ]:
        with pytest.raises(warpweld.UserError, match=message):
            attempt()
    assert not list(tmp_path.iterdir())


def test_random_programs_give_eagers_results(pytestconfig, device):
    count = 60 if pytestconfig.getoption("thorough") else 4
    options = types.SimpleNamespace(seed=0, count=count, only=None, dynamic=True, device=device)
    outcomes = [random_saved.run(name, options) for name in random_saved.cases(options)]
    assert not [failure for _, failures in outcomes for failure in failures]
    assert sum(counts["right"] > 0 < counts["launches"] for counts, _ in outcomes) >= len(outcomes) / 2
