"""Bind the matmuls of experts to `c/experts.c`."""

import math

import numpy as np

from shardwright.graph.floats import full_type
from shardwright.graph.ops.experts import routed_outer
from shardwright.program import ops
from shardwright.program.instructions import Access, KernelCall
from shardwright.runtime.cpu import matmuls
from shardwright.runtime.cpu.launches import Launch, Workshop, broadcast_strides, offsets, shares
from shardwright.runtime.cpu.numpy_backend import Task

_ROWS_BYTES, _FEWEST_ROWS = 1 << 22, 96  # copied together


def _operands(call: KernelCall) -> tuple[Access, Access, Access, Access]:
    """The x, result, indices and weight of `routed_linear`, or their counterparts in its gradient."""
    (first, second, indices, *_), (out,) = call.inputs, call.outputs
    return (second, first, indices, out) if call.op is routed_outer else (first, out, indices, second)


def has_kernel(call: KernelCall) -> bool:
    """With only a few tokens for each expert, as in generation, packing the weights does not pay."""
    _, y, _, weight = _operands(call)
    first, second, made = (z.buffer.dtype for z in (*call.inputs[:2], call.outputs[0]))
    is_real = first == second and full_type(first) == made in (np.float32, np.float64)
    has_tokens = math.prod(y.shape[:-1]) >= ops.LEAST_PACKED_SIDE * call.attributes["place"].whole
    return is_real and 0 not in weight.shape and (has_tokens or call.op is routed_outer)


def _most_rows(x: Access, y: Access) -> int:
    fitting = _ROWS_BYTES // max(1, (x.shape[-1] + y.shape[-1]) * full_type(x.buffer.dtype).itemsize)
    return min(max(fitting, _FEWEST_ROWS), math.prod(y.shape[:-1]))


def scratch_bytes(call: KernelCall) -> int:
    x, y, *_ = _operands(call)
    row = (x.shape[-1] + y.shape[-1]) * full_type(x.buffer.dtype).itemsize + np.dtype(np.int64).itemsize
    return matmuls.SCRATCH_BYTES + (_most_rows(x, y) + 1) * row * has_kernel(call)


def bind_experts(shop: Workshop, call: KernelCall) -> Task:
    x, y, indices, weight = operands = _operands(call)
    leading, experts, dtype = y.shape[:-1], weight.shape[0], x.buffer.dtype
    strides = (*(broadcast_strides(z, len(y.shape)) for z in (x, y)), broadcast_strides(indices, len(leading)))
    tables = [np.array([offsets(leading, own) for own in strides]), call.attributes["place"].indices()]
    numbers = [experts, math.prod(leading), _most_rows(x, y), x.shape[-1], y.shape[-1], x.strides[-1], y.strides[-1]]
    numbers += [*weight.strides, *matmuls.scratch_elements(full_type(dtype)), len(call.inputs) > 3]
    kernel = shop.compiler.kernel(
        "experts.c", **matmuls.macros(dtype, shop.half_method), OUTER=int(call.op is routed_outer)
    )
    return shop.together(
        [
            Launch(kernel, [*map(shop.address, operands), *tables, space], [part.start, part.stop, *numbers])
            for part, space in zip(shares(experts, shop.threads), shop.scratch, strict=False)
        ]
    )
