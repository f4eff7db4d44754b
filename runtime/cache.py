"""The folder in which compiled kernels and measurements of this machine are kept."""

import fcntl
import os
import platform
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import platformdirs

from shardwright.graph.errors import warn


def _is_private(folder: Path) -> bool:
    """Libraries are loaded from the cache, so no other user may be able to write to it."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & 0o022 and os.access(folder, os.W_OK)


@cache
def cache_folder() -> Path:
    wanted = Path(os.environ.get("SHARDWRIGHT_CACHE") or platformdirs.user_cache_dir("shardwright"))
    if _is_private(wanted):
        return wanted
    spare = Path(tempfile.gettempdir()) / f"shardwright-{os.getuid()}"
    if spare.is_symlink() or not _is_private(spare):
        spare = Path(tempfile.mkdtemp(prefix="shardwright-"))
    warn(f"{wanted} is not a private, writable folder, so the cache is in {spare}. SHARDWRIGHT_CACHE moves it.")
    return spare


@contextmanager
def cache_lock() -> Iterator[None]:
    """Lets one process do work that the others can then reuse. Where files cannot be locked, all do it."""
    with open(cache_folder() / "lock", "a") as file:
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def adding(names: Iterable[str], suffix: str) -> Iterator[Path]:
    """A file to write several kernels to. It then appears in the cache whole, with a link for each of their names."""
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        file = Path(folder) / f"library_{os.urandom(12).hex()}{suffix}"
        yield file
        file.replace(cache_folder() / file.name)
        for name in names:
            link = Path(folder) / f"{name}{suffix}"
            link.symlink_to(file.name)
            link.replace(cache_folder() / link.name)


@cache
def processor() -> str:
    """Text that differs between processors that need different code."""
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
        return "\n".join(line for line in first if line.startswith(("model", "flags", "Features", "CPU part")))
    return platform.processor() or platform.machine()
