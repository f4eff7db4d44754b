"""What a job sees to just before and just after MPI starts."""

import os
import shutil
import signal
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from shardwright.common.errors import ShardwrightError, warn
from shardwright.runtime.comm import messages
from shardwright.runtime.job import faults, launcher
from shardwright.runtime.job.watchdog import processes

_CELLS = "MPIR_CVAR_CH4_SHM_POSIX_IQUEUE_NUM_CELLS"
_USUAL_BYTES, _LEAST_BYTES = 2 << 20, 96 << 10  # for each rank: MPICH's queues with room to spare, and with 4 cells


def fit_mpich_in_shared_memory() -> None:
    """MPICH maps its queues in /dev/shm whether or not there is room, and dies on writing to them."""
    mpi = sys.modules.get("mpi4py.MPI")
    if launcher.protocol() is not launcher.Protocol.PMI or not os.path.isdir("/dev/shm"):
        return
    if mpi is not None and mpi.Is_initialized():
        return
    ranks = int(os.environ.get("MPI_LOCALNRANKS") or min(launcher.announced_size(), os.cpu_count() or 1))
    free = _room_before_the_job()
    if free < ranks * _LEAST_BYTES:
        raise ShardwrightError(
            f"/dev/shm is full, and MPI needs {ranks * _LEAST_BYTES >> 10} KiB of it to start. "
            "Free or enlarge it (in Docker, with --shm-size)."
        )
    if free < ranks * _USUAL_BYTES:
        os.environ.setdefault(_CELLS, "4")


def _room_before_the_job() -> int:
    """As the host's first rank found it. A later one would miss what MPI has taken since, and ranks with unlike queues
    hang. The note is a link, because that appears whole and takes no room."""
    free = shutil.disk_usage("/dev/shm").free
    if note := _room_note():
        with suppress(OSError):
            os.symlink(str(free), note)
        with suppress(OSError, ValueError):
            return int(os.readlink(note))
    return free


def _room_note() -> str | None:
    starter = processes.local_launcher(os.getpid())
    return processes.room_note(starter) if starter else None


def take_back_signals() -> None:
    """As it starts, MPICH catches SIGUSR1 and drops it. Python still knows what the script had asked for."""
    for number in faults.STOP_SIGNALS:
        if (handler := signal.getsignal(number)) is not None:
            with suppress(ValueError):  # not on the main thread
                signal.signal(number, handler)


def unlink_mpich_segments() -> None:
    """MPICH would do so only on a clean exit. All of the host's ranks must have mapped them."""
    processes.remove({file for file in processes.mpi_segments(os.getpid()) if "/mpich_" in file})
    if note := _room_note():
        processes.remove({note})


def check_versions(comm: Any) -> None:
    """Under unlike releases of NumPy, the copies of a weight may round differently and drift apart."""
    from mpi4py import MPI

    vendor, release = MPI.get_vendor()
    own = (
        f"Shardwright {sys.modules['shardwright'].__version__}",
        f"NumPy {'.'.join(np.__version__.split('.')[:2])}",
        f"{vendor} {release[0]}.{release[1]}",
    )
    found = messages.gather_objects(comm, (os.uname().nodename, own))
    first_host, firsts = found[0]
    for rank, (host, theirs) in enumerate(found):
        for first, other in zip(firsts, theirs, strict=True):
            if first != other:
                raise ShardwrightError(
                    f"rank 0 (on {first_host}) has {first}, but rank {rank} (on {host}) has {other}. "
                    "Install the same version on every host."
                )


def link_watchdogs(comm: Any, firsts_on_hosts: set[int]) -> None:
    """The deputy, who speaks if rank 0's watchdog is lost, is on another host if there is one."""
    rank, ask, deputy = comm.rank, faults.ask_watchdog, min(firsts_on_hosts - {0}, default=1)
    invitation = ask("listen", size=comm.size, one_host=len(firsts_on_hosts) == 1) if rank == 0 else None
    answer = invitation = messages.broadcast_object(comm, invitation, 0)
    if rank and "problem" not in invitation:
        is_beside = all(rank < first for first in firsts_on_hosts - {0})
        answer = ask("connect", invitation=invitation, rank=rank, is_deputy=rank == deputy, is_beside=is_beside)
    problems = [(other, x) for other, x in enumerate(messages.gather_objects(comm, answer.get("problem"))) if x]
    faults.tell_watchdog("joined", rank=rank, size=comm.size, linked=not problems)
    for other, problem in problems[:1]:
        warn(
            f"the watchdog of rank {other} cannot link up with the others ({problem}), so a rank that stalls will not "
            "be named, and one that dies may not be. Allow TCP connections between the job's hosts."
        )
