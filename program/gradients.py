"""Weights' gradients, from the ops that make them to the update: summed over micro-batches, ranks and stages."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shardwright.graph.autodiff import in_type
from shardwright.graph.ir import Origin, Value, current_origin, originating
from shardwright.graph.ops.collective import all_reduce
from shardwright.graph.ops.experts import experts, routed_linear
from shardwright.graph.ops.pointwise import INT, cast, convert, square, where
from shardwright.graph.ops.shapes import full, identity
from shardwright.program.drafts import Draft, Role
from shardwright.program.ops import added_by_experts, added_in_place, overwrite, owned, redistribute
from shardwright.program.rows import Rows, coalesced
from shardwright.program.staging import Staging
from shardwright.program.target import Target
from shardwright.program.update import RankShard
from shardwright.strategies.layout import REPLICATED, TIME, Layout, Position, Stages, axes_of
from shardwright.strategies.op_graph import OpGraph
from shardwright.strategies.redistribute import Move, steps

REDUCE, SQUARE = "reduce", "square"
"""The parts that finish a weight's total. The first runs for all weights before the second, which waits for it."""


class Delivery(NamedTuple):
    """Where one of a weight's gradients comes among those that a stage adds up in a step."""

    is_first: bool
    is_last: bool


class Gradients:
    """Unless communication `overlaps`, a gradient is added and squared at once, while it is in cache. If it does, that
    waits for `accumulate` and `finish`, so that nothing waits for the gradient's communication."""

    def __init__(
        self,
        staging: Staging,
        position: Position,
        target: Target,
        draft: Draft,
        deliveries: Mapping[Value, Delivery] = {},
    ) -> None:
        self._staging, self._graph, self._storage = staging, staging.graph, staging.sharding.storage
        self._position, self._overlaps, self._draft, self._deliveries = position, target.can.overlaps, draft, deliveries
        self._adds_in_matmuls = target.can.adds_in_matmuls
        self._waiting: list[tuple[Value, Value, Origin]] = []
        self._begun: dict[Value, Value] = {}

    def so_far(self, weight: Value) -> Value:
        """The step's first gradient, which other blocks have begun."""
        shape = self._graph.local_shape(weight, self._staging.gradient_layout(weight), self._position)
        self._begun[weight] = self._draft.take(Role.TOTAL, weight, shape, weight.dtype)
        return owned(self._begun[weight])

    def begin(self, weight: Value, grad: Value) -> Value:
        """Put the step's first gradient, or a part of it, in the total's memory."""
        if weight in self._begun:
            self._draft.effects.append(total := overwrite(self._begun[weight].reshape(grad.shape), grad, True))
        else:
            self._draft.keep(Role.TOTAL, weight, total := identity(grad))  # two weights may have been given one value
        return total

    def deliver(self, weight: Value, grad: Value | Rows) -> None:
        if isinstance(grad, Rows):
            self._draft.keep(Role.LOOKED_UP, weight, identity(cast(grad.indices, INT)))
            self._draft.keep(Role.ROWS, weight, identity(grad.values))
        elif self._storage[weight].deferred:
            self._add(weight, grad)
        elif self._overlaps:
            self._waiting.append((weight, self._reduced(weight, grad, begins=True), current_origin()))
        else:
            self._add(weight, self._reduced(weight, grad, begins=True))

    def accumulate(self) -> None:
        for weight, grad, origin in self._waiting:
            with originating(origin):
                self._add(weight, self._reduced(weight, grad, begins=False))

    def _way(self, weight: Value) -> tuple[Layout, Layout, Layout]:
        """A gradient's layouts: as it is made, after the collectives that begin at once, and as it is wanted.

        Where communication overlaps, only the first begins at once. A second would wait for it on another stream, and
        hold up the activations' communication there.
        """
        made, state = self._staging.gradient_layout(weight), self._storage[weight].state
        collectives = (step.target for step in steps(made, state) if step.move is not Move.SLICE and self._overlaps)
        return made, next(collectives, state), state

    def _reduced(self, weight: Value, grad: Value, *, begins: bool) -> Value:
        source, target, *_ = self._way(weight)[0 if begins else 1 :]
        grad = in_type(grad, self._travelling(weight))
        grad = redistribute(grad, self._graph.factoring.sizes(weight), source, target, self._position)
        return grad if begins and self._overlaps else convert(grad, weight.dtype)

    def _travelling(self, weight: Value) -> np.dtype:
        made, _, state = self._way(weight)
        travels = any(step.move is not Move.SLICE for step in steps(made, state))
        return self._graph.precision.reduced(weight) if travels else weight.dtype

    def _add(self, weight: Value, grad: Value) -> None:
        (is_first, is_last), deferred, draft = self._deliveries[weight], self._storage[weight].deferred, self._draft
        if is_first and (weight in self._begun or not (is_last and deferred)):
            total = self.begin(weight, grad)
        else:
            total = draft.take(Role.TOTAL, weight, grad.shape, grad.dtype)
            if is_first:
                total = overwrite(total, grad, True)
            elif (
                (deferred or not self._overlaps)
                and is_of_experts(self._graph, weight)
                and added_by_experts(total, grad)
            ):
                total = grad
            else:
                total = added_in_place(total, grad, self._adds_in_matmuls)
            draft.effects.append(total)
        with originating(Origin(self._graph.weights[weight].name, current_origin().phase)):
            if is_last and deferred:
                draft.give(Role.TOTAL, weight, total := self._reduced(weight, total, begins=True))
            if is_last and squares_at_once(self._staging, weight, self._overlaps):
                self.square(weight, total)

    def finish(self, weight: Value, count: int | None) -> None:
        """`count` is that of a row-sparse table's rows. It is None if this stage has made no gradient."""
        graph, draft, storage, position = self._graph, self._draft, self._storage[weight], self._position
        sizes, holders = graph.factoring.sizes(weight), self._staging.holders(weight)
        if weight in graph.row_sparse:
            shard, count = RankShard(graph.dims(weight), storage.state, position), count or 0
            indices = draft.take(Role.LOOKED_UP, weight, (count,), INT)
            rows = draft.take(Role.ROWS, weight, (count, shard.matrix[1]), weight.dtype)
            indices, total = map(identity, coalesced(Rows(indices, rows), shard.rows))
            draft.keep(Role.INDICES, weight, indices)
            draft.keep(Role.TOTAL, weight, total)
        else:
            if count is None:
                total = full(position.shape(sizes, storage.state), 0, weight.dtype)
            else:
                layout = self._way(weight)[1 if storage.deferred else 2]
                dtype = self._travelling(weight) if storage.deferred and self._overlaps else weight.dtype
                total = draft.take(Role.TOTAL, weight, position.shape(sizes, layout), dtype, own=True)
                total = self._reduced(weight, total, begins=False) if storage.deferred else total
            draft.give(Role.TOTAL, weight, total := all_reduce(total, Stages(holders)) if holders[1:] else total)
        draft.end(REDUCE)
        self.square(weight, total)
        draft.end(SQUARE)

    def square(self, weight: Value, total: Value) -> None:
        # Of the ranks that hold the same shard, only the first counts it.
        copies, first = axes_of(self._storage[weight].state, REPLICATED), self._staging.holders(weight)[0]
        counts = self._position.is_first([axis for axis in copies if axis != TIME]) and self._position.stage == first
        self._draft.keep(Role.SQUARES, weight, identity(where(counts, cast(square(total).sum(), np.float64), 0)))


def is_of_experts(graph: OpGraph, weight: Value) -> bool:
    """Whether their op alone reads it, so that the gradient is the weight's alone."""
    return [x.node.op for x, _ in graph.readers[weight]] in ([experts], [routed_linear])


def is_made_as_summed(staging: Staging, weight: Value) -> bool:
    """Whether a micro-batch's gradient is added to the total as it is, with no communication."""
    storage, (layout, dtype) = staging.sharding.storage[weight], staging.form(weight, True)
    return (storage.deferred or not steps(layout, storage.state)) and dtype == weight.dtype


def squares_at_once(staging: Staging, weight: Value, overlaps: bool) -> bool:
    """If so, the weight's last delivery completes its total, and there is nothing to finish."""
    return not overlaps and len(staging.holders(weight)) == 1 and weight not in staging.graph.row_sparse
