"""A step's memory on the GPU, and the host's copies of parts of it."""

import copy
import ctypes
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

import numpy as np

from shardwright.common.errors import ShardwrightError
from shardwright.common.units import bytes_text
from shardwright.program.instructions import Access, Buffer
from shardwright.program.program import Program
from shardwright.runtime.cpu.arena import view
from shardwright.runtime.cuda.device import Device
from shardwright.runtime.cuda.launches import ALIGNMENT, round_up
from shardwright.runtime.cuda.library import first_line
from shardwright.runtime.store import Store

LIBRARY_START = 1 << 58
"""Buffers at offsets from here on lie in the workspace of the libraries' calls, which is an allocation of its own."""
_BYTES_PER_COPY = 64 << 10  # starting a copy takes about as long as moving so many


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


class DeviceBlock:
    """An allocation that starts as zeros."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self.address, self.nbytes = device.runtime.malloc(max(nbytes, 1)), nbytes
        release_with(self, device, device.runtime.free, self.address)
        device.runtime.memsetAsync(self.address, 0, max(nbytes, 1), device.compute)


class HostBlock(DeviceBlock):
    """Under unified addressing, which CUDA has on all 64-bit systems, kernels reach pinned memory by the host's own
    address. They read and write it at once, so both directions of the link work, and nothing is staged."""

    def __init__(self, device: Device, nbytes: int) -> None:
        try:
            self.array = pinned_array(device, nbytes)
        except device.errors as error:
            raise ShardwrightError(
                f"this rank cannot pin {bytes_text(nbytes)} of its host's memory for the optimizer's state "
                f"({first_line(error)}). Free some, raise `ulimit -l`, or use more hosts."
            ) from None
        self.array[:], self.address = 0, self.array.ctypes.data


_library_blocks: weakref.WeakValueDictionary[Device, DeviceBlock] = weakref.WeakValueDictionary()


def new_store(device: Device) -> Store[DeviceBlock]:
    return Store(partial(DeviceBlock, device), partial(HostBlock, device))


class DeviceArena:
    """A program's view of the store, with its constants in their places. `nbytes` includes the workspaces."""

    def __init__(
        self, device: Device, program: Program, nbytes: int, store: Store[DeviceBlock], make_room: Callable[[], object]
    ) -> None:
        self._device, self._places = device, store.place(program, nbytes, make_room)
        self._work, self._work_start = store.work, program.work_start
        self._library: DeviceBlock | None = None
        for buffer in program.buffers:
            if buffer.data is not None:
                self.upload(buffer, np.ascontiguousarray(buffer.data))
                buffer.data = None  # it may be a view of the user's module

    def reserve_for_libraries(self, nbytes: int) -> None:
        """All steps on a GPU share this workspace, since they run one at a time."""
        block = _library_blocks.get(self._device)
        if nbytes and (block is None or block.nbytes < nbytes):
            block = _library_blocks[self._device] = DeviceBlock(self._device, nbytes)
        self._library = block if nbytes else None

    def only(self, buffer: Buffer) -> "DeviceArena":
        """For a weight, with no hold on the rest of the memory."""
        if buffer not in self._places:
            return self
        part = copy.copy(self)
        part._places, part._work, part._library = {buffer: self._places[buffer]}, self._places[buffer][0], None
        return part

    def start_of(self, buffer: Buffer) -> int:
        if buffer.offset >= LIBRARY_START and self._library:
            return self._library.address + buffer.offset - LIBRARY_START
        block, start = self._places.get(buffer) or (self._work, buffer.offset - self._work_start)
        return block.address + start

    def address(self, access: Access) -> int:
        return self.start_of(access.buffer) + access.offset * access.buffer.dtype.itemsize

    def start_copy(self, buffer: Buffer, host: np.ndarray, to_device: bool) -> None:
        """On the compute stream."""
        runtime, ends = self._device.runtime, (self.start_of(buffer), host.ctypes.data)
        kind = runtime.memcpyHostToDevice if to_device else runtime.memcpyDeviceToHost
        if buffer.nbytes:
            runtime.memcpyAsync(*ends[:: 1 if to_device else -1], buffer.nbytes, kind, self._device.compute)

    def _copy(self, buffer: Buffer, host: np.ndarray, to_device: bool) -> None:
        self._device.select()
        if not buffer.on_host:
            self.start_copy(buffer, host, to_device)
        self._device.runtime.streamSynchronize(self._device.compute)
        if buffer.on_host:
            target, source = (self.start_of(buffer), host.ctypes.data)[:: 1 if to_device else -1]
            ctypes.memmove(target, source, buffer.nbytes)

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


class Scratch(DeviceArena):
    """Zeros in place of the buffers of some arrays, for work that must change nothing."""

    def __init__(self, device: Device, arrays: Iterable[Access]) -> None:
        buffers = list(dict.fromkeys(x.buffer for x in arrays))
        *starts, nbytes = itertools.accumulate((round_up(x.nbytes, ALIGNMENT) for x in buffers), initial=0)
        with device.needing(nbytes):
            block = DeviceBlock(device, nbytes)
        self._device, self._library = device, None
        self._places = {buffer: (block, start) for buffer, start in zip(buffers, starts, strict=True)}


class DeviceRows:
    """Rows of a dense matrix, which are copied in stretches. Those that lie close together share one."""

    def __init__(self, device: Device, arena: DeviceArena, access: Access) -> None:
        self._device, self._arena, self._access = device, arena, access
        self._row_bytes = access.shape[1] * access.buffer.dtype.itemsize

    def read(self, rows: np.ndarray) -> np.ndarray:
        values = np.empty((len(rows), self._access.shape[1]), self._access.buffer.dtype)
        for chosen, first, stretch in self._stretches(rows):
            self._copy(first, stretch, to_device=False)
            values[chosen] = stretch[rows[chosen] - first]
        return values

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        for chosen, first, stretch in self._stretches(rows):
            if len(stretch) > len(rows[chosen]):
                self._copy(first, stretch, to_device=False)
            stretch[rows[chosen] - first] = values[chosen]
            self._copy(first, stretch, to_device=True)

    def filling(self) -> AbstractContextManager[np.ndarray]:
        return self._arena.filling(self._access)

    def _stretches(self, rows: np.ndarray) -> Iterator[tuple[slice, int, np.ndarray]]:
        """For each, which of the rows it has, its first row, and room for it."""
        breaks = (np.flatnonzero((np.diff(rows) - 1) * self._row_bytes > _BYTES_PER_COPY) + 1).tolist()
        for start, stop in itertools.pairwise([0, *breaks, len(rows)] if len(rows) else []):
            first, last = int(rows[start]), int(rows[stop - 1])
            yield (
                slice(start, stop),
                first,
                np.empty((last + 1 - first, self._access.shape[1]), self._access.buffer.dtype),
            )

    def _copy(self, first: int, host: np.ndarray, to_device: bool) -> None:
        device, runtime = self._device, self._device.runtime
        ends = (self._arena.address(self._access) + first * self._row_bytes, host.ctypes.data)
        if self._access.buffer.on_host:
            runtime.streamSynchronize(device.compute)
            target, source = ends[:: 1 if to_device else -1]
            ctypes.memmove(target, source, host.nbytes)
            return
        kind = runtime.memcpyHostToDevice if to_device else runtime.memcpyDeviceToHost
        device.select()
        runtime.memcpyAsync(*ends[:: 1 if to_device else -1], host.nbytes, kind, device.compute)
        runtime.streamSynchronize(device.compute)
