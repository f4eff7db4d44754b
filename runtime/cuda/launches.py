"""What a GPU is told to do, as plain data, and the pieces of CUDA source that all kernels are written with."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.graph.place import merge_runs, row_major_strides
from shardwright.program.instructions import Access, Buffer, Life

THREADS = 256
VECTOR_BYTES = 16
ALIGNMENT = 256
MOST_ARGUMENTS = 4096 // 8

_TYPES = {
    "bool": "unsigned char",
    "uint8": "unsigned char",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "float32": "float",
    "float64": "double",
}

Argument = Access | int | float
"""A kernel takes a pointer to an access's first element, a long long, or a double."""


class CudaLaunch(NamedTuple):
    source: str
    """It defines one kernel, under the name KERNEL."""
    blocks: int
    threads: int
    arguments: tuple[Argument, ...]
    """They must be laid end to end in memory, because a kernel may take them all as one struct."""
    shared_bytes: int = 0


class Workspace:
    """Memory beyond the buffer plan's, which the kernels of one instruction use between them."""

    def __init__(self, start: int) -> None:
        self.start = self.stop = self._next = round_up(start, ALIGNMENT)

    def take(self, shape: Sequence[int], dtype: np.dtype) -> Access:
        buffer = Buffer(math.prod(shape), dtype, offset=self._next)
        self._next += round_up(buffer.nbytes, ALIGNMENT)
        self.stop = max(self.stop, self._next)
        return Access(buffer, 0, tuple(shape), row_major_strides(shape))

    @property
    def taken(self) -> int:
        return self._next - self.start

    def clear(self, but: int = 0) -> None:
        self._next = self.start + but


def parts(count: int, size: int) -> int:
    """How many parts of a size cover a count."""
    return -(-count // size)


def round_up(count: int, unit: int) -> int:
    return parts(count, unit) * unit


def cuda_type(dtype: np.dtype) -> str:
    return _TYPES.get(dtype.name, dtype.name)


def start_of(access: Access) -> int:
    """In bytes from the start of the arena."""
    return access.buffer.offset + access.offset * access.buffer.dtype.itemsize


def is_dense(access: Access) -> bool:
    return merge_runs(zip(access.shape, access.strides, strict=True)) == merge_runs([(math.prod(access.shape), 1)])


def is_aligned(access: Access, length: int) -> bool:
    """Whether the last dimension is dense, and starts at the address of a vector of so many elements."""
    itemsize = access.buffer.dtype.itemsize
    *others, (_, stride) = zip(access.shape, access.strides, strict=True)
    steps = [start_of(access), *(step * itemsize for count, step in others if count > 1)]
    return stride == 1 and not any(step % min(length * itemsize, VECTOR_BYTES) for step in steps)


def has_vectors(access: Access, length: int) -> bool:
    """Whether the last dimension is made of aligned vectors of so many elements."""
    return is_aligned(access, length) and access.shape[-1] % length == 0


def index_type(accesses: Iterable[Access]) -> str:
    """32 bits, which divide faster, where no count or offset comes near their end."""
    reach = 0
    for access in accesses:
        last = sum((size - 1) * stride for size, stride in zip(access.shape, access.strides, strict=True))
        reach = max(reach, math.prod(access.shape), 0 if access.buffer.life is Life.INDEX else last)
    return "unsigned" if reach < 1 << 31 else "unsigned long long"
