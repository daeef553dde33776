"""Results that stay in a graph's memory, and whether the next replay may write there.

It may once the borrower has dropped them, unless another stream still reads one. The borrower says so by
`record_stream`, which only PyTorch's allocator hears: it then holds the block back when that is freed. So each block
is freed and asked for again, and is safe to overwrite if the same one comes back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import UntypedStorage

from warpweld.compat import cuda
from warpweld.frontend.cudagraphs.recorder import Recorder

_LARGEST_SMALL = 1 << 20  # The allocator serves requests up to this size from segments of their own.
_SMALLEST_LARGE = _LARGEST_SMALL + 512


@dataclass(slots=True)
class _Block:
    storage: UntypedStorage
    address: int
    size: int


def _gaps(segments: Sequence[dict[str, Any]], kind: str) -> dict[int, int]:
    """The sizes of free blocks, by their addresses. The open end of an expandable segment is no gap."""
    blocks = [
        block
        for segment in segments
        if segment["segment_type"] == kind
        for block in segment["blocks"][: -1 if segment["is_expandable"] else None]
    ]
    return {block["address"]: block["size"] for block in blocks if block["state"] == "inactive"}


class Loan:
    def __init__(self, storages: Sequence[UntypedStorage], recorder: Recorder, pool: cuda.Pool) -> None:
        self._storages, self._recorder, self._pool = storages, recorder, pool
        blocks = (_Block(each, each.data_ptr(), each.nbytes()) for each in storages if each.nbytes())
        self._blocks = sorted(blocks, key=lambda block: block.address)
        self._fences: list[UntypedStorage] | None = None
        self._idle_users: int | None = None
        self._may_be_on_other_streams = False

    def begin(self, is_seen_by_user: bool) -> None:
        """What autograd keeps to itself, it uses on the forward pass's stream."""
        self._may_be_on_other_streams = is_seen_by_user and bool(self._blocks)
        if self._idle_users is None:
            self._idle_users = cuda.users_of(self._storages)

    def is_held(self) -> bool:
        return self._idle_users is not None and cuda.users_of(self._storages) != self._idle_users

    def reclaim(self) -> bool:
        """For one that is not held. If this fails, the graph has lost its memory and must never be replayed."""
        if not self._may_be_on_other_streams:
            return True
        with self._recorder.allocating_in(self._pool):
            if self._fences is None and not self._fence_in():
                return False
            for block in self._blocks:
                if block.storage.resize_(0).resize_(block.size).data_ptr() != block.address:
                    return False
        self._may_be_on_other_streams = False
        return True

    def _fence_in(self) -> bool:
        """A freed block comes back only if it joins no free neighbour, and no other fits as well. So the gaps that the
        graph's temporaries have left are closed."""
        segments = cuda.segments_of(self._pool)
        sizes = {block["address"]: block["size"] for segment in segments for block in segment["blocks"]}
        if any(block.address not in sizes for block in self._blocks):
            return False  # An operator has returned memory of its own.
        small, large = _gaps(segments, "small"), _gaps(segments, "large")
        for block in self._blocks:
            # Expandable segments have gaps that no request would be given. Each goes to the block before it.
            if 0 < (gap := large.get(block.address + sizes[block.address], 0)) < _SMALLEST_LARGE:
                block.size = sizes[block.address] = sizes[block.address] + gap

        def fill(*pieces: int) -> list[UntypedStorage]:
            return [UntypedStorage(piece, device=self._recorder.device) for piece in pieces if piece > 0]

        # The allocator gives the smallest gap that fits.
        self._fences, middles = [], []
        for gap in sorted(small.values()):
            self._fences += fill(min(gap, _LARGEST_SMALL), gap - _LARGEST_SMALL)
        for gap in sorted(gap for gap in large.values() if gap >= _SMALLEST_LARGE):
            middle = gap - 2 * _SMALLEST_LARGE
            if middle < _SMALLEST_LARGE or any(b.size <= middle <= sizes[b.address] for b in self._blocks):
                self._fences += fill(gap)
            else:  # Its middle is freed again at the end, and so does not count as allocated.
                first, between, last = fill(_SMALLEST_LARGE, middle, _SMALLEST_LARGE)
                self._fences += [first, last]
                middles.append(between)
        for segment in segments:
            if segment["is_expandable"]:
                self._fences += fill(_SMALLEST_LARGE if segment["segment_type"] == "large" else 1)
        return True
