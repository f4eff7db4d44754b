"""Bind the commands that involve no other rank to their addresses."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shardwright.program.instructions import Access, KernelCall
from shardwright.runtime.cpu.numpy_backend import Task
from shardwright.runtime.cuda.blas import Gemm
from shardwright.runtime.cuda.device import Device
from shardwright.runtime.cuda.launches import CudaLaunch
from shardwright.runtime.cuda.memory import DeviceArena
from shardwright.runtime.cuda.schedule import OnHost, Zero

_USUAL_SHARED_BYTES = 48 << 10  # a kernel must ask for more


class LibraryCall(NamedTuple):
    """Work that one of NVIDIA's libraries puts on the compute stream. It touches nothing but its arrays."""

    routine: Callable[[Sequence[int]], object]
    """It takes the arrays' addresses."""
    arrays: tuple[Access, ...]


LocalCommand = CudaLaunch | Gemm | LibraryCall | Zero | OnHost


def compiled(device: Device, commands: Iterable[object]) -> dict[str, int]:
    return device.compiler.functions(x.source for x in commands if isinstance(x, CudaLaunch))


def bind_local(
    command: LocalCommand, device: Device, functions: Mapping[str, int], arena: DeviceArena, stream: int
) -> Task:
    match command:
        case CudaLaunch():
            return _Launcher(device, functions[command.source], command, arena, stream)
        case Gemm():
            return device.blas.bind(command, arena.address)
        case LibraryCall(routine, arrays):
            return partial(routine, list(map(arena.address, arrays)))
        case Zero(buffer):
            return partial(device.runtime.memsetAsync, arena.start_of(buffer), 0, buffer.nbytes, stream)
        case OnHost(call):
            return partial(_run_on_host, call, arena)


def bind_alone(commands: Sequence[LocalCommand], device: Device, arena: DeviceArena) -> Task:
    """One after another on the compute stream."""
    functions = compiled(device, commands)
    tasks = [bind_local(command, device, functions, arena, device.compute) for command in commands]
    return lambda: [task() for task in tasks]


def arrays_of(command: LocalCommand) -> list[Access]:
    match command:
        case Zero(buffer):
            return [Access(buffer, 0, (buffer.count,), (1,))]
        case OnHost(call):
            return [*call.inputs, *call.outputs]
        case LibraryCall(_, arrays):
            return list(arrays)
    return [x for x in (command if isinstance(command, Gemm) else command.arguments) if isinstance(x, Access)]


def _run_on_host(call: KernelCall, arena: DeviceArena) -> None:
    with np.errstate(all="ignore"):
        results = call.op.run([arena.read(access) for access in call.inputs], call.slots, call.attributes)
    for access, result in zip(call.outputs, results, strict=True):
        with arena.filling(access) as array:
            array[...] = result


class _Launcher:
    """A kernel with its arguments, each of eight bytes, and the table of their addresses that the driver takes."""

    __slots__ = ("_kept", "_launch", "_settings")

    def __init__(self, device: Device, function: int, launch: CudaLaunch, arena: DeviceArena, stream: int) -> None:
        numbers = [arena.address(x) if isinstance(x, Access) else x for x in launch.arguments]
        values = np.frombuffer(
            struct.pack("".join("d" if isinstance(x, float) else "q" for x in numbers), *numbers), np.int64
        )
        table = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uintp)
        driver = device.driver
        if launch.shared_bytes > _USUAL_SHARED_BYTES:
            driver.funcSetAttribute(
                function, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared_bytes
            )
        self._launch, self._kept = driver.launchKernel, (values, table)
        grid, block = (launch.blocks, 1, 1), (launch.threads, 1, 1)
        self._settings = (function, *grid, *block, launch.shared_bytes, stream, table.ctypes.data, 0)

    def __call__(self) -> None:
        self._launch(*self._settings)
