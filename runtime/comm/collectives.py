"""Collectives within a group of ranks, as rounds of pairwise swaps.

In round r every member sends to the one r places on and receives from the one r places back. Each
element of a sum is added up in one order, so all ranks get the same bits.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from shardwright.graph.floats import is_half
from shardwright.graph.ir import Array
from shardwright.runtime.comm import channels
from shardwright.runtime.comm.channels import Arrival, Swap
from shardwright.runtime.cpu.numpy_backend import Task, in_turn, pieces
from shardwright.strategies.layout import cut


@cache
def _float32_piece(_channel: int) -> Array:
    """Channels may work at the same time, so each has its own, by its id."""
    return np.empty(channels.PIECE_BYTES // 2, np.float32)


def _parts(array: Array) -> list[Array]:
    return [array[piece] for piece in pieces(array.shape, channels.PIECE_BYTES // array.itemsize)]


@dataclass(frozen=True)
class Group:
    """Each method prepares a collective on fixed arrays, and returns the task that runs it."""

    channel: channels.Channel
    members: Sequence[int]
    """Their ranks on the channel."""
    index: int

    def _round(self, shift: int, outgoing: Array, arrivals: Sequence[Arrival]) -> list[Swap]:
        target, source = (self.members[(self.index + s) % len(self.members)] for s in (shift, -shift))
        return [Swap(sent, target, x, source) for sent, x in itertools.zip_longest(_parts(outgoing), arrivals)]

    def _exchanging(self, outgoing: Sequence[Array], incoming: Sequence[Array]) -> list[Swap]:
        own, count, swaps = self.index, len(self.members), []
        for shift in range(1, count):
            arrivals = [Arrival(part, part.dtype) for part in _parts(incoming[(own - shift) % count])]
            swaps += self._round(shift, outgoing[(own + shift) % count], arrivals)
        return swaps

    def _reducing(self, outgoing: Sequence[Array], out: Array, combine: np.ufunc) -> list[Swap]:
        count, parts = len(self.members), _parts(out)
        sums = parts
        if is_half(out.dtype):  # each piece is added up in float32, and rounded once
            sums = [_float32_piece(id(self.channel))[: part.size].reshape(part.shape) for part in parts]
        rounds = []
        for shift in range(1, count):
            sides = (_parts(outgoing[self.index]) if shift == 1 else sums, parts if shift == count - 1 else sums)
            arrivals = [Arrival(total, out.dtype, own, combine) for own, total in zip(*sides, strict=True)]
            rounds.append(self._round(shift, outgoing[(self.index + shift) % count], arrivals))
        return [swap for piece in itertools.zip_longest(*rounds) for swap in piece if swap]

    def exchange(self, outgoing: Sequence[Array], incoming: Sequence[Array], in_place: bool = False) -> Task:
        """Send `outgoing[i]` to member i, and fill `incoming[i]` from it."""
        own, task = self.index, self.channel.bind(self._exchanging(outgoing, incoming))
        if in_place or not incoming[own].size:
            return task
        return in_turn([partial(np.copyto, incoming[own], outgoing[own]), task])

    def all_gather(self, x: Array, incoming: Sequence[Array], in_place: bool = False) -> Task:
        return self.exchange([x] * len(incoming), incoming, in_place)

    def reduce_scatter(self, outgoing: Sequence[Array], out: Array, combine: np.ufunc = np.add) -> Task:
        """Send `outgoing[i]` to member i, and combine what every member has for this one into `out`."""
        return self.channel.bind(self._reducing(outgoing, out, combine))

    def all_reduce(self, x: Array, out: Array, combine: np.ufunc = np.add) -> Task:
        """Both arrays are dense, and may be the same. A stretch is gathered as soon as it is summed."""
        x, out, count, swaps = x.reshape(-1), out.reshape(-1), len(self.members), []
        if count == 2 and x.nbytes <= channels.PIECE_BYTES:  # a + b is b + a, so one swap will do
            return self.reduce_scatter([x, x], out, combine)
        for stretch in pieces(x.shape, count * (self.channel.stretch_bytes // x.itemsize)):
            shares = [slice(*cut(x[stretch].size, count, member)) for member in range(count)]
            given, sums = ([array[stretch][share] for share in shares] for array in (x, out))
            swaps += self._reducing(given, sums[self.index], combine)
            swaps += self._exchanging([sums[self.index]] * count, sums)
        return self.channel.bind(swaps)
