"""Which calls of a pass are replayed, when one is recorded, and which recordings are kept. Nothing here needs a GPU."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeAlias, TypeVar

from warpweld.errors import notify_once

Addresses: TypeAlias = Mapping[int, int]  # Of the tensors that a call may copy, by their positions.

MOST_RECORDINGS = 256
MOST_SITES = 4 * MOST_RECORDINGS
STALE_AFTER_CALLS = 4096  # Such as the recording for a request that has ended.

# A recording takes about as long as a few replays save. Plain calls earn a little too, so no refusal is final.
_EARNED_BY_REPLAY = 1 / 4
_EARNED_BY_PLAIN_CALL = 1 / 64

_MISSES_BEFORE_RECORDING_AGAIN = 2
_HITS_THAT_OUTWEIGH_A_MISS = 3  # The allocator often gives a tensor two or three addresses in turn.
_HOPEFUL_RECORDINGS = 4  # A site's later ones copy each argument that has ever moved.
_STEADY_CALLS = 8  # After so many, arguments that moved at first are no longer copied.
_STEADY_CALLS_OF_RESTLESS = 256  # Likewise, for those that have moved at other sites.
_PLAIN_CALLS_BEFORE_NOTICE = 32


class Recorded(Protocol):
    @property
    def fixed(self) -> Addresses:
        """The arguments that it uses where they are. It copies the others."""

    def can_copy_in(self, addresses: Addresses) -> bool: ...

    def is_held(self) -> bool:
        """Whether someone has a result that lies in its memory."""

    def reclaim(self) -> bool:
        """Takes back what it has lent. If this fails, it must never be replayed."""

    def idle_bytes(self) -> int:
        """The memory that it keeps from others, and that plain calls would not."""


R = TypeVar("R", bound=Recorded)

# Given the arguments to fix, and whether results may be lent.
Record: TypeAlias = Callable[[Addresses, bool], R | None]


@dataclass
class _Site(Generic[R]):
    """The calls that one recording can serve: those with the same sizes, modes and stream, weights and caches."""

    restless: frozenset[int]
    calls: int = 0
    times: tuple[int, int] = (0, 0)  # Of its last two calls, counted in calls of the pass.
    addresses: Addresses = field(default_factory=dict)
    moved: set[int] = field(default_factory=set)
    steady_calls: int = 0  # In a row, in which no argument has moved.
    hits: int = 0  # In a row, that the recording fits.
    misses: int = 0
    refusals: int = 0  # In a row.
    recordings: int = 0
    recording: R | None = None

    def visit(self, time: int, addresses: Addresses) -> Addresses:
        """Gives the arguments that are where the last call had them."""
        unmoved = dict(addresses.items() & self.addresses.items())
        self.moved |= self.addresses.keys() - unmoved.keys()
        self.steady_calls = self.steady_calls + 1 if len(unmoved) == len(addresses) and self.calls else 0
        self.calls, self.times, self.addresses = self.calls + 1, (self.times[1], time), addresses
        return unmoved

    def refuse(self, reason: str) -> None:
        self.refusals += 1
        if self.refusals == _PLAIN_CALLS_BEFORE_NOTICE:
            _announce(reason)

    def copies_needlessly(self, recording: R) -> bool:
        copied = self.addresses.keys() - recording.fixed.keys()
        patience = _STEADY_CALLS_OF_RESTLESS if copied <= self.restless else _STEADY_CALLS
        return bool(copied) and self.steady_calls == patience and self.recordings + 1 < _HOPEFUL_RECORDINGS

    def worth_fixing(self, unmoved: Addresses) -> Addresses:
        copied = set(self.restless)
        if self.recording and self.recordings > 1:
            copied |= unmoved.keys() - self.recording.fixed.keys()
        if self.recordings >= _HOPEFUL_RECORDINGS:
            copied |= self.moved
        return {i: address for i, address in unmoved.items() if i not in copied}


class Policy(Generic[R]):
    def __init__(self, is_backward: bool, most_idle_bytes: int) -> None:
        self._is_backward, self._most_idle_bytes = is_backward, most_idle_bytes
        # A backward pass waits one call longer, until the forward pass is replayed and its results stay put.
        self._warmups = 2 if is_backward else 1
        self._sites: OrderedDict[Hashable, _Site[R]] = OrderedDict()  # The least recently used first.
        self._restless: set[int] = set()  # Arguments that have moved at any site, such as a step's token.
        self._time = 0
        self._new_sites = 0  # In a row.
        self._credit = float(MOST_RECORDINGS)  # How many recordings may be made.
        self._may_lend = True

    def recordings(self) -> list[R]:
        return [site.recording for site in self._sites.values() if site.recording]

    def forget(self) -> None:
        self._sites.clear()

    def find(self, key: Hashable, addresses: Addresses, record: Record[R], refusal: str = "") -> R | None:
        """A recording that may be replayed now. The key names the call's site.

        A call with a `refusal` runs plainly for that reason, and still counts as a warm-up.
        """
        self._time += 1
        site = self._site(key)
        unmoved = site.visit(self._time, addresses)
        if not self._is_backward:  # Its activations move once, when the forward pass is recorded.
            self._restless |= site.moved
        if refusal:
            site.refuse(refusal)
        recording = (
            self._choose(site, unmoved, record) if site.calls > self._warmups and not refusal else None
        )
        earned = _EARNED_BY_REPLAY if recording else _EARNED_BY_PLAIN_CALL
        self._credit = min(self._credit + earned, MOST_RECORDINGS)
        return recording

    def _site(self, key: Hashable) -> _Site[R]:
        if site := self._sites.get(key):
            self._sites.move_to_end(key)
            self._new_sites = 0
            return site
        if len(self._sites) == MOST_SITES:
            del self._sites[next(old for old, each in self._sites.items() if not each.recording)]
        self._new_sites += 1
        if self._new_sites > 2 * MOST_RECORDINGS:
            _announce("each has new sizes, or has a weight or a tensor that it updates at a new address")
        return self._sites.setdefault(key, _Site(frozenset(self._restless)))

    def _choose(self, site: _Site[R], unmoved: Addresses, record: Record[R]) -> R | None:
        recording = site.recording
        if recording is None or not recording.fixed.items() <= site.addresses.items():
            site.hits, site.misses = 0, site.misses + 1
            if recording and site.misses < _MISSES_BEFORE_RECORDING_AGAIN:
                return None
            return self._record(site, site.worth_fixing(unmoved), record) if self._make_room(site) else None

        site.hits += 1
        if site.hits == _HITS_THAT_OUTWEIGH_A_MISS:
            site.misses = 0
        if not recording.can_copy_in(site.addresses):
            site.refuse("an argument has no memory, or overlaps one that is written")
            return None
        if recording.is_held():
            site.refuse("gradients or saved activations of an earlier call are still held")
            return None
        site.refusals = 0
        if not recording.reclaim():
            site.recording, self._may_lend = None, False
            return self._record(site, recording.fixed, record) if self._make_room(site) else None
        if site.copies_needlessly(recording) and self._credit >= 1 and self._make_room(site):
            return self._record(site, site.addresses, record)
        return recording

    def _make_room(self, site: _Site[R]) -> bool:
        """Whether the site may be recorded. Drops the recordings that have to go for that."""
        if self._credit < 1:
            _announce("their sizes or addresses change before a recording has paid for itself")
            return False
        others = [
            (each, each.recording) for each in self._sites.values() if each.recording and each is not site
        ]
        count, idle_bytes = len(others), sum(recording.idle_bytes() for _, recording in others)
        for other, recording in others:
            is_stale = self._time - other.times[1] > STALE_AFTER_CALLS
            if count < MOST_RECORDINGS and idle_bytes <= self._most_idle_bytes and not is_stale:
                break
            # It is used more often than this site. If sites take turns, each would evict the one that is next.
            if other.times[1] > site.times[0] and not is_stale:
                _announce(
                    f"it has {MOST_RECORDINGS} recordings in use"
                    if count >= MOST_RECORDINGS
                    else f"its recordings in use hold more than {self._most_idle_bytes >> 20} MiB"
                )
                return False
            count, idle_bytes = count - 1, idle_bytes - recording.idle_bytes()
            other.recording = None
        return True

    def _record(self, site: _Site[R], fixed: Addresses, record: Record[R]) -> R | None:
        self._credit -= 1
        site.misses, site.recordings = 0, site.recordings + 1
        site.recording = record(fixed, self._may_lend)  # The old one lasts until now, and may share its pool.
        return site.recording if site.recording and site.recording.can_copy_in(site.addresses) else None


def _announce(reason: str) -> None:
    notify_once(f"calls of a graph are not replayed as CUDA graphs, because {reason}.")
