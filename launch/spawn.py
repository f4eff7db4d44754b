"""Start ranks on this machine."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from typing import NoReturn

from shardwright.graph.errors import ShardwrightError
from shardwright.runtime.launcher import usable_cores

_ARGUMENTS = "SHARDWRIGHT_ARGUMENTS"

TERMINAL_WIDTH = "SHARDWRIGHT_TERMINAL_WIDTH"
"""Tells rank 0 that its standard error, a pipe to the launcher, ends at a terminal."""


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


def become_job(ranks: int, arguments: Sequence[str]) -> NoReturn:
    """Replace this process with a launcher that runs the same command on so many ranks."""
    environment = {
        "OMP_NUM_THREADS": str(max(1, len(usable_cores()) // ranks)),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        **({TERMINAL_WIDTH: str(os.get_terminal_size(2).columns or 80)} if sys.stderr.isatty() else {}),
        **os.environ,
    }
    # -P keeps the current folder's files from hiding modules. The arguments travel in the environment,
    # because a launcher gives meanings of its own to some, such as a lone colon.
    environment[_ARGUMENTS] = json.dumps(list(arguments))
    command = [find_mpiexec(), "-n", str(ranks), sys.executable, "-P", "-m", "shardwright"]
    os.execve(command[0], command, environment)


def own_arguments() -> list[str]:
    """The command-line arguments, also in a rank that `become_job` started."""
    passed = os.environ.pop(_ARGUMENTS, None)
    return sys.argv[1:] if passed is None else json.loads(passed)
