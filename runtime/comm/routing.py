"""Which rows travel in each round of an all-to-all whose sizes depend on the data.

`counts[s, r]` is how many rows member s has for member r, and each member's rows are sorted by their receivers. A
receiver's rows queue in the order of their senders, and each round takes as many as its buffer holds.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.program.ops import Routing


class Spans(NamedTuple):
    outgoing: list[slice]
    incoming: list[slice]
    """These two have a range of rows for each member."""
    unfilled: int
    """The result's rows from this one on get nothing, in this round or any other."""
    longest: int
    """The most rows between any two members."""


def spans_of(counts: np.ndarray, own: int, routing: Routing, turn: int) -> Spans:
    ahead = counts.cumsum(0) - counts
    done, reached = ((x * routing.capacity - ahead).clip(0, counts) for x in (turn, turn + 1))
    taken = reached - done
    sent = _slices(counts[own].cumsum() - counts[own] + done[own], taken[own])
    received = _slices(taken[:, own].cumsum() - taken[:, own], taken[:, own])
    if routing.returns:
        return Spans(received, sent, int(counts[own].sum()), int(taken.max()))
    return Spans(sent, received, int(taken[:, own].sum()), int(taken.max()))


def _slices(starts: np.ndarray, lengths: np.ndarray) -> list[slice]:
    return list(map(slice, starts.tolist(), (starts + lengths).tolist()))


class Rounds:
    """The rounds after the first. Their collectives read `turn`."""

    def __init__(self, routing: Routing) -> None:
        self._capacity, self.turn = routing.capacity, 0

    def run(self, counts: Callable[[], np.ndarray], body: Sequence[Callable[[], object]]) -> None:
        for turn in range(1, -(-int(counts().sum(0).max()) // self._capacity)):
            self.turn = turn
            for task in body:
                task()
