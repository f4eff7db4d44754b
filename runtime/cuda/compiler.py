"""Compile CUDA with NVRTC, and keep the results on disk."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib import resources
from pathlib import Path

from shardwright.runtime.cache import adding, cache_lock, library_with
from shardwright.runtime.cuda import library
from shardwright.runtime.job.cores import side_by_side
from shardwright.runtime.job.launcher import usable_cores

_HEADERS = (
    "cuda/cu/hardware.cuh",
    "cpu/c/arithmetic.h",
    "cuda/cu/scalar.cuh",
    "cuda/cu/threads.cuh",
    "cuda/cu/philox.cuh",
    "cuda/cu/rows.cuh",
    "cuda/cu/sort.cuh",
    "cuda/cu/tiles.cuh",
    "cuda/cu/attention.cuh",
    "cuda/cu/routes.cuh",
    "cuda/cu/experts.cuh",
)
# No multiply-add is fused unless it is spelt so, or a value would depend on the loop that it was fused into. Denormals
# are kept, as on the CPU; CuPy's own RawModule would flush them.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--disable-warnings")
_LEAST_BATCH = 8
PLAIN = "// plain\n"
"""A source that starts so is compiled without tensor cores and asynchronous copies, apart from the others."""


@cache
def header() -> str:
    return "".join((resources.files("shardwright.runtime") / name).read_text() for name in _HEADERS)


def compile_kernels(sources: Mapping[str, str], capability: int, options: Sequence[str] = ()) -> tuple[bytes, str]:
    """Machine code for kernels, each given by its name and its source; and the compiler's log. This needs no GPU."""
    nvrtc = library.bindings().nvrtc
    text = "#define SW_PLAIN\n" * any(x.startswith(PLAIN) for x in sources.values()) + header()
    text += "".join(source.replace("KERNEL", name) for name, source in sources.items())
    program = nvrtc.createProgram(text, "shardwright.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*_OPTIONS, f"--gpu-architecture=sm_{capability}", *options))
        return nvrtc.getCUBIN(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC rejected Shardwright's kernels:\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


class CudaCompiler:
    """Gives the current GPU's handles of kernels."""

    def __init__(self, capability: int) -> None:
        cuda = library.bindings()
        self._driver = cuda.driver
        self.version: tuple[int, int] = cuda.nvrtc.getVersion()
        known = cuda.nvrtc.getSupportedArchs()
        # A GPU also runs the machine code of an earlier one with the same major number.
        usable = [x for x in known if x // 10 == capability // 10 and x <= capability]
        if not usable:
            remedy = "Use the extra [cuda12] for so old a GPU." if capability < min(known) else "Upgrade NVRTC."
            reason = f"NVRTC {self.version[0]}.{self.version[1]} does not know compute capability {capability / 10}"
            raise library.NoGpu(reason, remedy)
        self._capability = max(usable)
        self.salt = hashlib.sha256(repr((self.version, self._capability, _OPTIONS, header())).encode()).digest()
        self._modules: dict[Path, int] = {}
        self._functions: dict[str, int] = {}

    def functions(self, sources: Iterable[str]) -> dict[str, int]:
        names = {x: "kernel_" + hashlib.sha256(self.salt + x.encode()).hexdigest()[:32] for x in dict.fromkeys(sources)}
        if missing := {name: source for source, name in names.items() if not self._open(name)}:
            with cache_lock():
                left = [(name, source) for name, source in missing.items() if not self._open(name)]
                for is_plain in (False, True):
                    self._compile([pair for pair in left if pair[1].startswith(PLAIN) == is_plain])
        return {source: self._functions[name] for source, name in names.items()}

    def _open(self, name: str) -> bool:
        """False where the file is missing or damaged."""
        if name not in self._functions:
            if (path := library_with(name, ".cubin")) is None:
                return False
            if path not in self._modules:
                try:
                    self._modules[path] = self._driver.moduleLoadData(path.read_bytes())
                except OSError:
                    return False
            self._functions[name] = self._driver.moduleGetFunction(self._modules[path], name)
        return True

    def _compile(self, kernels: Sequence[tuple[str, str]]) -> None:
        count = min(len(usable_cores()), -(-len(kernels) // _LEAST_BATCH))
        batches = [dict(kernels[i::count]) for i in range(count)]
        images = side_by_side([partial(compile_kernels, batch, self._capability) for batch in batches])
        for batch, (image, _) in zip(batches, images, strict=True):
            module = self._driver.moduleLoadData(image)
            self._functions |= {name: self._driver.moduleGetFunction(module, name) for name in batch}
            with suppress(OSError), adding(batch, ".cubin") as file:  # on a full disk, the next run compiles again
                file.write_bytes(image)
