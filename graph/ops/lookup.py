"""Reading rows of a table by index.

A rank that holds some of the rows gives zeros for the other indices, so no kernel reads outside
its slice. Indices outside the whole table are reported by the step's checks (see `model.py`).
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from shardwright.common.errors import ShardwrightError
from shardwright.graph.floats import full_type
from shardwright.graph.ir import Arguments, Array, Constant, Value, Work
from shardwright.graph.ops.pointwise import INT, cast, pointwise_signature, where
from shardwright.graph.ops.shapes import full, identity, reshape, transpose
from shardwright.graph.place import Place
from shardwright.graph.registry import composite, inline, primitive
from shardwright.graph.signature import Kind, Shapes, Signature, checked_axis, labels_of, parse, term_of


def as_indices(indices: Value) -> Value:
    if indices.dtype.kind not in "iu":
        raise ShardwrightError(f"the indices are {indices.dtype}. Pass integers.")
    return cast(indices, INT)


def _prepare(arguments: Arguments) -> None:
    arguments["indices"] = as_indices(arguments["indices"])


@composite(pointwise_signature, public=False)
def unchecked(indices: Value) -> Value:
    """Marks indices that may lie outside the table, where they read zeros."""
    return identity(indices)


def to_check(indices: Value, bound: int) -> tuple[Value, int]:
    """What an op's `indices` field gives. A check needs the whole batch, so it is left out where it cannot fail."""
    source = indices.node
    while source is not None and source.op.aliases:
        source = source.inputs[0].node
    if source is not None and source.op.name in ("argmax", "argsort"):
        safe = source.inputs[0].shape[source.attributes["axis"]] <= bound
    else:
        safe = source is not None and source.op is unchecked
    return (Constant(np.zeros(0, INT)), 1) if safe or not indices.size else (indices, bound)


def _held(indices: Array, rows: int, place: Place | None) -> tuple[Array, Array]:
    """Which indices fall in this slice of the table, and their rows in it."""
    local = indices - (place.offset if place else 0)
    held = (local >= 0) & (local < rows)
    return held, local[held]


def positions_in(indices: Value, place: Place | None) -> Value:
    """For indices into a whole dimension, their positions in a slice of it; -1 for those outside the slice."""
    assert place is not None
    *outer, (length, _) = place.runs if place.runs and place.runs[-1][1] <= 1 else (*place.runs, (1, 1))
    rest, digits = indices - place.offset, []
    for size, stride in outer:
        digits.append((rest // stride, size))
        rest = rest % stride
    positions, held = rest, (rest >= 0) & (rest < length)
    for digit, size in reversed(digits):
        positions, held, length = positions + digit * length, held & (digit >= 0) & (digit < size), length * size
    return where(held, positions, -1)


def _embedding_gradient(
    g: Value, out: Value, table: Value, indices: Value, padding_idx: int | None, place: Place
) -> tuple[Value]:
    if padding_idx is not None:
        indices = where(indices == padding_idx % place.whole, -1, indices)
    dtype = full_type(table.dtype)
    return (add_rows(full(table.shape, 0, dtype), indices, cast(g, dtype), place),)


@primitive(
    "v:looked_up d, ... -> ... d",
    prepare=_prepare,
    integers=("indices",),
    gradient=_embedding_gradient,
    work=lambda shapes, _attributes: Work(elements_moved=(2 * math.prod(shapes[1] + shapes[0][1:]),)),
    indices=lambda node: to_check(node.inputs[1], node.inputs[0].shape[0]),
    linear_in=((0,),),
    copies=True,
)
def embedding(table: Array, indices: Array, padding_idx: int | None = None, place: Place | None = None) -> Array:
    """The table's row for each index. The row `padding_idx` gets no gradient."""
    held, rows = _held(indices, len(table), place)
    out = np.zeros((*indices.shape, *table.shape[1:]), table.dtype)
    out[held] = table[rows]
    return out


def _adding_signature(shapes: Shapes, attributes: Mapping[str, Any]) -> Signature:
    plain = parse("v:looked_up d, ..., ... d -> v d")(shapes, attributes)
    kinds = {label: Kind.SUMMED for dim in plain.inputs[2][:-1] for label in dim}
    return replace(plain, kinds={**kinds, "v": Kind.WHOLE})


@primitive(
    _adding_signature,
    added_once=(0,),
    work=lambda shapes, _attributes: Work(elements_moved=(3 * math.prod(shapes[2]),)),
    gradient=lambda g, out, table, indices, rows, place: (g, None, embedding(g, indices, None, place)),
    updates=0,
    public=False,
)
def add_rows(table: Array, indices: Array, rows: Array, place: Place | None = None) -> Array:
    """The table, with each of `rows` added at its index."""
    held, positions = _held(indices, len(table), place)
    out = np.array(table)
    np.add.at(out, positions, rows[held])
    return out


def _gather_signature(shapes: Shapes, attributes: Mapping[str, Any]) -> Signature:
    sizes, chosen = labels_of(shapes[0]), labels_of(shapes[1], "i")
    term, axis = term_of(sizes), checked_axis(attributes["axis"], len(sizes))
    output = term[:axis] + term_of(chosen) + term[axis + 1 :]
    return Signature((term, term_of(chosen)), (output,), sizes | chosen, {f"d{axis}": Kind.LOOKED_UP})


@inline(_gather_signature, prepare=_prepare, integers=("indices",))
def gather(x: Value, indices: Value, axis: int = 0) -> Value:
    """The slices of x at the given positions along an axis, which the indices' dimensions replace."""
    axis = checked_axis(axis, x.ndim)
    rest = x.shape[:axis] + x.shape[axis + 1 :]
    front = transpose(x, (axis, *(a for a in range(x.ndim) if a != axis)))
    found = reshape(embedding(reshape(front, (x.shape[axis], math.prod(rest))), indices), indices.shape + rest)
    count = indices.ndim
    return transpose(found, (*range(count, count + axis), *range(count), *range(count + axis, found.ndim)))


@inline(lambda shapes, _attributes: _gather_signature(shapes, {"axis": 0}), prepare=_prepare, integers=("indices",))
def embedding_lookup(table: Value, indices: Value, offset: int = 0) -> Value:
    """Rows of a table that is part of a larger one, and starts at its row `offset`. Other indices give zeros."""
    return gather(table, unchecked(indices - offset))
