"""Bind matmuls to `c/matmul.c`."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwright.graph.floats import FLOAT16, full_type, is_half
from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.place import Run
from shardwright.program import ops
from shardwright.program.instructions import KernelCall
from shardwright.runtime.cpu.compiler import Compiler
from shardwright.runtime.cpu.launches import HalfMethod, Launch, Workshop, offsets, shares
from shardwright.runtime.cpu.numpy_backend import Task
from shardwright.runtime.cpu.printer import c_type

MATMULS = (matmul, ops.add_matmul, ops.folded_matmul)

_DEPTH_BYTES, _BLOCK_BYTES, _STRIP_BYTES = 1536, 3 << 16, 3 << 19
SCRATCH_BYTES = _BLOCK_BYTES + _STRIP_BYTES

_LEAST_FLOPS = 1 << 21  # for a thread
_UNITS = (1, 6, 64)  # of the batch, the rows and the columns, which whole tiles fill


class Matrices(NamedTuple):
    """An array whose last dimensions are so many runs of rows, and then of columns."""

    array: np.ndarray
    rows: int = 1
    columns: int = 1

    @property
    def batch_rank(self) -> int:
        return self.array.ndim - self.rows - self.columns

    def runs(self) -> tuple[list[Run], list[Run]]:
        x = self.array
        own = [(size, stride // x.itemsize) for size, stride in zip(x.shape, x.strides, strict=True)][self.batch_rank :]
        return own[: self.rows], own[self.rows :]

    def transposed(self) -> "Matrices":
        rows = range(self.batch_rank, self.batch_rank + self.rows)
        return Matrices(np.moveaxis(self.array, rows, range(-self.rows, 0)), self.columns, self.rows)

    def starts(self, batch: Sequence[int]) -> np.ndarray:
        x = np.broadcast_to(self.array, (*batch, *self.array.shape[self.batch_rank :])) if batch else self.array
        return offsets(batch, x.strides) // x.itemsize


def type_macros(dtype: np.dtype) -> dict[str, object]:
    """HALF is 1 for bfloat16, 2 for float16, and otherwise 0."""
    return {"REAL": c_type(full_type(dtype)), "HALF": int(is_half(dtype) * (1 + (dtype == FLOAT16)))}


def macros(dtype: np.dtype, method: HalfMethod = HalfMethod.WIDENED) -> dict[str, object]:
    """Those of `c/operands.h`, for operands of that type."""
    types = type_macros(dtype)
    sizes = {"MOST_RUNS": ops.MOST_RUNS, "MOST_DEPTH": _DEPTH_BYTES // full_type(dtype).itemsize}
    return {**types, "METHOD": method * (types["HALF"] == 1), **sizes}


def scratch_elements(dtype: np.dtype) -> tuple[int, int]:
    """For a block, and for the strips."""
    return _BLOCK_BYTES // dtype.itemsize, _STRIP_BYTES // dtype.itemsize


def has_kernel(call: KernelCall) -> bool:
    (a, b), out = call.inputs[:2], call.outputs[0]
    is_alike = a.buffer.dtype == b.buffer.dtype and full_type(a.buffer.dtype) == out.buffer.dtype
    is_real = is_alike and out.buffer.dtype in (np.float32, np.float64)
    return is_real and min(out.shape[-2:]) >= ops.LEAST_PACKED_SIDE and 0 not in a.shape and 1 in out.strides[-2:]


def bind_matmul(shop: Workshop, call: KernelCall) -> Task:
    runs = call.attributes.get("runs", ((1, 1), (1, 1)))
    a, b = (Matrices(shop.array(access), *own) for access, own in zip(call.inputs, runs, strict=False))
    out, depth = shop.array(call.outputs[0]), math.prod(size for size, _ in a.runs()[1])
    spaces = shop.scratch[: shop.parts(2 * out.size * depth, _LEAST_FLOPS, shop.threads)]
    return shop.together(matmul_launches(shop.compiler, a, b, out, call.op is ops.add_matmul, spaces, shop.half_method))


def _grid(threads: int, sizes: Sequence[int]) -> tuple[int, ...]:
    """Into how many parts to cut the batch, the rows and the columns. Each part packs all that it reads."""

    def cost(grid: tuple[int, ...]) -> float:
        count, high, wide = (-(-size // (n * unit)) * unit for size, n, unit in zip(sizes, grid, _UNITS, strict=True))
        return count * (high * wide + 4 * high + 8 * wide)

    grids = [(i, j, threads // (i * j)) for i in range(1, threads + 1) for j in range(1, threads // i + 1)]
    return min(grids, key=cost)


def _numbers(runs: Sequence[Run], first: int) -> list[int]:
    """The kernel's `Runs`."""
    sizes, strides = zip(*reversed(runs), *[(1, 0)] * (ops.MOST_RUNS - len(runs)), strict=True)
    return [first, len(runs), *sizes, *strides]


def matmul_launches(
    compiler: Compiler,
    a: Matrices,
    b: Matrices,
    out: np.ndarray,
    adding: bool,
    scratch: Sequence[np.ndarray],
    method: HalfMethod = HalfMethod.WIDENED,
) -> list[Launch]:
    """At most one for each scratch space. The kernel writes dense rows, so it may make the result's transpose."""
    if out.strides[-1] != out.itemsize:
        a, b, out = b.transposed(), a.transposed(), out.mT
    kernel, (*batch, rows, columns) = compiler.kernel("matmul.c", **macros(a.array.dtype, method)), out.shape
    starts = np.array([x.starts(batch) for x in (a, b, Matrices(out))])
    sizes, (a_rows, a_columns), (b_rows, b_columns) = (starts.shape[1], rows, columns), a.runs(), b.runs()
    common = [math.prod(size for size, _ in b_rows), adding, out.strides[-2] // out.itemsize]
    common += scratch_elements(out.dtype)
    parts, launches = itertools.product(*map(shares, sizes, _grid(len(scratch), sizes), _UNITS)), []
    for (some, down, across), space in zip(parts, scratch, strict=False):
        numbers = [*(x.stop - x.start for x in (some, down, across)), *common]
        for runs, first in ((a_rows, down.start), (a_columns, 0), (b_rows, 0), (b_columns, across.start)):
            numbers += _numbers(runs, first)
        arrays = [a.array, b.array, out[..., down, across], starts[:, some].copy(), space]
        launches.append(Launch(kernel, arrays, numbers))
    return launches
