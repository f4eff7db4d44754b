"""Bind matrix products to `c/matmul.c`, or to NumPy's BLAS where that is the better."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from shardwright.program import ops
from shardwright.program.instructions import Call
from shardwright.runtime.c_printer import c_type
from shardwright.runtime.compiler import Compiler
from shardwright.runtime.launches import Launch, Workshop, offsets, shares
from shardwright.runtime.numpy_backend import Task

_DEPTH_BYTES, _BLOCK_BYTES, _STRIP_BYTES = 1536, 3 << 16, 3 << 19
SCRATCH_BYTES = _BLOCK_BYTES + _STRIP_BYTES

_LEAST_SIDE = 4  # below this a product is vectors times a matrix, which is not worth packing
_LEAST_FLOPS = 1 << 21  # for a thread
_ROWS_UNIT, _COLUMNS_UNIT = 6, 64


def has_kernel(call: Call) -> bool:
    (a, b), out = call.inputs[:2], call.outputs[0]
    is_real = a.buffer.dtype == b.buffer.dtype == out.buffer.dtype and out.buffer.dtype in (np.float32, np.float64)
    return is_real and min(out.shape[-2:]) >= _LEAST_SIDE and a.shape[-1] > 0 and 1 in out.strides[-2:]


def bind_product(shop: Workshop, call: Call) -> Task:
    accesses = (*call.inputs[:2], call.outputs[0])
    a, b, out = (shop.array(access) for access in accesses)
    rows, columns = out.shape[-2:][:: 1 if out.strides[-1] == out.itemsize else -1]
    grid = _grid(shop, math.prod(out.shape[:-2]), rows, columns, a.shape[-1])
    return shop.together(product_launches(shop.compiler, a, b, out, call.op is ops.add_product, shop.scratch, grid))


def _grid(shop: Workshop, batch: int, rows: int, columns: int, depth: int) -> tuple[int, ...]:
    """Into how many parts to cut the batch, the rows and the columns. Each part packs all that it reads."""
    threads = shop.parts(2 * batch * rows * columns * depth, _LEAST_FLOPS, shop.threads)

    def cost(grid: tuple[int, ...]) -> float:
        count, high, wide = (
            -(-size // (parts * unit)) * unit
            for size, parts, unit in zip((batch, rows, columns), grid, (1, _ROWS_UNIT, _COLUMNS_UNIT), strict=True)
        )
        return count * (high * wide + 4 * high + 8 * wide)

    grids = [(i, j, threads // (i * j)) for i in range(1, threads + 1) for j in range(1, threads // i + 1)]
    return min(grids, key=cost)


def product_launches(
    compiler: Compiler,
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
    adding: bool,
    scratch: Sequence[np.ndarray],
    grid: Sequence[int] = (1, 1, 1),
) -> list[Launch]:
    """The kernel writes dense rows, so a result with dense columns is made as its transpose."""
    if out.strides[-1] != out.itemsize:
        a, b, out = b.mT, a.mT, out.mT
    kernel, (*batch, rows, columns), size = compiler.kernel("matmul.c", REAL=c_type(out.dtype)), out.shape, out.itemsize
    matrices = [np.broadcast_to(x, (*batch, *x.shape[-2:])) if batch else x for x in (a, b, out)]
    starts = np.array([offsets(batch, x.strides) for x in matrices]) // size
    blocking = [x // size for x in (_DEPTH_BYTES, _BLOCK_BYTES, _STRIP_BYTES)]
    strides = [stride // size for x in matrices for stride in x.strides[-2:]]
    cuts = map(shares, (starts.shape[1], rows, columns), grid, (1, _ROWS_UNIT, _COLUMNS_UNIT))
    launches = []
    for (some, down, across), space in zip(itertools.product(*cuts), scratch, strict=False):
        parts = (a[..., down, :], b[..., across], out[..., down, across])
        numbers = (some.stop - some.start, *parts[2].shape[-2:], a.shape[-1], adding, *blocking, *strides)
        launches.append(Launch(kernel, [*parts, starts[:, some].copy(), space], numbers))
    return launches
