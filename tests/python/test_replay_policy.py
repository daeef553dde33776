"""When passes are recorded and replayed. Without a GPU, a rehearsal stands in for the capture."""

import contextlib
import copy
import itertools
import random
import warnings
from dataclasses import dataclass

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

import warpweld
from harness import F64
from rehearsal import rehearsing
from warpweld import errors
from warpweld.frontend.cudagraphs.policy import MOST_RECORDINGS, MOST_SITES, STALE_AFTER_CALLS, Policy
from warpweld.frontend.cudagraphs.recording import Recording


@pytest.fixture(autouse=True)
def no_unexpected_notice():
    errors.notify_once.cache_clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*CUDA graphs")
        yield


# The policy alone


@dataclass
class Tape:
    fixed: dict
    lends: bool
    size: int
    held: bool = False
    is_lost: bool = False

    def can_copy_in(self, addresses):
        return True

    def is_held(self):
        return self.held

    def reclaim(self):
        return not self.is_lost

    def idle_bytes(self):
        return self.size


class Calls:
    def __init__(self, most_idle_bytes=1 << 30, size=1):
        self.policy, self.size, self.made = Policy(False, most_idle_bytes), size, 0

    def record(self, fixed, may_lend):
        self.made += 1
        return Tape(dict(fixed), may_lend, self.size)

    def __call__(self, site, *addresses):
        addresses = dict(enumerate(addresses))
        tape = self.policy.find(site, addresses, self.record)
        assert tape is None or tape.fixed.items() <= addresses.items()
        return tape


def test_each_of_thousands_of_requests_is_recorded_once_and_the_old_recordings_go():
    call, tokens = Calls(), itertools.count()
    for request in range(2000):
        assert [bool(call(request, next(tokens))) for _ in range(20)] == [False] + [True] * 19
    assert call.made == 2000
    assert len(call.policy.recordings()) <= STALE_AFTER_CALLS // 20 + 2


def test_a_request_whose_cache_lies_where_an_earlier_one_did_is_not_recorded():
    call = Calls()
    replayed = [bool(call(request % 2, 7)) for request in range(6) for _ in range(5)]
    assert call.made == 2 and all(replayed[10:])


def test_an_argument_that_moved_in_one_request_is_not_trusted_in_the_next():
    call = Calls()
    for request in range(5):
        tapes = [call(request, token) for token in (1, 1, 2, 3, 4, 4, 5)]
    assert all(tapes[1:]) and call.made == 2 + 4


def test_an_argument_that_moves_now_and_then_is_copied_in_the_end():
    call = Calls()
    tapes = [call("site", 9, turn // 6) for turn in range(120)]
    assert all(tapes[40:]) and tapes[-1].fixed == {0: 9} and call.made == 5


def test_sites_that_take_turns_do_not_evict_each_other():
    call = Calls()
    with pytest.warns(warpweld.Notice, match=f"{MOST_RECORDINGS} recordings in use"):
        for _ in range(6):
            replayed = sum(bool(call(site, 1)) for site in range(MOST_RECORDINGS + 40))
    assert replayed == call.made == MOST_RECORDINGS


def test_recordings_keep_to_their_memory():
    call = Calls(most_idle_bytes=30 << 20, size=10 << 20)
    with pytest.warns(warpweld.Notice, match="hold more than 30 MiB"):
        for _ in range(4):
            replayed = sum(bool(call(site, 1)) for site in range(9))
    assert replayed == call.made == 4
    assert [bool(call("new", 1)) for _ in range(3)] == [False, True, True]
    assert len(call.policy.recordings()) == 4


def test_recordings_that_never_pay_become_rare_and_come_back_when_they_do():
    call = Calls()
    with pytest.warns(warpweld.Notice, match="before a recording has paid for itself"):
        for site in range(10_000):
            call(site, 1), call(site, 1)
    assert call.made < MOST_RECORDINGS + 600
    assert [call("steady", 1) for _ in range(70)][-1]


def test_calls_that_never_recur_give_a_notice_and_evict_no_recording():
    call = Calls()
    tape = [call("steady", 1) for _ in range(2)][-1]
    with pytest.warns(warpweld.Notice, match="each has new sizes"):
        assert not any(call(site, 1) for site in range(3 * MOST_SITES))
    assert call("steady", 1) is tape


def test_a_recording_that_is_held_is_not_replayed_and_one_that_is_lost_is_replaced():
    call = Calls()
    tape = [call("site", 1) for _ in range(2)][-1]
    tape.held = True
    with pytest.warns(warpweld.Notice, match="still held"):
        assert not any(call("site", 1) for _ in range(40))
    tape.held, tape.is_lost = False, True
    assert tape.lends and not call("site", 1).lends


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_stay_within_the_bounds(seed):
    chance, call = random.Random(seed), Calls(most_idle_bytes=400)
    warnings.simplefilter("ignore")
    for _ in range(2000):
        site, call.size, places = chance.randrange(700), chance.randint(0, 2 + seed), chance.randint(1, 3)
        for _ in range(chance.randint(1, 9)):
            if tape := call(site, chance.randrange(places), 5):
                assert not tape.is_lost
                tape.is_lost = chance.random() < 0.01
        tapes = call.policy.recordings()
        assert len(tapes) <= MOST_RECORDINGS and sum(each.size for each in tapes) <= 400 + 2 + seed


# With real passes


@pytest.fixture
def copies(device, monkeypatch):
    """For each replay, the shapes of the arguments that it copies in."""
    seen, replay = [], Recording.replay

    def noting(self, arguments, *others):
        seen.append([tuple(arguments[i].shape) for i in self.copied])
        return replay(self, arguments, *others)

    monkeypatch.setattr(Recording, "replay", noting)
    with rehearsing() if device == "cpu" else contextlib.nullcontext():
        yield seen


def test_generate_replays_in_each_of_ten_requests_with_a_cache_at_a_new_address(new, device, copies):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, eos_token_id=None, **sizes)).to(device).eval()
    config = hf.CompileConfig(backend="warpweld")
    config._compile_all_devices = True
    settings = {"max_new_tokens": 8, "do_sample": False, "return_dict_in_generate": True}
    kept = []  # So that no cache gets the address of an earlier one.
    for length in range(3, 13):
        prompt, before = new.integers(0, 50, 1, length), len(copies)
        cache = hf.StaticCache(model.config, max_cache_len=24)
        kept.append(model.generate(prompt, cache=cache, compile_config=config, **settings))
        assert torch.equal(kept[-1].sequences, model.generate(prompt, **settings).sequences)
        assert len(copies) - before >= 4  # Of 7 steps, one warms up, and a token that moves costs one or two.
    assert not any(shape[-1:] in ((8,), (16,)) for shapes in copies for shape in shapes)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(12), nn.Linear(12, 12)

    def forward(self, x):
        return x + self.linear(self.norm(x)).sin()


@pytest.mark.parametrize("trains", [False, True])
def test_blocks_that_are_compiled_one_by_one_share_their_code_and_copy_no_weights(
    new, device, copies, trains
):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(6))).to(device, F64)
    twin, graphs = copy.deepcopy(model), warpweld.compat.count_graphs()
    for block in model:
        block.compile(backend="warpweld", mode="reduce-overhead")
    replays = []
    for _ in range(12):
        x, before = new.normal(5, 12, dtype=F64).requires_grad_(trains), len(copies)
        with torch.set_grad_enabled(trains):
            got, want = model(x), twin(x)
        assert_close(got, want)
        if trains:
            assert_close(
                *(torch.autograd.grad(y.sum(), [*m.parameters()]) for y, m in ((got, model), (want, twin)))
            )
        replays.append(len(copies) - before)
    assert warpweld.compat.count_graphs() - graphs == 1
    assert max(replays) == 6 * (1 + trains) and sum(replays[-6:]) >= 4 * max(replays)
    assert {shape for shapes in copies for shape in shapes} <= {(5, 12), (5, 1)}
