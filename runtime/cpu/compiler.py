"""Compile C with the system's compiler, and keep the results on disk."""

import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from importlib import resources

from shardwright.runtime.cache import adding, cache_folder, cache_lock, library_with, processor
from shardwright.runtime.job.cores import side_by_side
from shardwright.runtime.job.launcher import usable_cores

Kernel = Callable[[int, int], None]
"""Every kernel takes the addresses of an array of pointers and of an array of int64."""

_FLAGS = ("-O3", "-std=gnu11", "-fPIC", "-shared", "-fopenmp-simd", "-fwrapv", "-fno-strict-aliasing")
_FLOAT_FLAGS = ("-fno-math-errno", "-fno-trapping-math")
_NO_COPIED_BRANCHES = "--param=max-jump-thread-duplication-stmts=0"
"""Or GCC makes jumps of the selections in a loop's last, scalar steps. Clang ignores a `--param`."""
_LOOPS_TOGETHER = 8  # at least, in one run of the compiler, so that its start is worth it
_X86_FLAGS = ("-march=native", "-mprefer-vector-width=512")


class CompilerError(Exception):
    """There is no C compiler that works."""


@cache
def c_source(name: str) -> str:
    """With our own headers in place, so that a kernel's name in the cache follows them too."""
    text = (resources.files(__package__) / "c" / name).read_text()
    return re.sub(r'#include "(.+)"', lambda found: c_source(found[1]), text)


@cache
def _with_macros(file: str, *macros: tuple[str, object]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in macros) + c_source(file)


def shared_compiler() -> "Compiler":
    """One that remembers the kernels that it has loaded."""
    return _compiler_for(os.environ.get("CC"), os.environ.get("PATH"))


@cache
def _compiler_for(*_environment: str | None) -> "Compiler":
    return Compiler()


class Compiler:
    """Sources define one function, under the name KERNEL."""

    def __init__(self) -> None:
        chosen = shlex.split(os.environ.get("CC", ""))
        program = next(filter(None, map(shutil.which, chosen[:1] or ("cc", "gcc", "clang"))), None)
        if program is None:
            raise CompilerError(
                f"the C compiler {chosen[0]} (CC) was not found" if chosen else "no C compiler was found"
            )
        native = _X86_FLAGS if platform.machine() in ("x86_64", "AMD64") else ("-mcpu=native",)
        self.program = program
        self._command = [program, *chosen[1:], *_FLAGS, *_FLOAT_FLAGS, _NO_COPIED_BRANCHES, *native]
        self._header = "".join(map(c_source, ("scalar.h", "arithmetic.h", "narrow.h")))
        identity = (self._command, os.stat(program).st_mtime, processor(), self._header)
        self.identity = hashlib.sha256(repr(identity).encode()).digest()
        self._loaded: dict[str, Kernel] = {}

    def loops(self, sources: Iterable[str]) -> dict[str, Kernel]:
        """Kernels that are compiled together, in a run of the compiler on each core."""
        return self._load(list(dict.fromkeys(sources)), "-ffp-contract=off", "")

    def kernel(self, file: str, flag: str = "-ffp-contract=fast", /, **macros: object) -> Kernel:
        source = _with_macros(file, *macros.items())
        return self._load([source], flag, f"{file} {macros}")[source]

    def _load(self, sources: Sequence[str], flag: str, lock: str) -> dict[str, Kernel]:
        names = {
            source: "kernel_" + hashlib.sha256(self.identity + source.encode()).hexdigest()[:32]
            for source in sources
            if source not in self._loaded
        }
        if missing := {source: name for source, name in names.items() if not self._open(source, name)}:
            with cache_lock(lock):
                if missing := {source: name for source, name in missing.items() if not self._open(source, name)}:
                    count = max(1, min(len(usable_cores()), len(missing) // _LOOPS_TOGETHER))
                    shares = (dict(list(missing.items())[i::count]) for i in range(count))
                    side_by_side([partial(self._compile, share, flag) for share in shares])
            if not all(self._open(source, name) for source, name in missing.items()):
                raise CompilerError(f"compiled kernels cannot be loaded from {cache_folder()}")
        return {source: self._loaded[source] for source in sources}

    def _open(self, source: str, name: str) -> bool:
        """False where the library is missing or damaged."""
        if (library := library_with(name, ".so")) is None:
            return False
        try:
            function = getattr(ctypes.CDLL(str(library)), name)
        except (OSError, AttributeError):
            return False
        function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_void_p), None
        self._loaded[source] = function
        return True

    def _compile(self, names: dict[str, str], flag: str) -> None:
        text = self._header + "".join(source.replace("KERNEL", name) for source, name in names.items())
        try:
            with adding(names.values(), ".so") as library:
                command = [*self._command, flag, "-x", "c", "-", "-o", str(library), "-lm"]
                environment = os.environ | {"TMPDIR": str(library.parent)}  # if killed, it leaves files
                done = subprocess.run(command, input=text, text=True, capture_output=True, check=False, env=environment)
                if done.returncode:
                    reason = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr[:200])
                    raise CompilerError(f"the C compiler {command[0]} failed ({reason.strip()})")
        except OSError as error:
            raise CompilerError(f"kernels could not be compiled into {cache_folder()} ({error.strerror})") from None
