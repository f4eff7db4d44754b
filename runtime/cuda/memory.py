"""A step's memory on the GPU, and the host's copies of parts of it."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

from shardwright.program.instructions import Access, Buffer, Program
from shardwright.runtime.cuda.device import Device
from shardwright.runtime.cuda.launches import start_of


def release_with(owner: object, device: Device, release: Callable[[int], None], handle: int) -> None:
    """Give something back to CUDA when its owner is dropped. At exit the driver takes it all back by itself."""

    def run() -> None:
        with suppress(*device.errors):
            release(handle)

    weakref.finalize(owner, run).atexit = False


def pinned_array(device: Device, nbytes: int) -> np.ndarray:
    """Bytes that the GPU can copy to and from while the host does something else."""
    address = device.runtime.hostAlloc(max(nbytes, 1), device.runtime.hostAllocDefault)
    memory = (ctypes.c_uint8 * nbytes).from_address(address)
    release_with(memory, device, device.runtime.freeHost, address)
    return np.ctypeslib.as_array(memory)


def view(access: Access, own: np.ndarray) -> np.ndarray:
    """An access's array, in a copy of its buffer's bytes."""
    dtype = access.buffer.dtype
    if 0 in access.shape:
        return np.empty(access.shape, dtype)
    return np.ndarray(
        access.shape, dtype, own, access.offset * dtype.itemsize, [s * dtype.itemsize for s in access.strides]
    )


class DeviceArena:
    """One allocation. It starts as zeros, which is the optimizer's first state, with the constants in their places."""

    def __init__(self, device: Device, program: Program, nbytes: int) -> None:
        self._device, runtime = device, device.runtime
        self.base = runtime.malloc(nbytes)
        release_with(self, device, runtime.free, self.base)
        runtime.memsetAsync(self.base, 0, nbytes, device.compute)
        for buffer in program.buffers:
            if buffer.data is not None:
                self.upload(buffer, np.ascontiguousarray(buffer.data))
                buffer.data = None  # it may be a view of the user's module

    def address(self, access: Access) -> int:
        return self.base + start_of(access)

    def start_copy(self, buffer: Buffer, host: np.ndarray, to_device: bool) -> None:
        """On the compute stream."""
        runtime, ends = self._device.runtime, (self.base + buffer.offset, host.ctypes.data)
        kind = runtime.memcpyHostToDevice if to_device else runtime.memcpyDeviceToHost
        if buffer.nbytes:
            runtime.memcpyAsync(*ends[:: 1 if to_device else -1], buffer.nbytes, kind, self._device.compute)

    def _copy(self, buffer: Buffer, host: np.ndarray, to_device: bool) -> None:
        self._device.select()
        self.start_copy(buffer, host, to_device)
        self._device.runtime.streamSynchronize(self._device.compute)

    def upload(self, buffer: Buffer, host: np.ndarray) -> None:
        self._copy(buffer, host, True)

    def read(self, access: Access) -> np.ndarray:
        own = np.empty(access.buffer.nbytes, np.uint8)
        self._copy(access.buffer, own, False)
        return view(access, own)

    @contextmanager
    def filling(self, access: Access) -> Iterator[np.ndarray]:
        """For an access that covers its buffer."""
        own = np.empty(access.buffer.nbytes, np.uint8)
        yield view(access, own)
        self.upload(access.buffer, own)
