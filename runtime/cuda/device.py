"""A rank's GPU: which one it is, and what every step on it shares."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from shardwright.common.errors import ShardwrightError
from shardwright.runtime.cuda import library
from shardwright.runtime.cuda.blas import Blas
from shardwright.runtime.cuda.compiler import CudaCompiler
from shardwright.runtime.cuda.library import INSTALL, NoGpu, first_line

_OUT_OF_MEMORY = 2  # in both the runtime's and the driver's numbering
USE_NODE_PRIORITY = 8
_MODULE_VERSION = "/sys/module/nvidia/version"
_MOST_SHARED_BYTES = 99 << 10  # of every GPU from compute capability 8.0 on, which so all get the same kernels


class Gpu(NamedTuple):
    number: int
    """Among those that this process sees."""
    identity: str
    """The same in every process that uses this GPU, whatever its index there."""
    name: str
    capability: int
    """90 for compute capability 9.0."""
    processors: int
    hertz: float
    bandwidth: float
    memory: int


def visible_gpus() -> list[Gpu]:
    library.check_installed()
    runtime = library.bindings().runtime
    try:
        found = [_describe(index) for index in range(runtime.getDeviceCount())]
    except runtime.CUDARuntimeError as error:
        remedy = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that the driver is new enough for CuPy's CUDA."
        raise NoGpu(f"CUDA finds no usable GPU ({first_line(error)})", remedy) from None
    if not found:
        raise NoGpu("CUDA finds no GPU", "Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    return found


def _describe(index: int) -> Gpu:
    runtime = library.bindings().runtime
    facts = runtime.getDeviceProperties(index)
    # CuPy reads the UUID as text, which ends at any zero byte, so the GPU's place is added.
    identity = f"{runtime.deviceGetPCIBusId(index)} {facts['uuid'][:16].hex()}"
    return Gpu(
        index,
        f"{platform.node()} {identity}",
        facts["name"].decode(errors="replace"),
        10 * facts["major"] + facts["minor"],
        facts["multiProcessorCount"],
        1e3 * facts["clockRate"],
        2e3 * facts["memoryClockRate"] * facts["memoryBusWidth"] / 8,
        facts["totalGlobalMem"],
    )


class Device:
    """The streams, the loaded kernels and a cuBLAS handle. They last as long as the process."""

    def __init__(self, gpu: Gpu) -> None:
        cuda = library.bindings()
        self.gpu, self.runtime, self.driver = gpu, cuda.runtime, cuda.driver
        self.errors = (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError)
        runtime = self.runtime
        self.select()
        self.compute = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
        self._streams: list[int] = [self.compute]
        most = runtime.deviceGetAttribute(runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu.number)
        self.shared_bytes = min(most, _MOST_SHARED_BYTES)
        self.compiler = CudaCompiler(gpu.capability)
        self.blas = Blas(self.compute, runtime.malloc)

    def select(self) -> None:
        """Other code in the process, or another thread, may have a different current device."""
        self.runtime.setDevice(self.gpu.number)

    def stream(self, number: int) -> int:
        """Number 0 is for compute, and the rest are for communication. Other ranks wait for that, so its blocks go
        first."""
        while len(self._streams) <= number:
            self._streams.append(self.runtime.streamCreateWithPriority(self.runtime.streamNonBlocking, -1))
        return self._streams[number]

    def captured(self, issue: Callable[[], object]) -> int:
        """A CUDA graph, ready to launch, of what a function puts on the compute stream and those that wait for it."""
        runtime = self.runtime
        # In the relaxed mode, CUDA calls of other threads and of finalizers do not spoil the capture.
        runtime.streamBeginCapture(self.compute, runtime.streamCaptureModeRelaxed)
        try:
            issue()
        except BaseException:
            with suppress(*self.errors):
                runtime.graphDestroy(runtime.streamEndCapture(self.compute))
            raise
        graph, ready = runtime.streamEndCapture(self.compute), ctypes.c_void_p()
        # CuPy's own call takes no flags, and without this one a graph drops its streams' priorities.
        status = library.driver().cuGraphInstantiateWithFlags(
            ctypes.byref(ready), ctypes.c_void_p(graph), ctypes.c_ulonglong(USE_NODE_PRIORITY)
        )
        runtime.graphDestroy(graph)
        if status or not ready.value:
            raise RuntimeError(f"cuGraphInstantiateWithFlags failed with status {status}")
        return ready.value

    def versions(self) -> str:
        driver, (major, minor), blas = self.runtime.driverGetVersion(), self.compiler.version, self.blas.version
        found = f"driver {driver // 1000}.{driver % 1000 // 10}, NVRTC {major}.{minor}"
        found += f", cuBLAS {blas // 10000}.{blas // 100 % 100}.{blas % 100}"
        with suppress(OSError):  # the number above is only that of the CUDA release that the driver supports
            found += f", module {Path(_MODULE_VERSION).read_text().strip()}"
        return found

    def free_memory(self) -> int:
        self.select()
        return self.runtime.memGetInfo()[0]

    @contextmanager
    def needing(self, nbytes: int) -> Iterator[None]:
        """Explain running out of memory, for a step that needs so many bytes."""
        try:
            yield
        except self.errors as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise ShardwrightError(
                f"GPU {self.gpu.number} ({self.gpu.name}) is out of memory: the step needs {nbytes} bytes, and "
                f"{self.free_memory()} of {self.gpu.memory} are free. Set a lower memory_limit, or use more GPUs."
            ) from None


@cache
def _open(gpu: Gpu) -> Device:
    runtime = library.bindings().runtime
    try:
        return Device(gpu)
    except runtime.CUDARuntimeError as error:
        remedy = "See with nvidia-smi whether another process holds it or its memory."
        raise NoGpu(f"GPU {gpu.number} ({gpu.name}) cannot be used ({first_line(error)})", remedy) from None
    except (RuntimeError, OSError, ImportError) as error:
        raise NoGpu(f"NVRTC or cuBLAS cannot be loaded ({first_line(error)})", INSTALL) from None


def device_for(rank_on_host: int) -> Device:
    """Ranks take the visible GPUs in turn. Under Slurm's --gpus-per-task, each sees only its own, as number 0."""
    gpus = visible_gpus()
    return _open(gpus[rank_on_host % len(gpus)])
