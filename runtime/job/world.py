"""The ranks of the running job. With one rank, MPI is never started."""

import atexit
import os
import signal
import threading
import zlib
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np

from shardwright.common.errors import DoesNotFit, ShardwrightError, warn
from shardwright.runtime import waiting
from shardwright.runtime.comm import messages
from shardwright.runtime.comm.collectives import Group
from shardwright.runtime.comm.groups import Groups
from shardwright.runtime.comm.mailboxes import Mailboxes
from shardwright.runtime.comm.progress import ProgressThread
from shardwright.runtime.comm.serving import Server
from shardwright.runtime.cpu.compiler import Compiler
from shardwright.runtime.job import faults, joining, launcher, start_up
from shardwright.strategies.layout import Position, Stages

Result = TypeVar("Result")

_EXIT = "exit"


class World:
    threads: int
    """This rank's share of the cores."""

    def __init__(self) -> None:
        self.rank, self.size, self.hosts = 0, 1, 1
        self._on_host: list[int] = [0]
        """The ranks that share this host."""
        self._mailboxes: Mailboxes | None = None
        self._threads: list[ProgressThread] = []
        """On several hosts: one for the groups that span them, and one for what passes between stages."""
        self._members: dict[tuple, tuple[int, ...]] = {}
        self._broken: str | None = None
        self.stop_signal = 0
        """A signal that has asked some rank to stop. All ranks learn of it in the same call of `agree`."""
        self._own_signal, self._listens, self._interrupted = 0, False, False
        self._pid = os.getpid()
        self.server, self._released = Server(), 0
        self.grant: Callable[[Any], object] = lambda favour: None
        """Work for all ranks that one of them may ask for, and the others do in whatever call they make next."""
        self._left: list[tuple[Any, ...]] = []
        """The rounds of `attempt` that this rank has not waited for."""
        if launcher.under_mpi():
            self._join()
        if self.size == 1:
            self.threads = joining.share_cores()

    @property
    def ranks_on_host(self) -> int:
        return len(self._on_host)

    @property
    def can_share_memory(self) -> bool:
        return self._mailboxes is not None or (self.ranks_on_host == 1 and Mailboxes.have_room(2))

    @property
    def rank_on_host(self) -> int:
        return self._on_host.index(self.rank)

    @property
    def first_on_host(self) -> int:
        return self._on_host[0]

    @property
    def communicator(self) -> Any:
        """mpi4py's, of all ranks, which the user's own messages cannot cross."""
        return self._comm

    def _join(self) -> None:
        if launcher.announced_size() > 1:
            faults.watch(launcher.announced_rank(), launcher.announced_size())
        start_up.fit_mpich_in_shared_memory()
        with waiting.blocked():
            if (comm := joining.join()) is None:
                return
            from mpi4py import MPI

            self._comm, self.rank, self.size, self._maximum = comm, comm.rank, comm.size, MPI.MAX
            faults.watch(self.rank, self.size)  # some launchers announce no size
            start_up.take_back_signals()
            host = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
            self._on_host = host.allgather(self.rank)
            firsts, self._host_names = zip(*self.gather((self.first_on_host, os.uname().nodename)), strict=True)
            self.hosts = len(set(firsts))
            start_up.link_watchdogs(self._comm, set(firsts))
            start_up.unlink_mpich_segments()
            start_up.check_versions(self._comm)
            self._firsts, self.server = firsts, Server(self._comm.Dup())
            self.threads = joining.share_cores(host)
            can_overlap = self.hosts > 1 and all(self.gather(MPI.Query_thread() == MPI.THREAD_MULTIPLE))
            if not (has_room := all(self.gather(Mailboxes.have_room(host.size * (1 + can_overlap))))):
                warn("/dev/shm is nearly full, so ranks use MPI messages, which is slower. Free or enlarge it.")
            sharing = host if has_room and host.size > 1 else None
            self._groups = Groups(comm, firsts, sharing)
            self._mailboxes = self._groups.mailboxes
            if can_overlap:
                self._threads = [ProgressThread(Groups(comm, firsts, own)) for own in (sharing, None)]
        atexit.register(self.server.stop)
        atexit.register(self._leave)

    def _leave(self) -> None:
        """A rank that ends while others wait for it in a call gives them an error, not a hang."""
        from mpi4py import MPI

        if MPI.Is_finalized() or self._broken is not None or os.getpid() != self._pid:
            return
        if faults.exit_code == faults.INTERRUPTED:
            faults.end_job(KeyboardInterrupt())
        faults.tell_watchdog("finished", code=faults.exit_code)
        try:
            self.agree(_EXIT, faults.exit_code)
        except (ShardwrightError, KeyboardInterrupt) as error:
            faults.end_job(error, faults.exit_code)

    def listen_for_stop(self) -> None:
        """From now on SIGINT, SIGTERM and SIGUSR1 only set `stop_signal`. A second SIGINT still interrupts."""
        if not self._listens and threading.current_thread() is threading.main_thread():
            self._listens = True
            for number in faults.STOP_SIGNALS:
                signal.signal(number, self._note_signal)
            for number in (signal.SIGTERM, signal.SIGUSR1):  # as it shuts down, Python would let them kill again
                atexit.register(signal.signal, number, signal.SIG_IGN)

    def _note_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
        self._own_signal = self._own_signal or number
        if self.size == 1:
            self.stop_signal = self._own_signal

    def agree(self, call: str, digest: int = 0) -> list[int]:
        """Check that every rank is making the same call, and return their digests: only one, if all are equal.

        Then its cost hardly grows with the ranks, since only the largest and the least of each number travel.
        """
        digests = self._meet(call, digest)
        assert digests is not None
        return digests

    def ask(self, call: str, digest: int, favour: Hashable) -> bool:
        """Says whether every rank is making this call, with this digest. If not, all have run `grant` on the favour."""
        return self._meet(call, digest, favour) is not None

    def attempt(self, call: str, digest: int, patience: float) -> bool:
        """The same, for a call that a rank can also make alone. The others go on waiting in theirs."""
        self._left = [x for x in self._left if not x[0].Test()]
        return not self._left and self._meet(call, digest, patience=patience) is not None

    def _start(self, *numbers: int) -> tuple[Any, np.ndarray, np.ndarray]:
        own, most = np.array(numbers, np.int64), np.empty(len(numbers), np.int64)
        return self._comm.Iallreduce(own, most, self._maximum), own, most

    def _maxima(self, numbers: Sequence[int], patience: float | None) -> list[int] | None:
        """None if some rank has lost patience. It cannot take its numbers back, so a second round says that it left."""
        request, _, most = first = self._start(*numbers, patience is not None)
        if not self.server.serve_until(request.Test, patience):
            self._left += [first, self._start(1)]
            return None
        if most[-1]:
            request, _, has_left = self._start(0)
            self.server.serve_until(request.Test)
        return None if most[-1] and has_left[0] else most.tolist()

    def _meet(self, call: str, digest: int, favour: Hashable = None, patience: float | None = None) -> list[int] | None:
        if self.size == 1:
            return [digest]
        if self._broken is not None:
            raise ShardwrightError(self._broken)
        name = zlib.crc32(call.encode())
        while True:
            waiting.call, released = call, len(self.server.released)
            flags = self._own_signal, released > self._released, favour is not None
            most = self._maxima([name, -name, digest, -digest, *flags], patience)
            is_same = most is not None and most[0] == -most[1] and most[2] == -most[3]
            if most is not None and (is_same or not (most[6] or most[7])):
                break
            if most is not None and most[6]:
                for wanted in dict.fromkeys(x for x in self.gather(favour) if x is not None):
                    self.grant(wanted)
                if favour is not None:
                    return None
            elif patience is not None:
                return None
        self.stop_signal, digests = self.stop_signal or most[4], [int(digest)]
        if not is_same:
            calls, digests = map(list, zip(*self.gather((call, int(digest))), strict=True))
            if len(set(calls)) > 1:
                doing = (self._doing(calls.index(name), name, digests) for name in dict.fromkeys(calls))
                message = f"{', but '.join(doing)}. Every rank must make this call, in the same order."
                self._broken = message if _EXIT in calls else None
                raise ShardwrightError(message)
        if most[5]:
            self._released = released
            self.server.withdraw(set.intersection(*map(set, self.gather(list(self.server.released)))))
        return digests

    def _doing(self, rank: int, call: str, digests: Sequence[int]) -> str:
        if call != _EXIT:
            return f"rank {rank} called {call}"
        code = f" with code {digests[rank]}" if digests[rank] else ""
        return f"rank {rank} has finished (it exited{code} on {self._host_names[rank]})"

    def together(self, call: str, work: Callable[[], Result], digest: Callable[[Result], int] | None = None) -> Any:
        """Do some work on every rank. A mistake on one is raised on all. Gives the result and all digests."""
        try:
            result = work()
            mistake, own = None, int(digest(result)) if digest and self.size > 1 else 0
        except ShardwrightError as error:
            if self.size == 1:
                raise
            mistake, own = error, -1
        digests = self.agree(call, own)
        if -1 in digests:
            message, is_unfit = self.gather((str(mistake), isinstance(mistake, DoesNotFit)))[digests.index(-1)]
            raise mistake or (DoesNotFit if is_unfit else ShardwrightError)(f"rank {digests.index(-1)}: {message}")
        return result, digests

    def require_same(self, call: str, thing: Any, fault: str) -> None:
        """`fault` says what it means if some rank has another."""
        digests = self.agree(call, zlib.crc32(repr(thing).encode()) if self.size > 1 else 0)
        for rank in (rank for rank, digest in enumerate(digests) if digest != digests[0]):
            raise ShardwrightError(f"{fault} on rank {rank} than on rank 0. Do the same on every rank.")

    def gather(self, item: Any) -> list[Any]:
        """Every rank's Python object. Call `agree` first."""
        return [item] if self.size == 1 else messages.gather_objects(self._comm, item)

    def total(self, number: int) -> int:
        """The sum of the ranks' numbers, modulo 2**64. Call `agree` first."""
        found = np.array([number], np.uint64)
        if self.size > 1:
            waiting.wait_until(self._comm.Iallreduce(found.copy(), found).Test)
        return int(found[0])

    def sums(self, numbers: np.ndarray) -> np.ndarray:
        """Of the ranks' arrays. Call `agree` first."""
        found = numbers.copy()
        if self.size > 1:
            waiting.wait_until(self._comm.Iallreduce(numbers, found).Test)
        return found

    def from_rank(self, item: Result, root: int) -> Result:
        """One rank's Python object. Call `agree` first."""
        return item if self.size == 1 else messages.broadcast_object(self._comm, item, root)

    def scatter(self, call: str, work: Callable[[], Sequence[Result]]) -> Result:
        """Do some work on rank 0 alone, which gives an item for each rank."""
        items, _ = self.together(call, waiting.at_length()(work) if self.rank == 0 else lambda: None)
        if self.size == 1:
            return items[0]
        from mpi4py.util import pkl5

        with waiting.blocked():
            return pkl5.Intracomm(self._comm).scatter(items)

    def to_first(self, item: Result) -> list[Result] | None:
        """Every rank's Python object, on rank 0 alone. Call `agree` first."""
        if self.size == 1:
            return [item]
        from mpi4py.util import pkl5

        with waiting.blocked():
            found: list[Result] | None = pkl5.Intracomm(self._comm).gather(item)
        return found

    def from_first(self, call: str, work: Callable[[], Result]) -> Result:
        """Do some work, which may be long, on rank 0 alone, and give its result to all."""
        result, _ = self.together(call, waiting.at_length()(work) if self.rank == 0 else lambda: None)
        return self.from_rank(result, 0)

    def broadcast(self, array: np.ndarray, root: int = 0) -> None:
        """Overwrite a dense array with one rank's."""
        messages.broadcast(self._comm, array, root)

    def accelerate(self, compiler: Compiler) -> None:
        """Let this rank's collectives within the host run in C."""
        for mailboxes in filter(None, (self._mailboxes, *(x.groups.mailboxes for x in self._threads))):
            mailboxes.accelerate(compiler)

    def _ranks(self, position: Position, axes: Sequence[int] | Stages) -> tuple[int, ...]:
        if (key := (position.mesh[1:], tuple(axes))) not in self._members:
            self._members[key] = tuple(int(peer.rank) for peer in position.group(axes))
        return self._members[key]

    def thread_for(self, position: Position, axes: Sequence[int] | Stages) -> ProgressThread | None:
        """None within a host, where communicating takes a core as much as computing does."""
        spans_hosts = self._threads and len({self._firsts[rank] for rank in self._ranks(position, axes)}) > 1
        between_stages = isinstance(axes, Stages)
        return self._threads[between_stages] if self._threads and (spans_hosts or between_stages) else None

    def group(self, position: Position, axes: Sequence[int] | Stages, thread: ProgressThread | None = None) -> Group:
        """The ranks along some mesh axes, or in some stages."""
        return (thread.groups if thread else self._groups).of(self._ranks(position, axes))


@cache
def world() -> World:
    return World()
