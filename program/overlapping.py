"""Cut a matmul and the collective next to it into pieces, so that one travels while another is multiplied.

    whole       gather ........ matmul ........         matmul ........ reduce ........
    in pieces   gather 0 1 2 3                          matmul 0 1 2 3
                  matmul 0 1 2 3                          reduce 0 1 2 3

A piece takes the same part of every rank's rows. All pieces work in the buffers of the whole, so nothing is copied.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.place import merge_runs
from shardwright.program import ops
from shardwright.program.instructions import Access, Instruction, KernelCall, Loop, accesses_of
from shardwright.strategies.layout import Layout, Position, Sizes, axes_of
from shardwright.strategies.redistribute import Move


class _SplitMatmul(NamedTuple):
    """The elements of an array, in row-major order, are `outer` stretches. Each is cut into so many pieces."""

    outer: int
    pieces: int
    collectives: list[KernelCall]


def is_even(position: Position, sizes: Sizes, layout: Layout) -> bool:
    """Whether all shards have one shape."""
    return all(size % math.prod(position.mesh[x] for x in axes_of(layout, f)) == 0 for f, size in enumerate(sizes))


def in_pieces(instructions: Sequence[Instruction], count: int) -> list[Instruction]:
    """All members of a collective must have the same instructions, so that they decide alike.

    A note of `equivalents.py` stays only if the instructions that it counts do.
    """
    given, notes, instructions = instructions, dict[int, list[KernelCall]](), []
    for x in given:
        if isinstance(x, KernelCall) and x.op is ops.equivalent:
            notes.setdefault(len(instructions) - 1, []).append(x)
        else:
            instructions.append(x)
    found: dict[int, Sequence[Instruction]] = {}
    for number, call in enumerate(instructions):
        if isinstance(call, KernelCall) and call.op in (ops.exchange, ops.all_reduce) and len(call.slots) == 1:
            move = Move.ALL_REDUCE if call.op is ops.all_reduce else call.attributes["transfer"].step.move
            cutter = {Move.ALL_GATHER: _with_reader, Move.ALL_TO_ALL: None}.get(move, _with_makers)
            changes = cutter(instructions, number, call, count) if cutter else {}
            found |= changes if found.keys().isdisjoint(changes) else {}
    for last, own in notes.items():
        if found.keys().isdisjoint(range(last + 1 - max(x.attributes["count"] for x in own), last + 1)):
            found[last] = [instructions[last], *own]
    return [x for number, whole in enumerate(instructions) for x in found.get(number, [whole])]


def _with_reader(
    instructions: Sequence[Instruction], number: int, call: KernelCall, count: int
) -> dict[int, Sequence[Instruction]]:
    (whole,), later = call.outputs, range(number + 1, len(instructions))
    at = next((n for n in later if any(x.buffer is whole.buffer for x in accesses_of(instructions[n]))), number)
    reader = _as_matmul(instructions[at])
    if reader is None or not _is_same(reader.inputs[0], whole) or reader.inputs[1].buffer is whole.buffer:
        return {}
    split = _split(call, whole, call.inputs[0], reader.inputs[0].shape[1], count)
    return {number: split.collectives, at: _matmuls(reader, split)} if split else {}


def _with_makers(
    instructions: Sequence[Instruction], number: int, call: KernelCall, count: int
) -> dict[int, Sequence[Instruction]]:
    """A loop may lie between the two, such as one that adds a bias. A collective that has the weight's gradient to run
    beside is left whole."""
    (whole,), before = call.inputs, instructions[max(number - 2, 0) : number]
    loop = before[-1] if before and isinstance(before[-1], Loop) else None
    maker = _as_matmul(before[-1 - bool(loop)]) if len(before) > bool(loop) else None
    beside = _as_matmul(instructions[number + 1], any_order=True) if number + 1 < len(instructions) else None
    if maker is None or (beside and all(x.buffer is not call.outputs[0].buffer for x in beside.inputs)):
        return {}
    (product,), used = maker.outputs, [*maker.inputs, *(loop.accesses if loop else ())]
    if loop is None:
        is_chain = _is_same(product, whole)
    else:
        own = [[x for x in loop.accesses if x.buffer is y.buffer] for y in (product, whole)]
        is_chain = all(len(x) == 1 and _is_same(x[0], y) for x, y in zip(own, (product, whole), strict=True))
    is_safe = call.outputs[0].buffer is whole.buffer or all(x.buffer is not call.outputs[0].buffer for x in used)
    if not (is_chain and is_safe and (split := _split(call, whole, call.outputs[0], product.shape[1], count))):
        return {}
    stages: list[Sequence[Instruction]] = [_matmuls(maker, split), *([_loops(loop, split)] if loop else [])]
    if not all(stages):
        return {}
    pieces = [x for piece in zip(*stages, split.collectives, strict=True) for x in piece]
    return {**dict.fromkeys(range(number - len(stages), number), ()), number: pieces}


def _as_matmul(instruction: Instruction, any_order: bool = False) -> KernelCall | None:
    """One of two matrices, whose rows are the first's rows in memory. A weight's gradient is not."""
    if isinstance(instruction, Loop) or instruction.op not in (matmul, ops.add_matmul):
        return None
    a, b = instruction.inputs[:2]
    is_plain = instruction.op is matmul and len(a.shape) == len(b.shape) == 2 and a.buffer.dtype == b.buffer.dtype
    return instruction if any_order or (is_plain and a.strides[1] == 1 and 0 not in a.shape) else None


def _is_same(first: Access, second: Access) -> bool:
    """Whether both go through the same elements in row-major order, with no gaps."""
    runs = [merge_runs(zip(x.shape, x.strides, strict=True)) for x in (first, second)]
    return first[:2] == second[:2] and runs[0] == runs[1] == ((math.prod(first.shape), 1),)


def _split(call: KernelCall, whole: Access, shard: Access, width: int, count: int) -> _SplitMatmul | None:
    """Along the outermost dimension of rows that the pieces divide. `width` is a row's length in the matmul."""
    dims = (d for d, size in enumerate(shard.shape) if size % count == 0 and whole.shape[d] % size == 0)
    dim = (
        next((d for d in dims if math.prod(whole.shape[d + 1 :]) % width == 0), None) if 0 not in shard.shape else None
    )
    if dim is None:
        return None
    each, attributes = shard.shape[dim] // count, call.attributes
    outer = math.prod(whole.shape[: dim + 1]) // shard.shape[dim]
    if call.op is ops.exchange:
        step, sizes, position = transfer = attributes["transfer"]
        if not all(is_even(position, sizes, x) for x in (step.source, step.target)):
            return None
        source, target = (tuple(f + (f > dim) for f in x) for x in (step.source, step.target))
        sizes = (*sizes[:dim], sizes[dim] // shard.shape[dim], each, *sizes[dim + 1 :])
        attributes = {"transfer": transfer._replace(step=step._replace(source=source, target=target), sizes=sizes)}
    elif outer > 1:  # an all-reduce's array is dense
        return None

    def part(x: Access, number: int) -> tuple[Access]:
        return (_part(x, dim, x.shape[dim] // shard.shape[dim], count, number),)

    pieces = ((part(call.inputs[0], n), part(call.outputs[0], n)) for n in range(count))
    return _SplitMatmul(outer, count, [call._replace(attributes=attributes, inputs=x, outputs=y) for x, y in pieces])


def _part(x: Access, dim: int, outer: int, count: int, number: int) -> Access:
    """A dimension becomes (outer, count, rest), and one index is taken along the second of those."""
    rest, stride = x.shape[dim] // outer // count, x.strides[dim]
    shape = (*x.shape[:dim], outer, rest, *x.shape[dim + 1 :])
    strides = (*x.strides[:dim], stride * rest * count, *x.strides[dim:])
    return Access(x.buffer, x.offset + number * rest * stride, shape, strides)


def _without(x: Access, dims: Sequence[int]) -> Access:
    kept = [d for d in range(len(x.shape)) if d not in dims]
    return x._replace(shape=tuple(x.shape[d] for d in kept), strides=tuple(x.strides[d] for d in kept))


def _matmuls(call: KernelCall, split: _SplitMatmul) -> list[KernelCall]:
    (a, b), (out,), found = call.inputs, call.outputs, []
    b = b._replace(shape=(split.outer, *b.shape), strides=(0, *b.strides))
    for number in range(split.pieces):
        rows, result = (_part(x, 0, split.outer, split.pieces, number) for x in (a, out))
        *inputs, result = (_without(x, [0] * (split.outer == 1)) for x in (rows, b, result))
        found.append(call._replace(inputs=tuple(inputs), outputs=(result,)))
    return found


def _loops(loop: Loop, split: _SplitMatmul) -> list[Loop]:
    """None, if it reduces or if its dimensions do not divide so."""
    outer, dim = split.outer, 0
    while dim + 1 < len(loop.sizes) and outer % loop.sizes[dim] == 0:
        outer, dim = outer // loop.sizes[dim], dim + 1
    if loop.sizes[dim] % (outer * split.pieces) or any(x.per_row or (x.op and x.op.reducer) for x in loop.body):
        return []
    found = []
    for number in range(split.pieces):
        parts = [_part(x, dim, outer, split.pieces, number) for x in loop.accesses]
        accesses = tuple(_without(x, [dim] * (outer == 1)) for x in parts)
        found.append(loop._replace(sizes=accesses[0].shape, outer=len(accesses[0].shape) - 1, accesses=accesses))
    return found
