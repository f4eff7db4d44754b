"""What must wait for a collective that runs beside compute.

A collective starts when the compute before it has finished. Anything waits for it only when it is about to touch memory
that the collective writes, or to write memory that the collective reads.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from shardwright.program.instructions import Access, Instruction, Life, accesses_of, written

Mark = TypeVar("Mark")
COMPUTE = 0
"""The number of the compute stream. Those of communication follow."""


def _pattern(x: Access) -> tuple[int, int]:
    """The length of its dense runs, and a number of which the distance between any two is a multiple."""
    run, period = 1, 0
    for stride, size in sorted(zip(x.strides, x.shape, strict=True)):
        if size > 1 and stride == run:
            run *= size
        elif size > 1:
            period = math.gcd(period, stride)
    return run, period


def are_apart(first: Access, second: Access) -> bool:
    """Of two accesses to one buffer: whether it is certain that no element is in both."""
    (first_run, a), (second_run, b) = _pattern(first), _pattern(second)
    ahead = second.offset - first.offset
    if period := math.gcd(a, b):
        return ahead % period >= first_run and -ahead % period >= second_run
    return ahead >= first_run or -ahead >= second_run


def _meet(ours: Sequence[Access], theirs: Sequence[Access]) -> bool:
    return any(
        not are_apart(x, y) if a is b else a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes
        for x in ours
        for y in theirs
        for a, b in [(x.buffer, y.buffer)]
    )


class Touched(NamedTuple):
    """The memory that some instructions touch, and the part of it that they change. It has its addresses."""

    touched: list[Access]
    changed: list[Access]

    @classmethod
    def of(cls, instructions: Sequence[Instruction]) -> "Touched":
        sides = ((x for one in instructions for x in side(one)) for side in (accesses_of, written))
        return cls(*([x for x in own if x.buffer.life is not Life.INDEX and x.buffer.count] for own in sides))

    def collides(self, other: "Touched") -> bool:
        return _meet(self.touched, other.changed) or _meet(self.changed, other.touched)


class InFlight(Generic[Mark]):
    """The collectives that compute has not yet waited for, each known by a mark. A stream runs its own in order."""

    def __init__(self) -> None:
        self._streams: dict[Hashable, list[tuple[Mark, Touched]]] = defaultdict(list)

    def start(self, mark: Mark, use: Touched, stream: Hashable) -> None:
        self._streams[stream].append((mark, use))

    def in_the_way(self, use: Touched, stream: Hashable) -> list[Mark]:
        """The last such collective of each other stream. The caller must wait for them."""
        found = []
        for flying in (own for other, own in self._streams.items() if other != stream):
            last = next((i for i in reversed(range(len(flying))) if use.collides(flying[i][1])), None)
            if last is not None:
                found.append(flying[last][0])
                if stream == COMPUTE:  # all later work, on any stream, comes after this
                    del flying[: last + 1]
        return found

    def latest(self) -> list[Mark]:
        """Once these have finished, all have."""
        return [flying[-1][0] for flying in self._streams.values() if flying]
