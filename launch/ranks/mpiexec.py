"""The command with which MPI's launcher starts ranks."""

import os
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from shardwright.common.errors import ShardwrightError
from shardwright.launch.ranks import remote
from shardwright.launch.ranks.hosts import Host, assign
from shardwright.runtime.job import cores, mpi_library
from shardwright.runtime.job.mpi_library import MpiFamily

_NAMES = ("mpiexec", "mpirun", "mpiexec.hydra", "mpiexec.openmpi")
_OF_AN_OUTER_LAUNCHER = re.compile(r"PMI_(FD|PORT|ID|RANK|SIZE|JOBID)$|PMIX_(?!MCA_|INSTALL_)|OMPI_COMM_WORLD_")
_NOT_PASSED_ON = re.compile(r"(HOST|HOSTNAME|DISPLAY|PWD|_)$|SSH_|OMPI_|PRTE_")  # Open MPI passes its own by itself
_OPEN_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    # It would bind each rank to one core, and maybe one outside this process's affinity.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    # Containers forbid reading another process's memory.
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    # Every host is reached from this one, as `remote` has checked.
    "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
    "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
}
_NOT_THROUGH_SLURM = {f"{prefix}_MCA_{part}": "^slurm" for prefix in ("OMPI", "PRTE") for part in ("ras", "plm")}


def find_mpiexec() -> str:
    """The launcher of the library that MPI4PY_LIBMPI names; else the mpich wheel's; else the first on PATH."""
    return _find()[0]


def _find() -> tuple[str, MpiFamily | None]:
    wheels = _wheels_launcher()
    if (named := mpi_library.named_library()) is None:
        if wheels:
            return wheels, MpiFamily.MPICH
        for found in _launchers(os.get_exec_path()):
            return found, _family(found)
        raise ShardwrightError(f"no MPI launcher was found. {mpi_library.INSTALL}")
    library, family = named
    beside = [str(folder / "bin") for folder in Path(library).parents[1:4]] if os.path.isabs(library) else []
    for found in _launchers([*beside, *os.get_exec_path(), *([os.path.dirname(wheels)] if wheels else [])]):
        if _family(found) is family:
            return found, family
    raise ShardwrightError(
        f"{mpi_library.LIBRARY} names {family.value}, but no launcher of that kind was found. Put its mpiexec on PATH."
    )


def _wheels_launcher() -> str | None:
    """It need not be on PATH. `pip install --target` leaves it in the wheel's record, but not in that place."""
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("mpich") or ():
            if file.name == "mpiexec.hydra" and os.path.isfile(str(file.locate())):
                return os.path.abspath(str(file.locate()))
    return None


def _launchers(folders: Sequence[str]) -> Iterator[str]:
    files = (os.path.abspath(os.path.join(folder, name)) for folder in folders for name in _NAMES)
    return (file for file in files if os.path.isfile(file) and os.access(file, os.X_OK))


@cache
def _family(program: str) -> MpiFamily | None:
    with suppress(OSError, subprocess.TimeoutExpired):
        said = subprocess.run([program, "--version"], input=b"", capture_output=True, timeout=20, check=False).stdout
        if re.search(rb"Open ?(MPI|RTE)", said):
            return MpiFamily.OPEN_MPI
        if re.search(rb"HYDRA|Intel\(R\) MPI", said):
            return MpiFamily.MPICH
    return None


def launcher_command(
    ranks: int | None,
    program: Sequence[str],
    environment: Mapping[str, str],
    hosts: str | None = None,
    hostfile: str | os.PathLike[str] | None = None,
) -> tuple[list[str], dict[str, str]]:
    """The words and the environment that run a program on so many ranks: here, or on hosts that have just answered."""
    assigned = assign(ranks, hosts, hostfile)
    ranks = sum(host.ranks for host in assigned) or ranks or 1
    mpiexec, family = _find()
    passed = {name: value for name, value in environment.items() if not _OF_AN_OUTER_LAUNCHER.match(name)}
    if mpi_library.is_preferred():  # for an srun around this process
        passed.pop(mpi_library.LIBRARY, None)
    others = [host.name for host in assigned if not remote.is_this_host(host.name)]
    if not others:
        passed.setdefault("OMP_NUM_THREADS", str(max(1, int(cores.even_share(ranks)))))
        options = ["-launcher", "fork", "-hosts", "localhost"] if family is MpiFamily.MPICH else []
    elif family is None:
        raise ShardwrightError(f"{mpiexec} is neither MPICH's nor Open MPI's. Name the hosts to it in its own way.")
    else:
        shell = remote.remote_shell(family, passed)
        remote.check_hosts(others, shell, passed)
        if family is MpiFamily.MPICH:
            options = _hydra_options(assigned, others, shell)
        else:
            options = _open_mpi_options(assigned, passed)
    if family is MpiFamily.OPEN_MPI:
        passed = _OPEN_MPI_SETTINGS | (_NOT_THROUGH_SLURM if "SLURM_JOB_ID" in passed else {}) | passed
    return [mpiexec, *options, "-n", str(ranks), *program], passed


def _hydra_options(hosts: Sequence[Host], others: Sequence[str], shell: Sequence[str]) -> list[str]:
    """Hydra passes on the environment by itself."""
    options = ["-launcher", "ssh", "-launcher-exec", shell[0], "-hosts", ",".join(map(str, hosts))]
    address = remote.own_address(others)
    return [*options, *(["-localhost", address] if address else []), "-wdir", os.getcwd()]


def _open_mpi_options(hosts: Sequence[Host], environment: Mapping[str, str]) -> list[str]:
    """Only variables' names are given, so their values are in no command line."""
    names = [name for name in environment if name.isidentifier() and not _NOT_PASSED_ON.match(name)]
    options = ["--host", ",".join(map(str, hosts)), "--map-by", "slot", "--wdir", os.getcwd()]
    return options + [word for name in names for word in ("-x", name)]
