"""What the emulator cannot show: streams, CUDA graphs, and tensors that fill the GPU."""

import pytest
import torch

import samples
from harness import BF16, I8, assert_same, check_every_plan, compile, counted

pytestmark = pytest.mark.gpu

TOLERANCE = 1e-3  # Eager's softmax adds a column's values one by one, and is off by 4e-4.

# Each needs a workspace, a cluster or a cooperative grid.
COMMUNICATING = {
    "sum": (lambda x: x.sum(dtype=torch.float32), (1 << 21,)),
    "column_sums": (samples.column_sums, (20000, 96)),
    "long_softmax": (samples.softmax, (20, 100003)),
    "tall_softmax": (samples.softmax_columns, (60000, 128)),
    "long_scan": (lambda x: x.cumsum(0, dtype=torch.float32), (1 << 21,)),
    "scan_in_turns": (lambda x: (x > 0).cumsum(1, dtype=torch.int32), (3, (1 << 22) + 1)),
    "inner_outer": (lambda x: (x - x.amax(1, keepdim=True)).sum(0, dtype=torch.float32), (8000, 1024)),
}
communicating = pytest.mark.parametrize(("fn", "shape"), COMMUNICATING.values(), ids=COMMUNICATING)


@communicating
def test_every_plan_on_a_full_gpu(new, fn, shape):
    check_every_plan(fn, new.whole(*shape, dtype=BF16), target=None, tolerance=TOLERANCE)


@communicating
def test_one_program_runs_on_two_streams_at_once(new, fn, shape):
    inputs = [new.whole(*shape, dtype=BF16) for _ in range(2)]
    fast = compile(fn)
    wanted = [fast(x) for x in inputs]
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    results = []
    with counted():
        for turn in range(40):
            with torch.cuda.stream(streams[turn % 2]):
                if turn < 2:
                    torch.cuda._sleep(20_000_000)  # So that both queues fill before either drains.
                results.append(fast(inputs[turn % 2]))
    torch.cuda.synchronize()
    assert all(torch.equal(result, wanted[turn % 2]) for turn, result in enumerate(results))


@communicating
def test_a_cuda_graph_replays_on_new_values(new, fn, shape):
    x = new.whole(*shape, dtype=BF16)
    fast = compile(fn)
    fast(x)
    graph = torch.cuda.CUDAGraph()
    with counted(), torch.cuda.graph(graph):
        result = fast(x)
    for _ in range(3):
        x.copy_(new.whole(*shape))
        graph.replay()
        assert_same(result, fn(x), tolerance=TOLERANCE)


def test_kernels_follow_earlier_work_on_the_current_stream(new):
    x = new.whole(1000)
    fast = compile(lambda x: x + 1)
    fast(x)
    torch.cuda.synchronize()
    with counted(), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        result = fast(x.fill_(41))
    torch.cuda.synchronize()
    assert result.eq(42).all()


def test_more_than_four_billion_elements(new):
    def fn(x):
        return x.amax(1), x.amax(2), x.max(), (x[-1] + x[0]).t().contiguous()

    x = torch.zeros(257, 4096, 4095, dtype=I8, device="cuda")
    x[-1], x[0], x[128] = (new.integers(0, top, 4096, 4095, dtype=I8) for top in (120, 5, 50))
    fast = compile(fn, dynamic=True)
    with counted():
        for part in (x[:3], x):  # The kernels for the small part must not serve the whole.
            assert all(map(torch.equal, fast(part), fn(part)))
        last = x[-1].clone()
        compile(lambda x: x.neg_())(x)
    assert torch.equal(x[-1], -last) and x.amax() == 0
