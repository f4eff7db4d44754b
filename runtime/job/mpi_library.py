"""Load an MPI library that can talk to the launcher. The wrong one aborts, or makes each process a job of its own."""

import ctypes
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

import psutil

from shardwright.common.errors import ShardwrightError
from shardwright.runtime.job import launcher
from shardwright.runtime.job.launcher import Protocol

LIBRARY, _ABI = "MPI4PY_LIBMPI", "MPI4PY_MPIABI"
INSTALL = (
    "Run `pip install mpich` (with --prefix if need be, since --target loses its library), "
    f"or set {LIBRARY} to your MPI library and put its mpiexec on PATH."
)

_LAUNCHERS = ("mpiexec", "mpirun", "hydra_", "orte", "prte", "slurmstepd")  # how their programs' names begin

_preferred: str | None = None


class MpiFamily(Enum):
    """Libraries of one family share a binary interface, and their launchers a protocol."""

    MPICH = "MPICH"
    OPEN_MPI = "Open MPI"

    @property
    def file(self) -> str:
        version = 12 if self is MpiFamily.MPICH else 40
        return f"libmpi.{version}.dylib" if sys.platform == "darwin" else f"libmpi.so.{version}"


def family_of(library: str) -> MpiFamily | None:
    """None if it cannot be loaded, or is no MPI library. This does not start MPI."""
    try:
        loaded = ctypes.CDLL(library)
    except OSError:
        return None
    if not hasattr(loaded, "MPI_Get_version"):
        return None
    return MpiFamily.OPEN_MPI if hasattr(loaded, "ompi_mpi_comm_self") else MpiFamily.MPICH


def named_library() -> tuple[str, MpiFamily] | None:
    """The library that the user has chosen through mpi4py's variable, which lists files and folders."""
    if not (named := os.environ.get(LIBRARY)) or is_preferred():
        return None
    for entry in (os.path.expanduser(os.path.expandvars(x)) for x in named.split(os.pathsep)):
        for file in [os.path.join(entry, x.file) for x in MpiFamily] if os.path.isdir(entry or ".") else [entry]:
            if family := family_of(file):
                return file, family
    raise ShardwrightError(f"{LIBRARY} is {named!r}, which cannot be loaded as an MPI library. Correct or unset it.")


def is_preferred() -> bool:
    """Whether the variable was set for this process's launcher, and not by the user."""
    return _preferred is not None and os.environ.get(LIBRARY) == _preferred


def parent_launcher() -> Path | None:
    """The program that started this rank, maybe through a shell or a script."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            with suppress(psutil.Error):
                if (program := Path(parent.exe())).name.startswith(_LAUNCHERS):
                    return program
    return None


def prefer_launchers() -> None:
    """Point mpi4py at the launcher's own library, unless one is chosen already. This starts nothing."""
    global _preferred
    for name in (LIBRARY, _ABI):
        if os.environ.get(name) == "":  # mpi4py would take that for a choice
            del os.environ[name]
    protocol = launcher.protocol()
    if protocol is None or "mpi4py.MPI" in sys.modules or LIBRARY in os.environ:
        return
    parent = parent_launcher()
    prefixes = [parent.parent.parent] if parent and not parent.name.startswith("slurm") else []
    if protocol is Protocol.PMIX:
        family, files = MpiFamily.OPEN_MPI, _open_mpi_files(prefixes)
    else:  # the wheel speaks PMI too, but an op's library is built for its network
        family, files = MpiFamily.MPICH, _files([x for x in prefixes if x != Path(sys.prefix)], MpiFamily.MPICH)
    if found := next((file for file in files if family_of(file) is family), None):
        os.environ[LIBRARY] = _preferred = found


def _files(prefixes: Iterable[Path], family: MpiFamily) -> Iterator[str]:
    for prefix in prefixes:
        for folder in ("lib", "lib64", "lib/*-linux-gnu*"):
            yield from map(str, prefix.glob(f"{folder}/{family.file}"))


def _open_mpi_files(prefixes: list[Path]) -> Iterator[str]:
    """Beside the launcher; else what a loaded module has put on the paths; else the system's."""
    name = MpiFamily.OPEN_MPI.file
    yield from _files(prefixes, MpiFamily.OPEN_MPI)
    yield from (os.path.join(x, name) for x in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if x)
    tools = (Path(folder, "ompi_info") for folder in os.get_exec_path() if os.path.isabs(folder))
    yield from _files((x.resolve().parent.parent for x in tools if os.path.isfile(x)), MpiFamily.OPEN_MPI)
    yield name


def load() -> Any:
    """mpi4py's `MPI` module. This does not start MPI."""
    prefer_launchers()
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            mpi4py.rc.initialize = False
            mpi4py.rc.finalize = mpi4py.rc.finalize is not False
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        cause = "; ".join(str(error).splitlines()[:2])
        raise ShardwrightError(f"MPI cannot be loaded ({cause}). {INSTALL}") from None
    return MPI


def start() -> Any:
    """mpi4py's `MPI` module, with all of the launcher's processes in its world."""
    mpi = load()
    if not mpi.Is_initialized():
        if fault := _mismatch(mpi):
            raise ShardwrightError(f"{fault}. {_remedy()}")
        if launcher.protocol() is Protocol.PMI:  # MPICH aborts if it also sees those of an srun around its mpiexec
            for name in [name for name in os.environ if name.startswith("PMIX_")]:
                del os.environ[name]
        mpi.Init_thread(getattr(mpi, f"THREAD_{sys.modules['mpi4py'].rc.thread_level.upper()}", mpi.THREAD_MULTIPLE))
    if mpi.COMM_WORLD.size == 1 < (started := launcher.announced_size()):
        raise ShardwrightError(
            f"the launcher started {started} processes, but MPI sees each as a job of its own. {_remedy()}"
        )
    return mpi


def _mismatch(mpi: Any) -> str | None:
    """Why starting this library would abort the process."""
    vendor, protocol = mpi.get_vendor()[0], launcher.protocol()
    if protocol is Protocol.PMIX:
        if not any(name.startswith("PMIX_SERVER_URI") for name in os.environ):
            return "a launcher's PMIx variables are set, but they name no server through which to find the other ranks"
        if vendor == "MPICH" and not hasattr(ctypes.CDLL(mpi.__file__), "PMIx_Get_version"):
            return "the launcher speaks PMIx, as Open MPI does, but the library is an MPICH that does not"
    elif vendor == "Open MPI" and (protocol or launcher.announced_size() > 1):
        return "the library is Open MPI, which needs a launcher that speaks PMIx, and this one does not"
    return None


def _remedy() -> str:
    choice = (
        f"Unset {_ABI}, which keeps the launcher's library from being loaded."
        if os.environ.get(_ABI)
        else f"Unset {LIBRARY} to have the launcher's library looked for, or set it to that library's path."
    )
    return (
        "The mpich wheel needs `srun --mpi=pmi2` or MPICH's mpiexec; Open MPI needs `srun --mpi=pmix` or its own "
        f"mpirun. {choice}"
    )
