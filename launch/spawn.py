"""Start ranks on this machine."""

import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from shardwright.launch.mpiexec import launcher_command

_ARGUMENTS = "SHARDWRIGHT_ARGUMENTS"

TERMINAL_WIDTH = "SHARDWRIGHT_TERMINAL_WIDTH"
"""Tells rank 0 that its standard error, a pipe to the launcher, ends at a terminal."""


def become_job(ranks: int, arguments: Sequence[str]) -> NoReturn:
    """Replace this process with a launcher that runs the same command on so many ranks."""
    environment = {
        **({TERMINAL_WIDTH: str(os.get_terminal_size(2).columns or 80)} if sys.stderr.isatty() else {}),
        **os.environ,
    }
    # -P keeps the current folder's files from hiding modules. The arguments travel in the environment,
    # because a launcher gives meanings of its own to some, such as a lone colon.
    environment[_ARGUMENTS] = json.dumps(list(arguments))
    command, environment = launcher_command(ranks, [sys.executable, "-P", "-m", "shardwright"], environment)
    os.execve(command[0], command, environment)


def own_arguments() -> list[str]:
    """The command-line arguments, also in a rank that `become_job` started."""
    passed = os.environ.pop(_ARGUMENTS, None)
    return sys.argv[1:] if passed is None else json.loads(passed)
