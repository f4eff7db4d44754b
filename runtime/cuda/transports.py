"""The three ways in which GPUs' arrays travel: NCCL, a CUDA-aware MPI, and pinned host memory."""

import atexit
import ctypes
import enum
import math
import os
import pickle
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardwright.program.instructions import Access, KernelCall
from shardwright.runtime.comm.collectives import Group
from shardwright.runtime.cpu.numpy_backend import Task
from shardwright.runtime.cuda import library, swaps
from shardwright.runtime.cuda.device import Device
from shardwright.runtime.cuda.memory import pinned_array
from shardwright.runtime.cuda.regular import NCCL_TYPES, NcclForm, Regular, best_form
from shardwright.runtime.cuda.swaps import GpuSwap, axes_of, members
from shardwright.runtime.job import faults
from shardwright.runtime.job.world import World
from shardwright.runtime.waiting import PeerLostError, blocked, wait_until
from shardwright.strategies.layout import Axes, Position
from shardwright.strategies.redistribute import Move

_ID_BYTES = 1024  # room for NCCL's 128, pickled
_ORDERING_VERSION = 22600
_WATCH_SECONDS, _MOST_NAMED = 0.5, 8

Address = Callable[[Access], int]
Spans = dict[int, tuple[int, int]]
"""For some members of a group, an address and a number of bytes."""


class TransportKind(enum.Enum):
    NCCL = "NCCL"
    MPI = "CUDA-aware MPI"
    HOST = "pinned host buffers"


class Choice(NamedTuple):
    transport: TransportKind
    reason: str = ""
    """Why it is not NCCL."""
    remedy: str = ""


def mpi_is_cuda_aware() -> bool:
    """Only the library's own word counts: a device pointer crashes one that is not."""
    from mpi4py import MPI

    if not MPI.Is_initialized():  # the answer is known only then
        MPI.Init()
        atexit.register(MPI.Finalize)
    loaded, answer = ctypes.CDLL(MPI.__file__), ctypes.c_int(0)
    if hasattr(loaded, "MPIX_Query_cuda_support"):
        return bool(loaded.MPIX_Query_cuda_support())
    if hasattr(loaded, "MPIX_GPU_query_support"):
        loaded.MPIX_GPU_query_support(0, ctypes.byref(answer))  # 0 is MPIX_GPU_SUPPORT_CUDA
    return bool(answer.value)


def choose(identities: Sequence[str], has_nccl: bool, cuda_aware: bool) -> Choice:
    """For ranks on these GPUs."""
    fallback = TransportKind.MPI if cuda_aware else TransportKind.HOST
    if len(set(identities)) < len(identities):
        return Choice(fallback, "ranks share a GPU, which NCCL refuses", "Start one rank per GPU for full speed.")
    if not has_nccl:
        return Choice(fallback, "NCCL is not installed", library.INSTALL)
    return Choice(TransportKind.NCCL)


def _spans(arrays: dict[int, Access], address: Address) -> Spans:
    return {member: (address(x), math.prod(x.shape) * x.buffer.dtype.itemsize) for member, x in arrays.items()}


class Transport:
    """Ranks may run different programs, so long as the members of each group have its collectives in one order."""

    choice: Choice
    fault: str | None = None
    """Why it did not start."""
    is_staged = True
    """Whether a swap may have no more than `SWAP_BYTES`."""

    def __init__(self, device: Device, world: World) -> None:
        self._device, self._world = device, world

    def connect(self, position: Position, calls: Sequence[KernelCall]) -> list[NcclForm] | None:
        """Get ready for a program's collectives. Every rank must call this. NCCL gives the form of each."""
        return None

    def bind(self, swap: GpuSwap, position: Position, address: Address, stream: int) -> Task:
        return self.swap(position, swap.axes, _spans(swap.outgoing, address), _spans(swap.incoming, address), stream)

    def swap(self, position: Position, axes: Axes, outgoing: Spans, incoming: Spans, stream: int) -> Task:
        raise NotImplementedError


def _combined(group: Group, own: bytes, combine: np.ufunc) -> bytes:
    numbers = np.frombuffer(own, np.uint8).astype(np.int64)
    if len(group.members) > 1:
        group.all_reduce(numbers, numbers, combine)()
    return numbers.astype(np.uint8).tobytes()


class Nccl(Transport):
    """Its calls only enter the stream, so they can be captured in a graph."""

    is_staged = False

    def __init__(self, device: Device, world: World) -> None:
        super().__init__(device, world)
        self._nccl = library.nccl()
        is_asked = os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1") != "0"
        self.orders_launches = all(
            world.agree("parallelize", is_asked and self._nccl.get_version() >= _ORDERING_VERSION)
        )
        """Only then does NCCL promise that communicators on different streams do not deadlock."""
        self._communicators: dict[tuple[int, ...], Any] = {}
        try:
            self._join({tuple(range(world.size)): world.group(Position.of_rank((1, world.size), world.rank), (1,))})
        except RuntimeError as error:  # NCCL's errors are among these
            self.fault = library.first_line(error)
        else:
            threading.Thread(target=self._watch, name="shardwright nccl", daemon=True).start()

    def _watch(self) -> None:
        """After a network's error, NCCL's kernels never end, and neither does any call that waits for them."""
        while threading.main_thread().is_alive():
            for ranks, communicator in list(self._communicators.items()):
                try:
                    communicator.check_async_error()
                except self._nccl.NcclError as error:
                    group = ", ".join(map(str, ranks[:_MOST_NAMED])) + ", ..." * (len(ranks) > _MOST_NAMED)
                    cause = f"NCCL lost its connection between ranks {group} ({library.first_line(error)})."
                    faults.end_job(PeerLostError(f"{cause} Check the network; NCCL_DEBUG=WARN names the link."))
            time.sleep(_WATCH_SECONDS)

    def _join(self, groups: Mapping[tuple[int, ...], Group]) -> None:
        """Making a communicator waits for its members, so all ranks take their groups in one order."""
        rank, ids, fault = self._world.rank, {}, None
        try:
            ids = {ranks: pickle.dumps(self._nccl.get_unique_id()) for ranks in groups if ranks[0] == rank}
        except self._nccl.NcclError as error:  # as where it finds no network; the others must not wait for it
            fault = library.first_line(error)
        if any(self._world.agree("parallelize", fault is not None)):
            raise RuntimeError(next(filter(None, self._world.gather(fault))))
        self._device.select()
        for ranks, group in sorted(groups.items()):
            own = ids.get(ranks, b"").ljust(_ID_BYTES, b"\0")
            with blocked("NCCL's start"):
                unique = pickle.loads(_combined(group, own, np.maximum))
                made = self._communicators[ranks] = self._nccl.NcclCommunicator(len(ranks), unique, ranks.index(rank))
            # Destroying a communicator waits for its graphs and its peers, so that is left to the end of the process.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))

    def connect(self, position: Position, calls: Sequence[KernelCall]) -> list[NcclForm]:
        ranks_of = {axes: members(position, axes) for axes in set(map(axes_of, calls))}
        groups = {ranks: self._world.group(position, axes) for axes, ranks in ranks_of.items()}
        own: dict[tuple[int, ...], bytearray] = defaultdict(bytearray)
        for call in calls:
            own[ranks_of[axes_of(call)]].append(best_form(call))
        self._join({ranks: group for ranks, group in groups.items() if ranks not in self._communicators})
        agreed = {ranks: iter(_combined(groups[ranks], bytes(own[ranks]), np.minimum)) for ranks in sorted(own)}
        return [NcclForm(next(agreed[ranks_of[axes_of(call)]])) for call in calls]

    def swap(self, position: Position, axes: Axes, outgoing: Spans, incoming: Spans, stream: int) -> Task:
        nccl, communicator = self._nccl, self._communicators[members(position, axes)]

        def run() -> None:
            nccl.groupStart()
            for member, span in outgoing.items():
                communicator.send(*span, nccl.NCCL_UINT8, member, stream)
            for member, span in incoming.items():
                communicator.recv(*span, nccl.NCCL_UINT8, member, stream)
            nccl.groupEnd()

        return run

    def bind_regular(self, call: Regular, position: Position, address: Address, stream: int) -> Task:
        nccl, communicator = self._nccl, self._communicators[members(position, call.axes)]
        arrays, dtype = (address(call.x), address(call.out)), call.x.buffer.dtype
        if call.move is Move.ALL_GATHER:
            return partial(communicator.allGather, *arrays, call.elements * dtype.itemsize, nccl.NCCL_UINT8, stream)
        combine = {"add": nccl.NCCL_SUM, "maximum": nccl.NCCL_MAX, "minimum": nccl.NCCL_MIN}[call.combine]
        method = communicator.allReduce if call.move is Move.ALL_REDUCE else communicator.reduceScatter
        return partial(method, *arrays, call.elements, getattr(nccl, NCCL_TYPES[dtype.name]), combine, stream)


class CudaAwareMpi(Transport):
    """Only sends and receives get device pointers: libraries that take them there may still crash in a reduction."""

    def swap(self, position: Position, axes: Axes, outgoing: Spans, incoming: Spans, stream: int) -> Task:
        from mpi4py import MPI

        communicator, ranks, device = self._world.communicator, members(position, axes), self._device
        messages = [
            (start, [MPI.buffer.fromaddress(*span), MPI.BYTE], ranks[member])
            for start, spans in ((communicator.Irecv, incoming), (communicator.Isend, outgoing))
            for member, span in spans.items()
        ]

        def run() -> None:
            device.runtime.streamSynchronize(stream)  # MPI knows nothing of streams
            for request in [start(message, peer) for start, message, peer in messages]:
                wait_until(request.Test)

        return run


class ThroughHost(Transport):
    """Between the hosts' pinned buffers, pieces go as the CPU's do."""

    def __init__(self, device: Device, world: World) -> None:
        super().__init__(device, world)
        self._outbox, self._inbox = pinned_array(device, 2 * swaps.SWAP_BYTES).reshape(2, -1)

    def connect(self, position: Position, calls: Sequence[KernelCall]) -> None:
        for call in calls:
            self._world.group(position, axes_of(call))

    def swap(self, position: Position, axes: Axes, outgoing: Spans, incoming: Spans, stream: int) -> Task:
        group, runtime = self._world.group(position, axes), self._device.runtime

        def staged(box: np.ndarray, spans: Spans) -> list[np.ndarray]:
            ends = np.cumsum([spans.get(member, (0, 0))[1] for member in range(len(group.members))])
            return np.split(box, ends)[:-1]

        sent, received = staged(self._outbox, outgoing), staged(self._inbox, incoming)
        exchange = group.exchange(sent, received, in_place=True)

        def run() -> None:
            for member, (start, nbytes) in outgoing.items():
                runtime.memcpyAsync(sent[member].ctypes.data, start, nbytes, runtime.memcpyDeviceToHost, stream)
            runtime.streamSynchronize(stream)
            exchange()
            for member, (start, nbytes) in incoming.items():
                runtime.memcpyAsync(start, received[member].ctypes.data, nbytes, runtime.memcpyHostToDevice, stream)

        return run
