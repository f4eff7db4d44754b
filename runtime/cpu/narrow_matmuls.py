"""A matmul with too few rows or columns to fill a tile, as a loop that multiplies and sums."""

from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.ops.pointwise import mul
from shardwright.graph.ops.reductions import reduce_sum
from shardwright.program import ops
from shardwright.program.instructions import Action, Instruction, Loop, Statement
from shardwright.runtime.cpu.launches import broadcast_strides
from shardwright.runtime.cpu.one_token import is_thin_matmul


def as_loop(call: Instruction) -> Loop | None:
    if isinstance(call, Loop) or call.op is not matmul:
        return call if isinstance(call, Loop) else None
    (a, b), (out,), dtype = call.inputs, call.outputs, call.outputs[0].buffer.dtype
    is_narrow = min(out.shape[-2:]) < ops.LEAST_PACKED_SIDE and 0 not in a.shape and not is_thin_matmul(call)
    if not is_narrow or out.offset or not a.buffer.dtype == b.buffer.dtype == dtype or dtype.kind != "f":
        return None
    sizes, (left, right, made) = (*out.shape, a.shape[-1]), (broadcast_strides(x, len(out.shape)) for x in (a, b, out))
    strides = ((*left[:-1], 0, left[-1]), (*right[:-2], 0, right[-1], right[-2]), (*made, 0))
    axes = [axis for axis, size in enumerate(sizes) if size > 1] or [0]
    shape = tuple(sizes[axis] for axis in axes)
    accesses = tuple(
        x._replace(shape=shape, strides=tuple(own[axis] for axis in axes))
        for x, own in zip((a, b, out), strides, strict=True)
    )
    body = (
        Statement(Action.LOAD, dtype, False, access=0),
        Statement(Action.LOAD, dtype, False, access=1),
        Statement(Action.APPLY, dtype, False, mul, (0, 1)),
        Statement(Action.ACCUMULATE, dtype, False, reduce_sum, (2,), 2),
    )
    return Loop(shape, len(shape) - 1, accesses, body, call.origin)
