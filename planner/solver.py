"""Minimise a sum of tables over discrete variables. The solver sees arrays only."""

import heapq
import math
from collections.abc import Mapping, Sequence

import numpy as np

from shardwright.graph.errors import warn

Pairs = Mapping[tuple[int, int], np.ndarray]
"""A table for each pair of variables that interact, the lower-numbered variable first."""

LARGEST_TABLE = 1 << 25


class Solver:
    """Exact: by variable elimination, or by an integer program when a table would be too large.

    The pairwise tables are fixed. Each call brings its own cost for each variable's choices.
    """

    def __init__(self, sizes: Sequence[int], pairs: Pairs) -> None:
        self.sizes, self.pairs = sizes, pairs
        self._order = _elimination_order(sizes, pairs)

    def minimise(self, costs: Sequence[np.ndarray]) -> list[int]:
        if self._order is None:
            warn("this graph is too wide for variable elimination, so the search uses HiGHS and is slower.")
            return minimise_by_milp(costs, self.pairs)
        return self._eliminate(costs, self._order)

    def _eliminate(self, costs: Sequence[np.ndarray], order: Sequence[int]) -> list[int]:
        turn = {variable: i for i, variable in enumerate(order)}
        buckets: dict[int, list[tuple[tuple[int, ...], np.ndarray]]] = {v: [((v,), costs[v])] for v in order}

        def file(scope: tuple[int, ...], table: np.ndarray) -> None:
            scope = tuple(variable for variable in scope if variable in turn)
            if scope:
                buckets[min(scope, key=turn.__getitem__)].append((scope, table))

        for scope, table in self.pairs.items():
            file(scope, table)
        decisions = []
        for variable in order:
            tables = buckets.pop(variable)
            union = sorted({v for scope, _ in tables for v in scope})
            total = sum(table.reshape([self.sizes[v] if v in scope else 1 for v in union]) for scope, table in tables)
            axis = union.index(variable)
            rest = (*union[:axis], *union[axis + 1 :])
            decisions.append((variable, rest, np.argmin(total, axis).astype(np.int32)))
            file(rest, np.min(total, axis))
        choices = [0] * len(self.sizes)
        for variable, rest, best in reversed(decisions):
            choices[variable] = int(best[tuple(choices[v] for v in rest)])
        return choices


def _elimination_order(sizes: Sequence[int], pairs: Pairs) -> list[int] | None:
    """Greedy: always the variable that leaves the smallest table. Those with one choice are left out."""
    neighbours: dict[int, set[int]] = {variable: set() for variable, size in enumerate(sizes) if size > 1}
    for first, second in pairs:
        if first in neighbours and second in neighbours:
            neighbours[first].add(second)
            neighbours[second].add(first)

    def leaves(variable: int) -> int:
        return math.prod(sizes[v] for v in neighbours[variable])

    heap = [(leaves(variable), variable) for variable in neighbours]
    heapq.heapify(heap)
    order = []
    while heap:
        size, variable = heapq.heappop(heap)
        if variable not in neighbours or size != leaves(variable):
            continue
        if size * sizes[variable] > LARGEST_TABLE:
            return None
        order.append(variable)
        around = neighbours.pop(variable)
        for other in around:
            neighbours[other] = (neighbours[other] | around) - {other, variable}
            heapq.heappush(heap, (leaves(other), other))
    return order


def minimise_by_milp(costs: Sequence[np.ndarray], pairs: Pairs) -> list[int]:
    """One indicator per choice, and one per pair of choices whose sums must match them."""
    from scipy import optimize, sparse

    starts = np.cumsum([0, *map(len, costs)])
    objective, end = list(costs), int(starts[-1])
    entries = [(np.full(len(cost), v), starts[v] + np.arange(len(cost)), 1.0) for v, cost in enumerate(costs)]
    rows = len(costs)
    for scope, table in pairs.items():
        objective.append(table.ravel())
        for variable, own in zip(scope, np.indices(table.shape), strict=True):
            choices = np.arange(len(costs[variable]))
            entries.append((rows + own.ravel(), end + np.arange(table.size), 1.0))
            entries.append((rows + choices, starts[variable] + choices, -1.0))
            rows += len(choices)
        end += table.size
    values = np.concatenate([np.full(len(row), value) for row, _, value in entries])
    where = tuple(np.concatenate([entry[i] for entry in entries]) for i in range(2))
    target = (np.arange(rows) < len(costs)).astype(float)
    weights = np.concatenate(objective)
    result = optimize.milp(
        weights * (1e6 / (weights.max() or 1)),  # HiGHS's tolerances are absolute
        constraints=optimize.LinearConstraint(sparse.csr_array((values, where), (rows, end)), target, target),
        integrality=np.arange(end) < starts[-1],
        bounds=optimize.Bounds(0, 1),
        options={"mip_rel_gap": 0},
    )
    return [int(result.x[start : start + len(cost)].argmax()) for start, cost in zip(starts, costs, strict=False)]
