"""Ops that appear only in partitioned graphs."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright.graph.floats import to_full
from shardwright.graph.ir import Array, Placeholder, State, Value, Work
from shardwright.graph.ops.collective import all_reduce
from shardwright.graph.ops.experts import routed_outer
from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.ops.pointwise import pointwise_signature, where
from shardwright.graph.ops.shapes import identity, reshape, slice_, transpose
from shardwright.graph.place import Box
from shardwright.graph.registry import composite, primitive
from shardwright.graph.signature import Shape, Shapes, Signature, labels_of, term_of
from shardwright.strategies.layout import Axes, Layout, Position, Sizes, Stages, within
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


def _send_signature(shapes: Shapes, _attributes: Mapping[str, Any]) -> Signature:
    sizes = labels_of(shapes[0])
    return Signature((term_of(sizes),), (term_of(["none"]),), sizes | {"none": 0})


@primitive(_send_signature, public=False)
def send(x: Array, axes: Stages) -> Array:
    """Pass x to the rank at this position in the other of two stages. The result is empty."""
    raise AssertionError("only the runtime can run a collective")


def _receive_signature(_shapes: Shapes, attributes: Mapping[str, Any]) -> Signature:
    sizes = labels_of(attributes["shape"])
    return Signature((), (term_of(sizes),), sizes)


@primitive(_receive_signature, dtypes=lambda _inputs, attributes: [attributes["dtype"]], public=False)
def receive(shape: tuple[int, ...], dtype: np.dtype, axes: Stages) -> Array:
    """What the rank at this position in the other of two stages sends."""
    raise AssertionError("only the runtime can run a collective")


class Routing(NamedTuple):
    """Of tokens to experts, within the group along some axes."""

    axes: tuple[int, ...]
    capacity: int
    """The most rows that a rank receives in one round."""
    rows: int
    """This rank's own."""
    returns: bool = False
    """Whether the rows go back to where they came from."""


def _all_to_all_signature(shapes: Shapes, attributes: Mapping[str, Any]) -> Signature:
    routing = attributes["routing"]
    sizes = {"sent": shapes[0][0], "received": routing.rows if routing.returns else routing.capacity}
    inputs = (term_of(["sent", "width"]), term_of(["members"] * 2), out := term_of(["received", "width"]))
    return Signature(inputs[: 2 + bool(shapes[2])], (out,), sizes | {"width": shapes[0][1], "members": shapes[1][0]})


@primitive(_all_to_all_signature, public=False)
def all_to_all(x: Array, counts: Array, routing: Routing, into: Array | None = None) -> Array:
    """One round of rows, as `runtime/comm/routing.py` deals them. With `into`, it fills in a part of that result."""
    raise AssertionError("only the runtime can run a collective")


class HostState(State):
    """It lies in the host's memory, where a GPU's kernels reach it over the link to the host."""

    __slots__ = ()


class Passed(Placeholder):
    """An activation or a gradient that another function has made. It lies as `boundary` leaves it."""

    __slots__ = ()


def _boundary_signature(shapes: Shapes, _attributes: Mapping[str, Any]) -> Signature:
    sizes = [labels_of(shape, f"x{number}_") for number, shape in enumerate(shapes)]
    return Signature(tuple(map(term_of, sizes)), (term_of(["none"]),), dict(ChainMap({"none": 0}, *sizes)))


@primitive(_boundary_signature, dtypes=lambda _inputs, _attributes: [np.dtype(bool)], public=False)
def boundary(given: Sequence[Array]) -> Array:
    """The end of a function, which gives these to others, each in a buffer of its own size. The result is empty."""
    return np.empty(0, bool)


@primitive(
    _boundary_signature,
    dtypes=lambda _inputs, _attributes: [np.dtype(bool)],
    public=False,
)
def begin_rounds(counts: Array, routing: Routing) -> Array:
    """The instructions from here to `end_rounds` run once for each round of an all-to-all after the first."""
    raise AssertionError("only the runtime can repeat instructions")


@primitive(_boundary_signature, dtypes=lambda _inputs, _attributes: [np.dtype(bool)], public=False)
def end_rounds(used: Sequence[Array]) -> Array:
    """It reads all that the rounds do, so that nothing takes that memory before the last has run."""
    raise AssertionError("only the runtime can repeat instructions")


@primitive(_boundary_signature, public=False)
def equivalent(arrays: Sequence[Array], meant: Any, attributes: Mapping[str, Any], operands: int, count: int) -> Array:
    """The `count` instructions before this compute one op, for which a library may have a call. Its operands and
    then its results are listed here, so that none of them shares its memory with another."""
    raise AssertionError("it is only a note")


def further_rounds(instructions: Sequence[object]) -> Iterator[range]:
    """The numbers of the instructions between each `begin_rounds` and its end."""
    marks = [n for n, x in enumerate(instructions) if getattr(x, "op", None) in (begin_rounds, end_rounds)]
    return (range(begin + 1, end) for begin, end in zip(marks[::2], marks[1::2], strict=True))


@primitive("..., none -> ...", public=False)
def after(x: Array, end: Array) -> Array:
    """x, as the instructions before `end` have left it."""
    return x


@primitive(pointwise_signature, public=False)
def owned(x: Array) -> Array:
    """An argument that the function may overwrite."""
    return x


@primitive(pointwise_signature, public=False)
def alone(x: Array) -> Array:
    """The same elements, in a buffer that nothing else reads."""
    return x


COLLECTIVES = (exchange, all_reduce, all_to_all, send, receive)
MARKS = (boundary, begin_rounds, end_rounds, equivalent)


def axes_of_call(op: object, attributes: Mapping[str, Any]) -> Axes:
    """Those along which a collective's members lie."""
    if op is all_to_all:
        return attributes["routing"].axes
    return attributes["transfer"].step.axes if op is exchange else attributes["axes"]


def is_collective(instruction: object) -> bool:
    return getattr(instruction, "op", None) in COLLECTIVES


@primitive(pointwise_signature, scalar="{2} ? {1} : {0}", public=False)
def overwrite(target: Array, value: Array, condition: Array) -> Array:
    """Overwrite state, if the condition holds. Whatever reads the old state must come before."""
    return np.where(condition, value, target)


@primitive(
    "m k, k n, m n -> m n",
    dtypes=lambda inputs, _attributes: [inputs[2].dtype],
    work=lambda shapes, _attributes: Work(matrix_flops=2 * math.prod(shapes[0]) * shapes[1][1]),
    public=False,
)
def add_matmul(a: Array, b: Array, total: Array) -> Array:
    """Add a matmul to state, in place and in one pass."""
    return total + to_full(a) @ to_full(b)


MOST_RUNS, LEAST_PACKED_SIDE = 6, 4
"""The CPU's kernel for matmuls packs its operands, from rows and columns that lie in so many runs each. With a side
shorter than this, a matmul is a few vectors times a matrix, and packing does not pay."""

_MOST_THIN_ROWS, _LEAST_THIN_MATRIX = 16, 1 << 14


def is_thin(a: Shape, b: Shape) -> bool:
    """Whether a matmul is a few rows times a large matrix, so that its time goes into reading that."""
    return len(a) == len(b) == 2 and 0 < a[0] <= _MOST_THIN_ROWS <= min(b) and math.prod(b) >= _LEAST_THIN_MATRIX


def is_one_query(q: Shape, attributes: Mapping[str, Any]) -> bool:
    """Whether attention is as in generation, where its time goes into reading the keys and values."""
    return q[-2] == 1 and not attributes["causal"] and attributes["keep_prob"] == 1


Runs = tuple[tuple[int, int], tuple[int, int]]


def _unfolded(shape: Shape, runs: tuple[int, int]) -> Shape:
    rows, columns = len(shape) - sum(runs), len(shape) - runs[1]
    return (*shape[:rows], math.prod(shape[rows:columns]), math.prod(shape[columns:]))


def _on_matrices(rule: Callable[..., Any]) -> Callable[[Shapes, Mapping[str, Any]], Any]:
    plain = {"transpose_a": False, "transpose_b": False}
    return lambda shapes, attributes: rule(list(map(_unfolded, shapes, attributes["runs"])), plain)


@primitive(_on_matrices(matmul.signature_rule), work=_on_matrices(matmul.work or Work), public=False)
def folded_matmul(a: Array, b: Array, runs: Runs) -> Array:
    """A matmul whose operands have so many dimensions for their rows, and for their columns. Lowering makes it."""
    return np.matmul(*(to_full(x).reshape(_unfolded(x.shape, own)) for x, own in zip((a, b), runs, strict=True)))


def added_by_experts(total: Value, x: Value) -> bool:
    """If x is the gradient of a stack of experts, have it added to the total as it is made, and so become the total.
    Nothing else may read it, and the total must be there by then."""
    node = x.node
    while node and node.op in (reshape, identity, after):
        node = node.inputs[0].node
    if node is None or node.op is not routed_outer or node.outputs[0].dtype != total.dtype:
        return False
    node.inputs, node.slots = (*node.inputs, total), (*node.slots, len(node.slots))
    return True


def added_in_place(total: Value, x: Value, fuses: bool) -> Value:
    """With `fuses`, a matmul is added as it is made."""
    node = x.node
    while node and node.op in (reshape, identity):
        node = node.inputs[0].node
    is_turned = node is not None and node.op is transpose and node.attributes["perm"] == (1, 0)
    node = node.inputs[0].node if node and is_turned else node
    if not (fuses and node and node.op is matmul and node.outputs[0].ndim == 2):
        return overwrite(total, total + x, True)
    a, b = (operand.T for operand in reversed(node.inputs)) if is_turned else node.inputs
    return add_matmul(a, b, total.reshape(a.shape[0], b.shape[1])).reshape(total.shape)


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
    """This rank's shard in the target layout, with one dimension per factor."""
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
