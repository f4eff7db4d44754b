"""Which rows of the batch a rank reads, and which values of the whole batch are totals over its rows."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from shardwright.graph.ir import STEP, Constant, Value, nodes_of
from shardwright.graph.place import cut
from shardwright.graph.signature import Kind
from shardwright.strategies.factors import Assignment, Factor
from shardwright.strategies.layout import REPLICATED, TIME, Position
from shardwright.strategies.op_graph import ShardableOp
from shardwright.strategies.shardable import ShardableGraph


def data_axes(graph: ShardableGraph, assignments: Mapping[ShardableOp, Assignment]) -> tuple[int, ...]:
    """Those along which most ops cut the batch."""
    counts = Counter(
        tuple(axis for axis, factor in enumerate(shardable.factors.seen_by(assignment)) if axis and factor == batch)
        for shardable, assignment in assignments.items()
        if (batch := graph.factor_number(shardable.node, graph.batch)) >= 0
    )
    return max(counts, key=counts.__getitem__, default=())


def own_rows(size: int, position: Position, axes: tuple[int, ...]) -> list[range]:
    """For each micro-batch. The batch is cut into micro-batches first, so they do not follow one another."""
    ranks, number = math.prod(position.mesh[axis] for axis in axes), position.stretch(0, axes).number
    return [range(*cut(size, position.mesh[TIME] * ranks, x * ranks + number)) for x in range(position.mesh[TIME])]


class RowTotals:
    """`spread` are the inputs of which each rank has only some rows, each with the factor that counts them.

    A *total* is a sum, a maximum or a minimum over the rows, of something that each row gives by itself, such as the
    count of labels. Each rank can work out its own part.
    """

    def __init__(self, graph: ShardableGraph, spread: Mapping[Value, Factor], whole: Collection[Value]) -> None:
        """`whole` are the batch's other inputs."""
        self.graph, self.spread, self._whole = graph, spread, whole
        self._factors = set(spread.values())

    def factor_of(self, value: Value) -> int:
        """The number of the one that counts rows, or REPLICATED."""
        return next((n for n, x in enumerate(self.graph.factoring.classes(value)) if x in self._factors), REPLICATED)

    def is_total(self, value: Value) -> bool:
        if value.node is None or value.node.op.reducer is None or self.factor_of(value) >= 0:
            return False
        (given,), reads_rows = value.node.inputs, False
        pending, seen = [(given, self.factor_of(given))], set()
        while pending:
            x, factor = key = pending.pop()
            if x.node is None:
                reads_rows |= x in self.spread
                if not (
                    factor == self.factor_of(x) >= 0
                    if x in self.spread
                    else isinstance(x, Constant) or x in self._whole
                ):
                    return False
            elif key not in seen:
                seen.add(key)
                factors = self.graph.factoring.op(x.node)
                own = factors.outputs[[y is x for y in x.node.outputs].index(True)][factor] if factor >= 0 else None
                if STEP in set(x.node.inputs) or (
                    factor >= 0 and (own is None or factors.kinds[own] is not Kind.PLAIN)
                ):
                    return False
                pairs = zip(x.node.inputs, factors.inputs, strict=True)
                pending += [(y, f.index(own) if own is not None and own in f else REPLICATED) for y, f in pairs]
        return reads_rows

    def behind(self, values: Iterable[Value]) -> list[Value] | None:
        """The totals that these values are made of. None if they read the rows in some other way."""
        nodes = nodes_of(values := list(values))
        totals = dict.fromkeys(x for node in nodes for x in node.outputs if self.is_total(x))
        read = [*values, *(x for node in nodes_of(values, totals) for x in node.inputs)]
        return None if any(x in self.spread for x in read) else [x for x in dict.fromkeys(read) if x in totals]
