"""The one block of memory in which a rank's step runs."""

import ctypes

import numpy as np

from shardwright.graph.errors import ShardwrightError
from shardwright.program.instructions import Access, Life, Program

_ALIGNMENT = 64


def aligned_zeros(nbytes: int) -> np.ndarray:
    block = np.zeros(nbytes + _ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % _ALIGNMENT :]


def release_free_memory() -> None:
    """Hand back to the system what glibc keeps after importing, planning and a dropped module."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)


class Arena:
    """Starts as zeros, which is the optimizer's first state, with the constants in their places."""

    def __init__(self, program: Program) -> None:
        try:
            self._bytes = aligned_zeros(program.memory)
        except MemoryError:
            raise ShardwrightError(
                f"this rank cannot allocate the plan's {program.memory} bytes. Set a lower memory_limit."
            ) from None
        self._base = self._bytes.ctypes.data
        for buffer in program.buffers:
            if buffer.data is not None:
                self.array(Access(buffer, 0, (buffer.count,), (1,)))[...] = buffer.data.ravel()
                buffer.data = None  # it may be a view of the user's module

    def array(self, access: Access) -> np.ndarray:
        """A view, which NumPy checks against the bounds of the access's buffer."""
        buffer = access.buffer
        if 0 in access.shape:
            return np.empty(access.shape, buffer.dtype)
        size, own = buffer.dtype.itemsize, self._bytes[buffer.offset : buffer.offset + buffer.nbytes]
        return np.ndarray(access.shape, buffer.dtype, own, access.offset * size, [s * size for s in access.strides])

    def address(self, access: Access) -> int:
        if access.buffer.life is Life.INDEX or 0 in access.shape:
            return self._base
        return self.array(access).ctypes.data
