"""The command with which MPI's launcher starts ranks."""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata

from shardwright.graph.errors import ShardwrightError
from shardwright.launch.hosts import assign
from shardwright.runtime.launcher import usable_cores


def find_mpiexec() -> str:
    """The launcher of the mpich wheel, which need not be on PATH; or else the system's."""
    with suppress(metadata.PackageNotFoundError):
        if "MPI4PY_LIBMPI" not in os.environ:
            for file in metadata.files("mpich") or ():
                if file.name == "mpiexec.hydra":
                    return os.path.abspath(str(file.locate()))
    found = shutil.which("mpiexec") or shutil.which("mpirun")
    if found is None:
        raise ShardwrightError("no MPI launcher was found. Run `pip install mpich`, or put mpiexec on PATH.")
    return found


def launcher_command(
    ranks: int | None,
    program: Sequence[str],
    environment: Mapping[str, str],
    hosts: str | None = None,
    hostfile: str | os.PathLike[str] | None = None,
) -> tuple[list[str], dict[str, str]]:
    """The words and the environment that run a program on so many ranks."""
    assigned = assign(ranks, hosts, hostfile)
    ranks = sum(host.ranks for host in assigned) or ranks or 1
    where = ["-hosts", ",".join(map(str, assigned))] if assigned else []
    defaults = {
        "OMP_NUM_THREADS": str(max(1, len(usable_cores()) // ranks)),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }
    return [find_mpiexec(), *where, "-n", str(ranks), *program], defaults | dict(environment)
