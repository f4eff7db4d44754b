"""Bind the matmuls and the attention of a step that makes one token for each of a few rows.

Both are bound by memory, so their kernels read the large operand once, where it lies and in the type that it has.
"""

import math

import numpy as np

from shardwright.graph.floats import full_type, is_half
from shardwright.program import ops
from shardwright.program.instructions import Access, KernelCall
from shardwright.runtime.cpu.launches import Launch, Workshop, broadcast_strides, offsets, shares
from shardwright.runtime.cpu.matmuls import type_macros
from shardwright.runtime.cpu.numpy_backend import Task
from shardwright.runtime.cpu.printer import c_type

_LEAST_ELEMENTS = 1 << 15  # for a thread
_MOST_ROWS_TOGETHER, _COLUMNS = 8, 16


def _types(stored: np.dtype) -> dict[str, object]:
    """The macros of `c/stored.h`."""
    return {**type_macros(stored), "STORED": "uint16_t" if is_half(stored) else c_type(stored)}


def _are_dense_rows(accesses: list[Access], stored: np.dtype) -> bool:
    """Whether they are, and have the type in which elements that are stored so are computed with."""
    is_real = full_type(stored) in (np.float32, np.float64)
    return is_real and all(x.buffer.dtype == full_type(stored) and x.strides[-1] == 1 for x in accesses)


def is_thin_matmul(call: KernelCall) -> bool:
    (x, w), (out,) = call.inputs, call.outputs
    return ops.is_thin(x.shape, w.shape) and 1 in w.strides and _are_dense_rows([x, out], w.buffer.dtype)


def bind_thin_matmul(shop: Workshop, call: KernelCall) -> Task:
    (x, w), (out,) = call.inputs, call.outputs
    (rows, depth), columns, along_depth = x.shape, w.shape[1], w.strides[0] == 1
    together = min(1 << (rows - 1).bit_length(), _MOST_ROWS_TOGETHER) if along_depth else 1
    kernel = shop.compiler.kernel("thin.c", **_types(w.buffer.dtype), ROWS=together, ALONG_DEPTH=int(along_depth))
    strides = x.strides[0], w.strides[along_depth], out.strides[0]
    return shop.together(
        [
            Launch(
                kernel,
                [shop.address(x), shop.array(w)[:, part], shop.array(out)[:, part]],
                [rows, part.stop - part.start, depth, *strides],
            )
            for part in shares(columns, shop.parts(depth * columns, _LEAST_ELEMENTS, shop.threads), _COLUMNS)
        ]
    )


def has_one_query(call: KernelCall) -> bool:
    q, k, v = call.inputs[:3]
    is_alike = k.buffer.dtype == v.buffer.dtype and k.strides[-1] == v.strides[-1] == 1
    is_plain = ops.is_one_query(q.shape, call.attributes)
    return is_plain and is_alike and _are_dense_rows([q, call.outputs[0]], k.buffer.dtype)


def bind_one_query(shop: Workshop, call: KernelCall) -> Task:
    (q, k, v, mask, _), (out, log_total) = call.op.spread(call.inputs, call.slots), call.outputs
    tensors: list[Access] = [q, k, v, q if mask is None else mask, out, log_total]
    strides = [*(broadcast_strides(x, len(q.shape)) for x in tensors[:-1]), log_total.strides]
    starts = np.array([offsets(q.shape[:-2], own) for own in strides]).T
    heads, (keys, size) = math.prod(q.shape[:-2]), k.shape[-2:]
    mask_kind = 0 if mask is None else 1 if mask.buffer.dtype.kind == "b" else 2
    numbers = [keys, size, v.shape[-1], mask_kind, k.strides[-2], v.strides[-2], strides[3][-1]]
    kernel, addresses = shop.compiler.kernel("one_query.c", **_types(k.buffer.dtype)), list(map(shop.address, tensors))
    scale = np.array([call.attributes["scale"]], np.float64)
    parts = shares(heads, shop.parts(heads * keys * size, _LEAST_ELEMENTS, heads))
    return shop.together(
        [
            Launch(kernel, [*addresses, starts[part].copy(), scale, scratch], [part.stop - part.start, *numbers])
            for part, scratch in zip(parts, shop.scratch, strict=False)
        ]
    )
