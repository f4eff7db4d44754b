"""Pass pieces between the ranks of a host, through shared memory.

Each rank has a few slots in a window that all share. A slot's tag is 0 while it is free, and else says whom the piece
is for and its number among the pieces between those two ranks. So any subset of ranks can talk without the others.

Where the system lets ranks read each other's memory, a large, dense piece is *lent*: the slot has only its address, the
receiver copies it from there, and the sender waits for that. `c/swaps.c` follows the same protocol, so each rank
chooses for each piece between it and the Python here.
"""

import ctypes
import itertools
import os
import shutil
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from shardwright.runtime.comm.channels import PIECE_BYTES, Arrival, Swap, stage
from shardwright.runtime.cpu.compiler import Compiler, Kernel
from shardwright.runtime.cpu.launches import Launch
from shardwright.runtime.cpu.numpy_backend import Task, in_turn
from shardwright.runtime.waiting import PeerLostError, wait_until

_LINE = 128  # each flag has cache lines to itself
_SLOTS = 4
_SEGMENT = _SLOTS * (_LINE + PIECE_BYTES)
_LEAST_LENT = 1 << 15
_TAG, _LENT = range(2)
_NEXT, _HEADER = 2, 4  # these follow `Post` and `Progress` of the kernel
_PROCESS, _SENT, _RECEIVED = 1, 2, 3
_DONE, _MOVED, _FAILED = 0, 3, 4
_DIMENSIONS, _LEAST_RUN = 3, 64
_ADDING = {np.dtype(np.float32): 1, np.dtype(np.float64): 2}

_read_memory = getattr(ctypes.CDLL(None), "process_vm_readv", None)


def _borrow(process: int, address: int, into: np.ndarray, nbytes: int) -> bool:
    here, there = ((ctypes.c_size_t * 2)(start, nbytes) for start in (into.ctypes.data, address))
    one, zero = ctypes.c_ulong(1), ctypes.c_ulong(0)
    return _read_memory is not None and _read_memory(process, here, one, there, one, zero) == nbytes


def _unreadable() -> PeerLostError:
    return PeerLostError("another rank's memory can no longer be read. It has ended, or has changed its user.")


class Mailboxes:
    """Ranks are those of the host."""

    stretch_bytes = PIECE_BYTES  # so that it is gathered from cache

    def __init__(self, host: Any) -> None:
        from mpi4py import MPI

        self._window = MPI.Win.Allocate_shared(_SEGMENT, comm=host)
        self._window.Lock_all(MPI.MODE_NOCHECK)
        self._rank, self._size = host.rank, host.size
        segments = [np.asarray(self._window.Shared_query(rank)[0], np.uint8) for rank in range(host.size)]
        self._flags = [[x[i * _LINE :][:16].view(np.int64).data for i in range(_SLOTS)] for x in segments]
        self._slots = [list(x[_SLOTS * _LINE : _SEGMENT].reshape(_SLOTS, PIECE_BYTES)) for x in segments]
        segments[host.rank][:] = 0
        self._window.Sync()
        self._inbox = np.empty(PIECE_BYTES, np.uint8)
        self._kernel: Kernel | None = None
        token = np.frombuffer(os.urandom(16), np.uint8)
        peers = host.allgather((os.getpid(), token.ctypes.data, token.tobytes()))
        self.lends = all(host.allgather(all(self._reads(*peer) for peer in peers)))
        ranks = [(segment.ctypes.data, peer[0], 0, 0) for segment, peer in zip(segments, peers, strict=True)]
        self._post = np.array([host.rank, host.size, 0, PIECE_BYTES, *itertools.chain(*ranks)], np.int64)
        self._next, self._ranks = self._post[_NEXT:].data, [x.data for x in self._post[_HEADER:].reshape(-1, 4)]

    def _reads(self, process: int, address: int, token: bytes) -> bool:
        """The token also tells a peer from a process that has its number in another container."""
        return _borrow(process, address, self._inbox, len(token)) and self._inbox[: len(token)].tobytes() == token

    @staticmethod
    def have_room(ranks: int) -> bool:
        """A window larger than /dev/shm is granted, and then kills the process that writes to it."""
        return not os.path.isdir("/dev/shm") or shutil.disk_usage("/dev/shm").free > 2 * ranks * _SEGMENT

    def accelerate(self, compiler: Compiler) -> None:
        """What is bound from now on runs in C."""
        self._kernel = compiler.kernel("swaps.c", SLOTS=_SLOTS, LINE=_LINE)

    def bind(self, swaps: Sequence[Swap]) -> Task:
        tasks: list[Task] = []
        described = ((swap, self._kernel and self._record(swap)) for swap in swaps)
        for in_c, some in itertools.groupby(described, lambda pair: bool(pair[1])):
            if in_c:
                tasks.append(self._compiled(*zip(*some, strict=True)))
            else:
                tasks += [partial(self._swap, *swap, self._is_lent(swap)) for swap, _ in some]
        return in_turn(tasks)

    def _is_lent(self, swap: Swap) -> bool:
        piece, arrival = swap.outgoing, swap.arrival
        if not self.lends or piece is None or piece.nbytes < _LEAST_LENT or not piece.flags.c_contiguous:
            return False
        return arrival is None or not np.may_share_memory(piece, arrival.out)

    def _swap(self, piece: np.ndarray | None, target: int, arrival: Arrival | None, source: int, lends: bool) -> None:
        barrier, slot = self._window.Sync, self._next[0]
        flag = self._flags[self._rank][slot]
        if piece is not None:
            wait_until(lambda: not flag[_TAG])
            barrier()
            flag[_LENT] = piece.ctypes.data if lends else 0
            if not lends:
                stage(piece, self._slots[self._rank][slot])
            barrier()
            self._next[0] = (slot + 1) % _SLOTS
            self._ranks[target][_SENT] += 1
            flag[_TAG] = self._ranks[target][_SENT] * self._size + target
        if arrival is not None:
            self._take(arrival, source)
        if lends:
            wait_until(lambda: not flag[_TAG])
            barrier()

    def _take(self, arrival: Arrival, source: int) -> None:
        sender, flags = self._ranks[source], self._flags[source]
        sender[_RECEIVED] += 1
        tag = sender[_RECEIVED] * self._size + self._rank
        wait_until(lambda: tag in [flag[_TAG] for flag in flags])
        slot = [flag[_TAG] for flag in flags].index(tag)
        self._window.Sync()
        lent = flags[slot][_LENT]
        is_direct = lent and arrival.own is None and arrival.out.flags.c_contiguous
        if lent and not _borrow(sender[_PROCESS], lent, arrival.out if is_direct else self._inbox, arrival.nbytes):
            raise _unreadable()
        if not is_direct:
            arrival.consume(self._inbox if lent else self._slots[source][slot])
        self._window.Sync()
        flags[slot][_TAG] = 0

    def _record(self, swap: Swap) -> list[int] | None:
        """The kernel's `Swap`, if it can make this one."""
        outgoing, target, arrival, source = swap
        action, sides = 0, [outgoing, None, None]
        if arrival is not None:
            sides[1:] = arrival.out, arrival.out if arrival.own is None else arrival.own
            if arrival.own is not None:
                if arrival.combine is not np.add or arrival.dtype not in _ADDING:
                    return None
                action = _ADDING[arrival.dtype]
        sent, received = _in_runs(sides[:1]), _in_runs(sides[1:])
        return sent and received and [target, source, self._is_lent(swap), action, *sent, *received]

    def _compiled(self, swaps: Sequence[Swap], records: Sequence[list[int]]) -> Task:
        assert self._kernel is not None
        launch = Launch(self._kernel, [np.array(records, np.int64), self._post, self._inbox], [0] * 5 + [len(swaps)])
        progress = launch.table.data

        def moves() -> int:
            launch()
            return progress[_MOVED] or progress[_FAILED]

        def run() -> None:
            progress[_DONE] = 0
            while progress[_DONE] < len(swaps):  # which also keeps their arrays alive
                wait_until(moves)
                if progress[_FAILED]:
                    raise _unreadable()

        return run


def _in_runs(arrays: Sequence[Any]) -> list[int] | None:
    """The kernel's `Array` for each of some arrays of one shape, cut into the same runs. None if those are short."""
    if arrays[0] is None:
        return [0] * (2 + 2 * _DIMENSIONS) * len(arrays)
    dims = [
        (size, *strides)
        for size, *strides in zip(arrays[0].shape, *(x.strides for x in arrays), strict=True)
        if size > 1
    ]
    run = arrays[0].itemsize
    while dims and all(stride == run for stride in dims[-1][1:]):
        run *= dims.pop()[0]
    if len(dims) > _DIMENSIONS or (dims and run < _LEAST_RUN):
        return None
    counts, *strides = zip(*[(1, *[0] * len(arrays))] * (_DIMENSIONS - len(dims)), *dims, strict=True)
    return [n for x, own in zip(arrays, strides, strict=True) for n in (x.ctypes.data, run, *counts, *own)]
