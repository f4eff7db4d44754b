"""Two ways to pass an array's piece from one rank to another: shared memory, and MPI messages."""

import os
import shutil
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from shardwright.runtime.waiting import wait_until

PIECE_BYTES = 1 << 18
"""Small enough to be read from cache by the receiver; and so no MPI count ever nears 2**31."""

_LINE = 128  # each flag has cache lines to itself
_SLOTS = 4
_SEGMENT = _SLOTS * (_LINE + PIECE_BYTES)


class Channel(Protocol):
    def swap(
        self,
        outgoing: np.ndarray | None,
        target: int,
        like: np.ndarray | None,
        source: int,
        consume: Callable[[np.ndarray], object],
    ) -> None:
        """Send one piece, and pass `consume` a piece of the shape of `like`. Either side may be None."""


def _staged(space: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.ndarray(like.shape, like.dtype, space)


class Messages:
    """Ranks are those of the communicator."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._outbox, self._inbox = np.empty((2, PIECE_BYTES), np.uint8)

    def swap(
        self,
        outgoing: np.ndarray | None,
        target: int,
        like: np.ndarray | None,
        source: int,
        consume: Callable[[np.ndarray], object],
    ) -> None:
        requests = [] if like is None else [self._comm.Irecv(self._inbox[: like.nbytes], source)]
        if outgoing is not None:
            np.copyto(_staged(self._outbox, outgoing), outgoing)
            requests.append(self._comm.Isend(self._outbox[: outgoing.nbytes], target))
        for request in requests:
            wait_until(request.Test)
        if like is not None:
            consume(_staged(self._inbox, like))


class Mailboxes:
    """A few slots per rank in a window that all ranks of a host share. Ranks are those of the host.

    A slot's flag is 0 while it is free, and else says whom the piece is for and its number among the
    pieces between those two ranks. So any subset of ranks can talk without the others.
    """

    def __init__(self, host: Any) -> None:
        from mpi4py import MPI

        self._window = MPI.Win.Allocate_shared(_SEGMENT, comm=host)
        self._window.Lock_all(MPI.MODE_NOCHECK)
        self._rank, self._size, self._next = host.rank, host.size, 0
        segments = [np.asarray(self._window.Shared_query(rank)[0], np.uint8) for rank in range(host.size)]
        self._flags = [[x[i * _LINE :][:8].view(np.int64).data for i in range(_SLOTS)] for x in segments]
        self._slots = [list(x[_SLOTS * _LINE : _SEGMENT].reshape(_SLOTS, PIECE_BYTES)) for x in segments]
        self._sent, self._received = [0] * host.size, [0] * host.size
        segments[host.rank][:] = 0
        self._window.Sync()
        wait_until(host.Ibarrier().Test)

    @staticmethod
    def have_room(ranks: int) -> bool:
        """A window larger than /dev/shm is granted, and then kills the process that writes to it."""
        return not os.path.isdir("/dev/shm") or shutil.disk_usage("/dev/shm").free > 2 * ranks * _SEGMENT

    def swap(
        self,
        outgoing: np.ndarray | None,
        target: int,
        like: np.ndarray | None,
        source: int,
        consume: Callable[[np.ndarray], object],
    ) -> None:
        barrier = self._window.Sync
        if outgoing is not None:
            slot, self._next = self._next, (self._next + 1) % _SLOTS
            flag = self._flags[self._rank][slot]
            wait_until(lambda: not flag[0])
            barrier()
            np.copyto(_staged(self._slots[self._rank][slot], outgoing), outgoing)
            barrier()
            self._sent[target] += 1
            flag[0] = self._sent[target] * self._size + target
        if like is not None:
            self._received[source] += 1
            tag, flags = self._received[source] * self._size + self._rank, self._flags[source]
            wait_until(lambda: tag in [flag[0] for flag in flags])
            slot = [flag[0] for flag in flags].index(tag)
            barrier()
            consume(_staged(self._slots[source][slot], like))
            barrier()
            flags[slot][0] = 0
