"""Bind running sums and sorts to `c/lines.c`."""

import math

import numpy as np

from shardwright.graph.floats import is_half
from shardwright.graph.ops.sorting import argsort
from shardwright.program.instructions import KernelCall
from shardwright.runtime.cpu.launches import Launch, Workshop, offsets, shares
from shardwright.runtime.cpu.numpy_backend import Task
from shardwright.runtime.cpu.printer import c_type

_LEAST_ELEMENTS = 1 << 13  # for a thread


def has_kernel(call: KernelCall) -> bool:
    given, made = call.inputs[0].buffer.dtype, call.outputs[0].buffer.dtype
    return not is_half(given) and (call.op is argsort or given == made)


def scratch_bytes(call: KernelCall) -> int:
    """Of a sort: two lists of positions."""
    return 2 * call.inputs[0].shape[call.attributes["axis"]] * np.dtype(np.int64).itemsize


def bind_lines(shop: Workshop, call: KernelCall) -> Task:
    (x,), (out,), sorts = call.inputs, call.outputs, call.op is argsort
    axis, is_reversed = call.attributes["axis"], call.attributes["descending" if sorts else "reverse"]
    starts = np.stack([offsets(*(np.delete(own, axis).tolist() for own in (y.shape, y.strides))) for y in (x, out)], 1)
    kernel = shop.compiler.kernel("lines.c", REAL=c_type(x.buffer.dtype), SORTING=int(sorts))
    numbers = x.shape[axis], x.strides[axis], out.strides[axis], is_reversed
    parts = shares(len(starts), shop.parts(math.prod(x.shape), _LEAST_ELEMENTS, len(starts)))
    return shop.together(
        [
            Launch(kernel, [*map(shop.address, (x, out)), starts[part], space], (part.stop - part.start, *numbers))
            for part, space in zip(parts, shop.scratch, strict=False)
        ]
    )
