"""Compiled kernels with their arguments, to be run alone or on several threads."""

import ctypes
import enum
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from shardwright.common.errors import warn
from shardwright.graph.place import Place
from shardwright.program.instructions import Access
from shardwright.runtime.cpu.arena import Arena, aligned_zeros
from shardwright.runtime.cpu.compiler import Compiler, CompilerError, Kernel
from shardwright.runtime.cpu.numpy_backend import Task


class HalfMethod(enum.IntEnum):
    """How `c/half_product.h` multiplies."""

    WIDENED = 0
    DOTS = 1
    AMX = 2


class Launch:
    """A kernel with its arguments, and the tables that they point to. An array is an address or a NumPy array."""

    __slots__ = ("_kept", "kernel", "numbers", "pointers", "table")

    def __init__(self, kernel: Kernel, arrays: Sequence[Any], numbers: Iterable[int]) -> None:
        pointers = np.array([x if isinstance(x, int) else x.ctypes.data for x in arrays], np.uintp)
        self.kernel, self.table, self._kept = kernel, np.fromiter(numbers, np.int64), (arrays, pointers)
        self.pointers, self.numbers = pointers.ctypes.data, self.table.ctypes.data

    def __call__(self) -> None:
        self.kernel(self.pointers, self.numbers)


class _Team(Launch):
    __slots__ = ("_members",)

    def __init__(self, kernel: Kernel, members: Sequence[Launch], threads: int) -> None:
        function = ctypes.cast(members[0].kernel, ctypes.c_void_p).value  # type: ignore[arg-type]
        super().__init__(
            kernel, [n for x in members for n in (function, x.pointers, x.numbers)], (len(members), threads)
        )
        self._members = members


class Workshop:
    """What one program's launches share: the compiler, the arena, the threads and a scratch space for each."""

    def __init__(
        self, compiler: Compiler, arena: Arena, threads: int, scratch_bytes: int, half_method: HalfMethod
    ) -> None:
        self.half_method = half_method
        self.compiler, self.address, self.array, self.threads = compiler, arena.address, arena.array, threads
        if threads > 1:
            try:
                self._parallel = compiler.kernel("parallel.c", "-fopenmp")
            except CompilerError as error:
                warn(f"{error} with -fopenmp, so kernels use one thread per rank. Install OpenMP, or start more ranks.")
                self.threads = 1
        self.scratch = [aligned_zeros(scratch_bytes) for _ in range(self.threads)]

    def parts(self, work: float, least: float, most: int) -> int:
        """How many threads to give some work that has `most` pieces, if each is to get `least` of it."""
        return max(1, min(self.threads, int(work // least), most))

    def together(self, launches: Sequence[Launch]) -> Task:
        """They are of one kernel. The team is always whole, since OpenMP ends the threads that it does not need."""
        return launches[0] if len(launches) == 1 else _Team(self._parallel, launches, self.threads)


def offsets(shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """Of each element of an array, or with a shorter shape, of each of its trailing parts."""
    return Place(0, tuple(zip(shape, strides, strict=False)), 0).indices()


def broadcast_strides(access: Access, rank: int) -> tuple[int, ...]:
    own = (stride if size > 1 else 0 for size, stride in zip(access.shape, access.strides, strict=True))
    return (*[0] * (rank - len(access.shape)), *own)


def shares(count: int, parts: int, unit: int = 1) -> list[slice]:
    """About equal ones, none of them empty, which start at multiples of the unit."""
    units = -(-count // unit)
    bounds = [min(count, units * part // parts * unit) for part in range(parts + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds) if stop > start] or [slice(0, 0)]
