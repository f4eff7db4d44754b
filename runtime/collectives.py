"""Collectives within a group of ranks, as rounds of pairwise swaps.

In round r every member sends to the one r places on and receives from the one r places back. Each
element of a sum is added up in one order, so all ranks get the same bits.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardwright.graph.floats import is_narrow, wide
from shardwright.graph.ir import Array
from shardwright.runtime import channels
from shardwright.runtime.numpy_backend import Task, pieces
from shardwright.strategies.layout import cut

Consume = Callable[[Array], object]

_FLOAT32_PIECE = np.empty(channels.PIECE_BYTES // 2, np.float32)


def _parts(array: Array) -> list[Array]:
    return [array[piece] for piece in pieces(array.shape, channels.PIECE_BYTES // array.itemsize)]


def _in_turn(tasks: Sequence[Task]) -> Task:
    def run() -> None:
        for task in tasks:
            task()

    return run


@dataclass(frozen=True)
class Group:
    """Each method prepares a collective on fixed arrays, and returns the task that runs it."""

    channel: channels.Channel
    members: Sequence[int]
    """Their ranks on the channel."""
    index: int

    def _round(self, shift: int, outgoing: Array, incoming: Array, consumers: Sequence[Consume]) -> list[Task]:
        target, source = (self.members[(self.index + s) % len(self.members)] for s in (shift, -shift))
        return [
            partial(self.channel.swap, sent, target, like, source, consume)
            for sent, like, consume in itertools.zip_longest(_parts(outgoing), _parts(incoming), consumers)
        ]

    def exchange(self, outgoing: Sequence[Array], incoming: Sequence[Array], in_place: bool = False) -> Task:
        """Send `outgoing[i]` to member i, and fill `incoming[i]` from it. All-gathers are this too."""
        own, count = self.index, len(self.members)
        tasks: list[Task] = []
        if not in_place and incoming[own].size:
            tasks.append(partial(np.copyto, incoming[own], outgoing[own]))
        for shift in range(1, count):
            into = incoming[(own - shift) % count]
            consumers = [partial(np.copyto, part) for part in _parts(into)]
            tasks += self._round(shift, outgoing[(own + shift) % count], into, consumers)
        return _in_turn(tasks)

    def reduce_scatter(self, outgoing: Sequence[Array], out: Array, combine: np.ufunc = np.add) -> Task:
        """Send `outgoing[i]` to member i, and combine what every member has for this one into `out`."""
        count, parts = len(self.members), _parts(out)
        sums = parts
        if is_narrow(out.dtype):  # each piece is added up in float32, and rounded once
            sums = [_FLOAT32_PIECE[: part.size].reshape(part.shape) for part in parts]
        rounds = []
        for shift in range(1, count):
            sides = (_parts(outgoing[self.index]) if shift == 1 else sums, parts if shift == count - 1 else sums)
            consumers = [
                partial(combine, a, out=b, dtype=wide(out.dtype), casting="unsafe") for a, b in zip(*sides, strict=True)
            ]
            rounds.append(self._round(shift, outgoing[(self.index + shift) % count], out, consumers))
        return _in_turn([task for piece in itertools.zip_longest(*rounds) for task in piece if task])

    def all_reduce(self, x: Array, out: Array, combine: np.ufunc = np.add) -> Task:
        """Both arrays are dense, and may be the same."""
        x, out, count = x.reshape(-1), out.reshape(-1), len(self.members)
        if count == 2:  # a + b is b + a, so one swap will do
            return self.reduce_scatter([x, x], out, combine)
        shares = [slice(*cut(x.size, count, member)) for member in range(count)]
        own = out[shares[self.index]]
        scatter = self.reduce_scatter([x[share] for share in shares], own, combine)
        return _in_turn([scatter, self.exchange([own] * count, [out[share] for share in shares], in_place=True)])
