"""Pieces of arrays that pass from one rank to another, and MPI messages as one way to pass them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from shardwright.graph.floats import full_type
from shardwright.runtime.cpu.numpy_backend import Task
from shardwright.runtime.waiting import wait_until

PIECE_BYTES = 1 << 18
"""Small enough to be read from cache by the receiver; and so no MPI count ever nears 2**31."""
_IN_FLIGHT = 8


class Arrival(NamedTuple):
    """What becomes of a piece: it is copied to `out`, or `out` is made `combine(own, piece)`."""

    out: np.ndarray
    dtype: np.dtype
    """Of the piece."""
    own: np.ndarray | None = None
    combine: np.ufunc = np.add

    @property
    def nbytes(self) -> int:
        return self.out.size * self.dtype.itemsize

    def consume(self, space: np.ndarray) -> None:
        piece = np.ndarray(self.out.shape, self.dtype, space)
        if self.own is None:
            np.copyto(self.out, piece)
        else:
            self.combine(self.own, piece, out=self.out, dtype=full_type(self.dtype), casting="unsafe")


class Swap(NamedTuple):
    """Send one piece and receive another. Either may be None."""

    outgoing: np.ndarray | None
    target: int
    arrival: Arrival | None
    source: int


class Channel(Protocol):
    stretch_bytes: int
    """How much of a member's share an all-reduce sums before it gathers."""

    def bind(self, swaps: Sequence[Swap]) -> Task:
        """The task that makes these swaps in turn."""


def stage(piece: np.ndarray, space: np.ndarray) -> None:
    np.copyto(np.ndarray(piece.shape, piece.dtype, space), piece)


class Messages:
    """Ranks are those of the communicator. Several swaps are in flight, so that the link does not idle between them."""

    stretch_bytes = 1 << 28

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._outboxes, self._inboxes = np.empty((2, _IN_FLIGHT, PIECE_BYTES), np.uint8)

    def bind(self, swaps: Sequence[Swap]) -> Task:
        return partial(self._run, swaps, [_first_start(swaps, number) for number in range(len(swaps))])

    def _run(self, swaps: Sequence[Swap], first_starts: Sequence[int]) -> None:
        requests: list[list[Any]] = []
        for done, (_, _, arrival, _) in enumerate(swaps):
            while len(requests) < len(swaps) and first_starts[len(requests)] <= done:
                requests.append(self._start(len(requests) % _IN_FLIGHT, *swaps[len(requests)]))
            for request in requests[done]:
                wait_until(request.Test)
            if arrival is not None:
                arrival.consume(self._inboxes[done % _IN_FLIGHT])

    def _start(
        self, slot: int, outgoing: np.ndarray | None, target: int, arrival: Arrival | None, source: int
    ) -> list[Any]:
        requests = [] if arrival is None else [self._comm.Irecv(self._inboxes[slot, : arrival.nbytes], source)]
        if outgoing is not None:
            stage(outgoing, self._outboxes[slot])
            requests.append(self._comm.Isend(self._outboxes[slot, : outgoing.nbytes], target))
        return requests


def _first_start(swaps: Sequence[Swap], number: int) -> int:
    """How many swaps must be done before this one starts. It needs a slot, and may send what another has made."""
    outgoing, least = swaps[number].outgoing, max(number - _IN_FLIGHT + 1, 0)
    for earlier in reversed(range(least, number)) if outgoing is not None else ():
        if (arrival := swaps[earlier].arrival) is not None and np.may_share_memory(outgoing, arrival.out):
            return earlier + 1
    return least
