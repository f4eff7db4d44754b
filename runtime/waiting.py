"""Wait for other ranks, and show the watchdog where. Only a wait that turns out long costs anything."""

import operator
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from shardwright.common.errors import ShardwrightError
from shardwright.runtime.job.watchdog.status import Status

status = Status()
call = "start-up"
"""The public call that the ranks agreed on last."""

_running: tuple[Iterator[Any], Sequence[str]] | None = None
_in_background: set[int] = set()
_is_idle = False
"""Whether the rank has nothing to do but wait for one of those threads."""
_SHORTEST_NAP, _LONGEST_NAP = 5e-5, 5e-4


class PeerLostError(ShardwrightError):
    """Another rank has gone. If the watchdog knows why, it gives that reason in place of this."""


def wait_until(ready: Callable[[], Any]) -> None:
    """Yield the core while waiting, since ranks may outnumber cores; sleep once the wait is long."""
    if ready():
        return
    if threading.get_ident() in _in_background:
        return _wait_in_background(ready)
    patience = time.monotonic() + 0.05
    while time.monotonic() < patience:
        os.sched_yield()
        if ready():
            return
    with blocked():
        while not ready():
            if status.exit_code:
                os._exit(status.exit_code)
            time.sleep(2e-4)


def go_to_background() -> None:
    """This thread runs beside compute, so it must wait without taking the core. The watchdog does not see it."""
    _in_background.add(threading.get_ident())


def _wait_in_background(ready: Callable[[], Any]) -> None:
    nap, patience = _SHORTEST_NAP, time.monotonic() + 0.05
    while not ready():
        if _is_idle and time.monotonic() < patience:
            os.sched_yield()
        else:
            time.sleep(nap)
            nap = min(2 * nap, _LONGEST_NAP)


def wait_for(done: threading.Event) -> None:
    """Wait for what such a thread does, and leave it the core."""
    global _is_idle
    _is_idle = True
    try:
        if not done.wait(0.05):
            with blocked():
                while not done.wait(0.01):
                    if status.exit_code:
                        os._exit(status.exit_code)
    finally:
        _is_idle = False


def in_turn(tasks: Sequence[Callable[[], object]], names: Sequence[str]) -> None:
    """Run tasks. A long wait within one goes by that task's name."""
    global _running
    rest = iter(tasks)
    _running = rest, names
    try:
        for task in rest:
            task()
    finally:
        _running = None


def _place() -> str:
    if _running is None:
        return call
    rest, names = _running
    name = names[len(names) - operator.length_hint(rest) - 1]
    return f"{name}, within {call}" if name else call


@contextmanager
def blocked(name: str = "") -> Iterator[None]:
    """Around a call that waits for other ranks by itself, as MPI's blocking ones do."""
    if status.wait:
        yield
        return
    status.begin_wait(f"{name}, within {call}" if name else _place())
    try:
        yield
    finally:
        status.end_wait()


@contextmanager
def at_length() -> Iterator[None]:
    """Around our own planning, compiling, loading and saving, which a short timeout must not cut off. It can also
    decorate a function."""
    before, status.at_length = status.at_length, True
    try:
        yield
    finally:
        status.at_length = before
