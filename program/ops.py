"""Ops that appear only in partitioned graphs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardwright.graph.ir import Array, Value
from shardwright.graph.ops.collective import all_reduce
from shardwright.graph.ops.pointwise import pointwise_signature, where
from shardwright.graph.ops.shapes import reshape, slice_
from shardwright.graph.place import Box
from shardwright.graph.registry import composite, primitive
from shardwright.graph.signature import Shapes, Signature, labels_of, term_of
from shardwright.strategies.layout import Layout, Position, Sizes, within
from shardwright.strategies.redistribute import Move, Transfer, steps


def _exchange_signature(shapes: Shapes, attributes: Mapping[str, Any]) -> Signature:
    step, sizes, position = attributes["transfer"]
    source, target = labels_of(shapes[0], "s"), labels_of(position.shape(sizes, step.target), "t")
    inputs = (term_of(source),) if shapes[1] is None else (term_of(source), term_of(target))
    return Signature(inputs, (term_of(target),), source | target)


@primitive(_exchange_signature, public=False)
def exchange(x: Array, transfer: Transfer, into: Array | None = None) -> Array:
    """One transfer between ranks. With `into`, the result overwrites that state."""
    raise AssertionError("only the runtime can run a collective")


COLLECTIVES = (exchange, all_reduce)


def is_collective(instruction: object) -> bool:
    return getattr(instruction, "op", None) in COLLECTIVES


@primitive(pointwise_signature, scalar="{2} ? {1} : {0}", public=False)
def overwrite(target: Array, value: Array, condition: Array) -> Array:
    """Overwrite state, if the condition holds. Whatever reads the old state must come before."""
    return np.where(condition, value, target)


@composite(pointwise_signature, gradient=lambda g, out, x, first: (g,), public=False)
def keep_one(x: Value, first: bool) -> Value:
    """A replicated value as a partial sum: itself on the first rank, and zeros on the others.

    It reads x on every rank, so that all ranks' graphs keep the same collectives.
    """
    return where(first, x, 0)


def take_box(x: Value, box: Box) -> Value:
    for axis, (start, stop) in enumerate(box):
        x = slice_(x, axis, start, stop)
    return x


def redistribute(x: Value, sizes: Sizes, source: Layout, target: Layout, position: Position) -> Value:
    """This rank's slice in the target layout, with one dimension per factor."""
    x = reshape(x, position.shape(sizes, source))
    for step in steps(source, target):
        if step.move is Move.SLICE:
            x = take_box(x, within(position.box(sizes, step.target), position.box(sizes, step.source)))
        elif step.move is Move.KEEP_ONE:
            x = keep_one(x, position.is_first(step.axes))
        elif step.move is Move.ALL_REDUCE:
            x = all_reduce(x, step.axes)
        else:
            x = exchange(x, Transfer(step, sizes, position))
    return x
