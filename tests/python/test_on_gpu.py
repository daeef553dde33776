"""What the emulator cannot show: streams, CUDA graphs, and tensors that fill the GPU."""

import functools

import pytest
import torch

import samples
import warpweld
from harness import BF16, I8, INTEGERS, assert_same, check, check_every_plan, compile, counted, name_of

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


INTEGER_PRODUCERS = {
    "negated": lambda x, y: -x,
    "times_minus_one": lambda x, y: x * -1,
    "inverted": lambda x, y: ~x,
    "inverted_plus_one": lambda x, y: ~x + 1,
    "absolute": lambda x, y: x.abs(),
    "difference": lambda x, y: x - y,
    "negated_sum": lambda x, y: -(x + y),
    "negated_maximum": lambda x, y: -torch.maximum(x, y),
    "clamped": lambda x, y: (-x).clamp(0, 8),
    "shifted": lambda x, y: -x >> 1,
    "chosen": lambda x, y: torch.where(y > 0, -x, y),
    "divided": lambda x, y: x // 3 - x % 5,
}
INTEGER_USERS = [
    lambda v, y: (v.amax(1), v.amin(1)),
    lambda v, y: v.amax(0),
    lambda v, y: (v.argmax(1), v.argmin(1)),
    lambda v, y: v.cummax(1),
    lambda v, y: (v.sum(1), v.long(), v.float()),
    lambda v, y: (v == y, v < y, v == 8),
    lambda v, y: (y.maximum(v).maximum(y.flip(1)), y.minimum(v).minimum(y.flip(1))),
]


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
@pytest.mark.parametrize("producer", INTEGER_PRODUCERS.values(), ids=INTEGER_PRODUCERS)
def test_integer_instructions_that_the_assembler_may_fuse(new, producer, dtype):
    """The emulator runs PTX, and so cannot see what ptxas makes of it."""
    limits = torch.iinfo(dtype)
    x, y = (new.integers(max(limits.min, -100), 100, 64, 32, dtype=dtype) for _ in range(2))
    x[1, 3] = x[2, 4] = y[2, 4] = limits.min
    x[3, 5] = y[4, 6] = limits.max
    for user in INTEGER_USERS:
        fn = functools.partial(lambda user, x, y: user(producer(x, y), y), user)
        check(fn, x, y, compiled=warpweld.jit(fn), exact=True)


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
