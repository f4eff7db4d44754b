"""The flags that start a job's ranks."""

import os
from pathlib import Path
from typing import Annotated

import typer

from shardwright.graph.errors import ShardwrightError
from shardwright.launch import spawn
from shardwright.runtime import launcher

Ranks = Annotated[int | None, typer.Option("-n", "--ranks", min=1, help="Start so many ranks on this machine.")]
Hosts = Annotated[str | None, typer.Option(help="Start the ranks on these hosts, such as a,b or a:4,b:4.")]
Hostfile = Annotated[Path | None, typer.Option(help="A file that names a host on each line.")]
Timeout = Annotated[float | None, typer.Option(help="Seconds to wait for a rank that has stalled. Default: 600.")]
MaxRestarts = Annotated[int, typer.Option(min=0, help="Start a job that fails again, so many times at most.")]


def start_ranks(context: typer.Context) -> None:
    """Returns in each rank."""
    ranks, arguments = context.params["ranks"], context.obj
    running = launcher.announced_size()
    if running == 1 and ranks is not None and ranks > 1:
        if os.environ.get("PMI_SIZE") != "1":
            spawn.become_job(ranks, arguments)
    elif ranks in (None, running):
        return
    raise ShardwrightError(f"-n is {ranks}, but a launcher has already started {running} ranks. Leave -n out.")
