"""What the environment says about the job, before MPI is started. Importing this starts nothing."""

import os
import sys

_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANKS = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID")


def _number(names: tuple[str, ...]) -> int | None:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), None)


def announced_size() -> int:
    """The number of ranks that a launcher started, or 1."""
    return _number(_SIZES) or 1


def announced_rank() -> int:
    return _number(_RANKS) or 0


def under_mpi() -> bool:
    """Whether this process may be one of several."""
    return announced_size() > 1 or "PMIX_RANK" in os.environ or "mpi4py.MPI" in sys.modules


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
