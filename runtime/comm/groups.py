"""The best way between some ranks: mailboxes within a host, messages between hosts, or the two in turn."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwright.graph.floats import is_half
from shardwright.graph.ir import Array
from shardwright.runtime.comm.channels import Messages
from shardwright.runtime.comm.collectives import Group
from shardwright.runtime.comm.mailboxes import Mailboxes
from shardwright.runtime.cpu.numpy_backend import Task, in_turn, pieces
from shardwright.strategies.layout import cut

_SCRATCH_BYTES = 1 << 23


@dataclass(frozen=True)
class TwoLevelGroup(Group):
    """As many members on each of several hosts. They add up within the host first, and gather there last, so each byte
    crosses the network once for the whole host. Sums in half precision take one level, to be rounded only once."""

    within: Group
    across: Group
    """The members that have this one's place on their hosts."""
    scratch: Array

    def _by_host(self, arrays: Sequence[Array]) -> list[Sequence[Array]]:
        size = len(self.within.members)
        return [arrays[start : start + size] for start in range(0, len(arrays), size)]

    def all_gather(self, x: Array, incoming: Sequence[Array], in_place: bool = False) -> Task:
        hosts, own = self._by_host(incoming), self.within.index
        tasks = [self.across.all_gather(x, [shares[own] for shares in hosts], in_place)]
        return in_turn(tasks + [self.within.all_gather(shares[own], shares, in_place=True) for shares in hosts])

    def reduce_scatter(self, outgoing: Sequence[Array], out: Array, combine: np.ufunc = np.add) -> Task:
        """A stretch at a time, since the host's sums for the other hosts wait in the scratch space."""
        if is_half(out.dtype):
            return super().reduce_scatter(outgoing, out, combine)
        hosts, tasks, nothing = len(self.across.members), [], np.empty(0, out.dtype)
        most = max(self.scratch.size // hosts // out.itemsize, 1)
        rooms = self.scratch[: hosts * most * out.itemsize].view(out.dtype).reshape(hosts, most)
        stretches = ([x[index] for index in pieces(x.shape, most)] for x in (out, *outgoing))
        for total, *shares in itertools.zip_longest(*stretches, fillvalue=nothing):
            sums = []
            for room, given in zip(rooms, self._by_host(shares), strict=True):
                shape = given[self.within.index].shape
                sums.append(room[: math.prod(shape)].reshape(shape))
                tasks.append(self.within.reduce_scatter(given, sums[-1], combine))
            tasks.append(self.across.reduce_scatter(sums, total, combine))
        return in_turn(tasks)

    def all_reduce(self, x: Array, out: Array, combine: np.ufunc = np.add) -> Task:
        if is_half(out.dtype):
            return super().all_reduce(x, out, combine)
        size = len(self.within.members)
        given, sums = ([y.reshape(-1)[slice(*cut(x.size, size, n))] for n in range(size)] for y in (x, out))
        own = sums[self.within.index]
        within, across = self.within.reduce_scatter(given, own, combine), self.across.all_reduce(own, own, combine)
        return in_turn([within, across, self.within.all_gather(own, sums, in_place=True)])


class Groups:
    """Their collectives run one at a time. `hosts` has each rank's host's first rank, and `host` is the communicator of
    this one's ranks, if they are to use mailboxes."""

    def __init__(self, comm: Any, hosts: Sequence[int], host: Any = None) -> None:
        self._rank, self._hosts, self._messages = comm.rank, hosts, Messages(comm.Dup())
        self.mailboxes = None if host is None else Mailboxes(host)
        self._scratch = np.empty(_SCRATCH_BYTES, np.uint8)
        self._known: dict[tuple[int, ...], Group] = {}

    def of(self, ranks: tuple[int, ...]) -> Group:
        if ranks not in self._known:
            self._known[ranks] = self._made(ranks)
        return self._known[ranks]

    def _made(self, ranks: tuple[int, ...]) -> Group:
        index, first = ranks.index(self._rank), self._hosts[self._rank]
        by_host = [tuple(own) for _, own in itertools.groupby(ranks, self._hosts.__getitem__)]
        if self.mailboxes and len(by_host) == 1:
            return Group(self.mailboxes, [rank - first for rank in ranks], index)
        size = len(by_host[0])
        if not 1 < size < len(ranks) or any(len(own) != size for own in by_host):
            return Group(self._messages, ranks, index)
        within, across = self.of(by_host[index // size]), self.of(ranks[index % size :: size])
        return TwoLevelGroup(self._messages, ranks, index, within, across, self._scratch)
