"""End the whole job, with one message, when one rank fails."""

import io
import os
import signal
import sys
import time
import traceback
import warnings
from types import TracebackType
from typing import Any, NoReturn

from shardwright.graph.errors import ShardwrightError, ShardwrightWarning
from shardwright.runtime import launcher

USER_MISTAKE = 2
STOPPED = 75
"""The exit code of a run that stopped on a signal, and can be resumed."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_TURN = 1.0  # seconds by which rank 0 speaks first, so that an error that all ranks meet is shown once


def end_job(error: BaseException) -> NoReturn:
    """Report an error that nothing caught, and stop every rank."""
    rank, size = launcher.announced_rank(), launcher.announced_size()
    sys.stdout.flush()
    if rank:
        time.sleep(_TURN * (1 + 2 * rank / size))
    where = f" on rank {rank}" if rank else ""
    if isinstance(error, ShardwrightError):
        print(f"shardwright: error{where}: {error}", file=sys.stderr, flush=True)
    elif not isinstance(error, KeyboardInterrupt):
        text = "".join(traceback.format_exception(type(error), error, _from_the_script(error.__traceback__)))
        print(f"shardwright: rank {rank} of {size} failed:\n{text}", end="", file=sys.stderr, flush=True)
    abort(USER_MISTAKE if isinstance(error, ShardwrightError) else 130 if isinstance(error, KeyboardInterrupt) else 1)


def _from_the_script(trace: TracebackType | None) -> TracebackType | None:
    """Without the frames of `shardwright run` above the user's own."""
    start = trace
    while trace is not None:
        frame = trace.tb_frame
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            start = trace
        trace = trace.tb_next
    return start


def abort(code: int) -> NoReturn:
    time.sleep(0.1)  # the launcher drops output that it has not passed on yet
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # MPI would add a message of its own
        mpi.COMM_WORLD.Abort(code)
        time.sleep(5)  # some libraries return from Abort before the launcher acts
    elif "PMI_SIZE" in os.environ:
        # The others may be waiting for this rank to start MPI, and the launcher ends them only on a signal.
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(code)


def install_hooks() -> None:
    """Under a launcher: make uncaught exceptions end the job, and leave warnings to rank 0."""
    if launcher.announced_size() == 1:
        return

    def hook(_kind: Any, error: BaseException, _trace: TracebackType | None) -> None:
        end_job(error)

    sys.excepthook = hook
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe to the launcher: pass on whole lines, at once
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    if launcher.announced_rank():
        warnings.filterwarnings("ignore", category=ShardwrightWarning, append=True)
