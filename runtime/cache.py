"""The folder in which compiled kernels, traces and measurements of this machine are kept.

Kernels are added in libraries, whose names end in their checksums, and each kernel's name is a link to its library.
"""

import atexit
import fcntl
import hashlib
import os
import platform
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path

from shardwright.common.errors import ShardwrightError, warn

_LEAST_FREE_BYTES = 8 << 20
_PATIENCE_SECONDS = 15.0
_TEMPORARY_ROOTS = ("/tmp", "/var/tmp")
_PROCESSOR_LINES = ("model", "flags", "Features", "features", "CPU part", "CPU implementer", "cpu\t", "isa")
_stuck_locks: set[Path] = set()


def _is_ours(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _not_private(folder: Path) -> str | None:
    """Why not, if it is not. Code is loaded from the cache, so no other user may be able to change it."""
    if not folder.is_absolute():
        return "does not exist"  # the user has no home
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        modes = [parent.stat().st_mode for parent in folder.resolve().parents]
        is_ours = _is_ours(folder.stat()) and folder.lstat().st_uid in (0, os.getuid())
    except OSError as error:
        return f"cannot be made ({error.strerror})"
    can_be_swapped = any(mode & stat.S_IWOTH and not mode & stat.S_ISVTX for mode in modes)
    return None if is_ours and not can_be_swapped else "can be changed by other users"


def _unfit(folder: Path) -> str | None:
    """Why new kernels could not be kept in a folder, or not be loaded from it."""
    try:
        with tempfile.TemporaryDirectory(dir=folder) as trial:
            (Path(trial) / "link").symlink_to("file")
            (Path(trial) / "file").write_bytes(bytes(1 << 14))  # a quota shows in no other way
        disk = os.statvfs(folder)
    except OSError as error:
        return f"cannot be written ({error.strerror})"
    if disk.f_flag & getattr(os, "ST_NOEXEC", 0):
        return "is mounted with noexec"
    return "is on a full disk" if disk.f_blocks and disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES else None


def _wanted() -> Path:
    if chosen := os.environ.get("SHARDWRIGHT_CACHE"):
        return Path(os.path.expanduser(chosen)).absolute()
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME", "").strip() or usual), "shardwright")


def _spares() -> Iterator[Path]:
    roots = (os.environ.get("TMPDIR"), *_TEMPORARY_ROOTS)
    named = (Path(root).absolute() / f"shardwright-{os.getuid()}" for root in roots if root and os.path.isdir(root))
    return (folder for folder in named if not os.path.islink(folder))


@cache
def cache_folder() -> Path:
    wanted = _wanted()
    danger = _not_private(wanted)
    fault = danger or _unfit(wanted)
    if fault is None:
        return wanted.resolve()
    spare = next((x for x in _spares() if not (_not_private(x) or _unfit(x))), None)
    if spare is None and danger is None:
        warn(f"{wanted} {fault}, and no temporary folder can take its place. SHARDWRIGHT_CACHE moves the cache.")
        return wanted.resolve()  # what it holds may be enough
    folder = spare or _for_this_run(f"{wanted} {fault}")
    warn(f"{wanted} {fault}, so the cache is in {spare or 'a temporary folder'}. SHARDWRIGHT_CACHE moves it.")
    return folder.resolve()


def _for_this_run(fault: str) -> Path:
    try:
        folder = tempfile.mkdtemp(prefix="shardwright-")
    except OSError:
        raise ShardwrightError(
            f"{fault}, and there is no temporary folder for the cache. Set SHARDWRIGHT_CACHE to a folder of your own."
        ) from None
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@contextmanager
def cache_lock(work: str = "") -> Iterator[None]:
    """Lets one process do work that others with its processor can then reuse. It only saves time: where files cannot
    be locked, or the holder is stopped or slow, all do the work."""
    path = cache_folder() / f"lock-{_digest((processor() + work).encode())}"
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, descriptor)
            if _acquire(descriptor, 0 if path in _stuck_locks else _PATIENCE_SECONDS):
                _stuck_locks.discard(path)
            else:
                _stuck_locks.add(path)
        yield


def _acquire(descriptor: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)


@contextmanager
def adding(names: Iterable[str], suffix: str) -> Iterator[Path]:
    """A file to write several kernels to. It then appears in the cache whole, with a link for each of their names."""
    with tempfile.TemporaryDirectory(dir=cache_folder(), ignore_cleanup_errors=True) as folder:
        file = Path(folder) / f"library{suffix}"
        yield file
        # Never the name of an earlier library, which another host may have mapped.
        library = cache_folder() / f"library_{os.urandom(6).hex()}_{_digest(file.read_bytes())}{suffix}"
        file.chmod(0o700)
        file.replace(library)
        for name in names:
            link = Path(folder) / f"{name}{suffix}"
            link.symlink_to(library.name)
            link.replace(cache_folder() / link.name)


def library_with(name: str, suffix: str) -> Path | None:
    """The library that has a kernel, unless it is missing, damaged or not ours. A damaged one can crash its loader."""
    with suppress(OSError):
        library = cache_folder() / Path(os.readlink(cache_folder() / f"{name}{suffix}")).name
        status = library.lstat()
        if stat.S_ISREG(status.st_mode) and _is_ours(status) and _is_whole(library, status.st_size, status.st_mtime_ns):
            return library
    return None


@lru_cache(maxsize=1 << 10)
def _is_whole(library: Path, *_stamp: int) -> bool:
    return library.stem.endswith(_digest(library.read_bytes()))


class CachedFiles:
    """The files of one kind that were used last. Each begins with a checksum of its name and its content."""

    def __init__(self, kind: str, most: int) -> None:
        self._kind, self._most = kind, most

    def read(self, key: str) -> bytes | None:
        """None if the file is missing, damaged or not ours."""
        file = cache_folder() / f"{self._kind}-{key}"
        with suppress(OSError):
            if stat.S_ISREG((status := file.lstat()).st_mode) and _is_ours(status):
                checksum, _, content = file.read_bytes().partition(b"\n")
                if checksum == _digest(file.name.encode() + content).encode():
                    os.utime(file)
                    return content
        return None

    def write(self, key: str, content: bytes) -> None:
        """Several ranks may write one file at once. It only saves time, so a failure is no error."""
        file = cache_folder() / f"{self._kind}-{key}"
        with suppress(OSError):
            descriptor, draft = tempfile.mkstemp(prefix=f"{self._kind}-", dir=file.parent)
            with open(descriptor, "wb") as stream:
                stream.write(_digest(file.name.encode() + content).encode() + b"\n" + content)
            os.replace(draft, file)
        with suppress(OSError):
            for old in sorted(file.parent.glob(f"{self._kind}-*"), key=lambda x: x.lstat().st_mtime)[: -self._most]:
                old.unlink(missing_ok=True)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


@cache
def processor() -> str:
    """Text that differs between processors that need different code."""
    lines = []
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    return "\n".join(x for x in lines if x.startswith(_PROCESSOR_LINES)) or platform.processor() or platform.machine()
