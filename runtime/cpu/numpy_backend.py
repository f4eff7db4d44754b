"""Run instructions with the ops' NumPy functions."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from shardwright.graph.ir import Array
from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.ops.pointwise import cast
from shardwright.program.instructions import Access, Action, Instruction, KernelCall, Life, Loop
from shardwright.runtime.cpu.arena import Arena

Task = Callable[[], object]

_PIECE = 1 << 16  # elements per visit, so that a loop's temporaries stay in cache


def in_turn(tasks: Sequence[Task]) -> Task:
    def run() -> None:
        for task in tasks:
            task()

    return tasks[0] if len(tasks) == 1 else run


def pieces(shape: Sequence[int], most: int, splittable: int | None = None) -> Iterator[tuple]:
    """Indices that cover an array in parts of at most so many elements, cutting only its leading dimensions."""
    ranges = []
    for axis, size in enumerate(shape[:splittable]):
        step = max(1, most // max(1, math.prod(shape[axis + 1 :])))
        ranges.append([slice(start, start + step) for start in range(0, size, step)])
    return iter(()) if 0 in shape else ((*cuts, ...) for cuts in itertools.product(*ranges))


def bind_call(call: KernelCall, arena: Arena) -> Task:
    inputs, outputs = ([arena.array(access) for access in side] for side in (call.inputs, call.outputs))
    if call.op is matmul and inputs[0].dtype == inputs[1].dtype == outputs[0].dtype:
        return partial(np.matmul, inputs[0], inputs[1], outputs[0])

    def run() -> None:
        for out, result in zip(outputs, call.op.run(inputs, call.slots, call.attributes), strict=True):
            out[...] = result

    return run


def bind_loop(loop: Loop, arena: Arena) -> Task:
    arrays = [None if x.buffer.life is Life.INDEX else arena.array(x) for x in loop.accesses]
    has_rows = any(line.action is Action.REDUCE or line.per_row for line in loop.body)
    parts = list(pieces(loop.sizes, _PIECE, loop.outer if has_rows else None))

    def run() -> None:
        for line in loop.body:
            if line.action is Action.ACCUMULATE and line.op and line.op.reducer:
                _distinct(arrays[line.access], loop.accesses[line.access])[...] = line.op.reducer.identity(line.dtype)
        for part in parts:
            _run_part(loop, arrays, part)

    return run


def _distinct(array: Array | None, access: Access) -> Array:
    """With size 1 where it is broadcast."""
    assert array is not None
    return array[tuple(slice(None if stride else 1) for stride in access.strides)]


def _run_part(loop: Loop, arrays: Sequence[Array | None], part: tuple) -> None:
    ranges = [range(size)[part[axis]] if axis < len(part) - 1 else range(size) for axis, size in enumerate(loop.sizes)]
    shape, row = tuple(map(len, ranges)), tuple(range(loop.outer, len(ranges)))
    views = [None if x is None else _distinct(x[part], a) for x, a in zip(arrays, loop.accesses, strict=True)]
    values: dict[int, Array] = {}
    writes = []
    for i, line in enumerate(loop.body):
        arguments = [values[argument] for argument in line.arguments]
        if line.action is Action.INDEX:
            access = loop.accesses[line.access]
            terms = (grid * stride for grid, stride in zip(np.ix_(*ranges), access.strides, strict=True) if stride)
            values[i] = np.asarray(sum(terms, access.offset)).astype(line.dtype)
        elif line.action is Action.LOAD:
            values[i] = np.array(views[line.access])
        elif line.op is None:
            writes.append((views[line.access], arguments[0]))
        elif line.op.reducer is None:
            values[i] = line.op.function(*arguments, *([line.dtype] if line.op is cast else []))
        elif line.action is Action.REDUCE:
            values[i] = line.op.reducer.ufunc.reduce(np.broadcast_to(arguments[0], shape), row, keepdims=True)
        else:
            fold, total = line.op.reducer.ufunc, views[line.access]
            axes = tuple(axis for axis, stride in enumerate(loop.accesses[line.access].strides) if not stride)
            fold(total, fold.reduce(np.broadcast_to(arguments[0], shape), axes, keepdims=True), out=total)
    for target, value in writes:
        assert target is not None
        target[...] = value


def bind_in_numpy(arena: Arena, instruction: Instruction) -> Task:
    return bind_loop(instruction, arena) if isinstance(instruction, Loop) else bind_call(instruction, arena)
