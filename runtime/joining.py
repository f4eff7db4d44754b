"""Start MPI, and find this process's place in the job."""

from typing import Any

import threadpoolctl

from shardwright.graph.errors import ShardwrightError
from shardwright.runtime import launcher


def join() -> Any:
    """A communicator of all ranks that is ours alone; None if this is the only rank."""
    from mpi4py import MPI

    if MPI.COMM_WORLD.size == 1 < launcher.announced_size():
        raise ShardwrightError(
            f"the launcher started {launcher.announced_size()} processes, but MPI sees each as a job of its own. "
            "Use `srun --mpi=pmi2`, or set MPI4PY_LIBMPI to the launcher's own MPI library."
        )
    return MPI.COMM_WORLD.Dup() if MPI.COMM_WORLD.size > 1 else None


def share_cores(host: Any = None) -> int:
    """Give BLAS this rank's share of the cores, and return it. `host` is the communicator of this host's ranks."""
    own = launcher.usable_cores()
    threads = max(1, len(own) // sum(not own.isdisjoint(other) for other in (host.allgather(own) if host else [own])))
    threadpoolctl.threadpool_limits(threads, "blas")
    return threads
