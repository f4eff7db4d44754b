"""Find the best transport that moves small arrays between the job's GPUs correctly."""

import os
import zlib
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from shardwright.common.errors import ShardwrightError, warn
from shardwright.graph.floats import as_dtype
from shardwright.program.instructions import Access, Buffer
from shardwright.runtime import waiting
from shardwright.runtime.cpu.numpy_backend import Task
from shardwright.runtime.cuda import library, transports
from shardwright.runtime.cuda.device import Device
from shardwright.runtime.cuda.forms import REPORT
from shardwright.runtime.cuda.memory import Scratch
from shardwright.runtime.cuda.regular import Regular
from shardwright.runtime.cuda.selftest.trials import difference
from shardwright.runtime.cuda.selftest.verdicts import TrialResult, verdicts
from shardwright.runtime.cuda.transports import Choice, Nccl, Transport, TransportKind
from shardwright.runtime.job.world import World
from shardwright.strategies.layout import Position
from shardwright.strategies.redistribute import Move

_CALL, _SHARE, _ALL = "parallelize", 24, (1,)
_CLASSES = {
    TransportKind.NCCL: Nccl,
    TransportKind.MPI: transports.CudaAwareMpi,
    TransportKind.HOST: transports.ThroughHost,
}


def _faults(transport: Transport, device: Device, world: World) -> Iterator[str]:
    """A pass round the ring, and NCCL's collectives. Only the first and last rank add something, so sums are exact."""
    rank, size, position = world.rank, world.size, Position.of_rank((1, world.size), world.rank)

    def run(bind: Callable[[Access, Access, Scratch], Task], given: np.ndarray, expected: np.ndarray) -> str:
        x, out = (Access(Buffer(y.size, y.dtype, offset=0), 0, y.shape, (1,)) for y in (given, expected))
        arena = Scratch(device, [x, out])
        arena.upload(x.buffer, given)
        with waiting.blocked("the self-test of the GPUs' transport"):
            bind(x, out, arena)()
            return difference(arena.read(out), expected, 0)

    def swap(x: Access, out: Access, arena: Scratch) -> Task:
        sides = ({(rank + step) % size: (arena.address(y), y.buffer.nbytes)} for step, y in ((1, x), (-1, out)))
        return transport.swap(position, _ALL, next(sides), next(sides), device.compute)

    def collective(move: Move, given: np.ndarray, expected: np.ndarray) -> str:
        def bind(x: Access, out: Access, arena: Scratch) -> Task:
            assert isinstance(transport, Nccl)
            call = Regular(_ALL, move, "add", x, out, min(given.size, expected.size))
            return transport.bind_regular(call, position, arena.address, device.compute)

        return run(bind, given, expected)

    shares = np.arange(1, size * _SHARE + 1).reshape(size, _SHARE)
    yield run(swap, shares[rank], shares[rank - 1])
    if isinstance(transport, Nccl):
        yield collective(Move.ALL_GATHER, shares[rank], shares.ravel())
        for dtype in map(as_dtype, ("float32", "bfloat16")):
            terms, total = ((shares % 61 * x).astype(dtype) for x in ({0: 1, size - 1: 2}.get(rank, 0), 3))
            yield collective(Move.ALL_REDUCE, terms[0], total[0])
            yield collective(Move.REDUCE_SCATTER, terms.ravel(), total[rank])


def fault_of(transport: Transport, device: Device, world: World) -> str:
    """On any rank. Every rank must call this."""
    own = next(filter(None, list(_faults(transport, device, world))), "")
    return next(filter(None, world.gather(own))) if any(world.agree(_CALL, bool(own))) else ""


def _opened(kind: TransportKind, device: Device, world: World, job: str) -> Transport | str:
    """Or why it cannot be used. Only a pass is kept, since a network's fault may be mended."""
    transport, kept = _CLASSES[kind](device, world), verdicts(device)
    key = f"{kind.name} {zlib.crc32(job.encode())}"
    if any(world.agree(_CALL, transport.fault is not None)):
        return f"{kind.value} did not start ({next(filter(None, world.gather(transport.fault)))})"
    if any(world.agree(_CALL, key not in kept.known)):
        if fault := fault_of(transport, device, world):
            return f"{kind.value} failed its self-test ({fault})"
        kept.keep({key: TrialResult()})
    return transport


def nccl_identity(device: Device) -> str:
    """NCCL refuses two ranks on one GPU, unless this variable says that they are on different hosts."""
    return device.gpu.identity + os.environ.get("NCCL_HOSTID", "")


@cache
def transport_for(device: Device, world: World) -> Transport:
    """The best that all ranks have. Every rank must call this."""
    from mpi4py import MPI

    nccl = library.nccl()
    world.agree(_CALL)
    found = world.gather((nccl_identity(device), nccl and nccl.get_version(), transports.mpi_is_cuda_aware()))
    identities, versions, cuda_aware = zip(*found, strict=True)
    choice, job = transports.choose(identities, all(versions), all(cuda_aware)), repr((found, MPI.get_vendor()))
    while isinstance(transport := _opened(choice.transport, device, world, job), str):
        if choice.transport is TransportKind.HOST:
            raise ShardwrightError(f'no transport works between the GPUs: {transport}. Pass device="cpu". {REPORT}')
        was_nccl = choice.transport is TransportKind.NCCL
        fallback = transports.choose(identities, False, was_nccl and all(cuda_aware)).transport
        choice = Choice(fallback, transport, "NCCL_DEBUG=WARN shows why." if was_nccl else REPORT)
    if choice.transport is not TransportKind.NCCL:
        warn(f"traffic between GPUs goes by {choice.transport.value}, because {choice.reason}. {choice.remedy}")
    transport.choice = choice
    return transport
