"""An op's price under any strategy, from a few lowerings.

An op is partitioned, differentiated and lowered by the code that builds programs. Nearly every term of its
instructions' loads is a product of its factors' sizes, so one more lowering for each factor gives the exponents, and
with them every other strategy. A factor for which that fails is treated apart: first its cut and uncut forms (a bias
enters a partial sum differently), and then each number of shards (the last causal rows see more keys).
"""

import enum

import numpy as np

from shardwright.costmodel.cluster import Cluster
from shardwright.costmodel.grid import LayoutGrid
from shardwright.costmodel.moves import distinct_rows
from shardwright.costmodel.templates import Lowered, Template
from shardwright.program.local import Localiser
from shardwright.program.lower import Lowering
from shardwright.strategies.layout import REPLICATED, Position
from shardwright.strategies.op_graph import ShardableOp
from shardwright.strategies.shardable import ShardableGraph


class _Apart(enum.IntEnum):
    NEVER = 0
    WHEN_CUT = 1
    ALWAYS = 2


class Scaled:
    """For one kind of op."""

    def __init__(self, graph: ShardableGraph, cluster: Cluster, shardable: ShardableOp) -> None:
        self._graph, self._cluster, self._shardable = graph, cluster, shardable
        self._apart = np.full(len(shardable.factors.sizes), _Apart.NEVER)
        self._lowered: dict[tuple[int, ...], Lowered] = {}
        self._templates: dict[tuple[int, ...], Template] = {}

    def lowered(self, parts: tuple[int, ...]) -> Lowered:
        """With so many shards of each factor, on a mesh with an axis for each."""
        if parts not in self._lowered:
            position = Position.fullest((1, *parts))
            assignment = (REPLICATED, *(f if count > 1 else REPLICATED for f, count in enumerate(parts)))
            local, grads = Localiser(self._graph, position).alone(self._shardable, assignment)
            instructions = Lowering([], [*local.outputs, *grads], self._cluster.target).instructions
            extents = position.shape(self._shardable.factors.sizes, assignment)
            self._lowered[parts] = Lowered.of(self._cluster, position.mesh, extents, instructions)
        return self._lowered[parts]

    def _template(self, base: tuple[int, ...], extents: np.ndarray) -> Template | None:
        """One that reaches these extents, or None if a factor turns out to need treating apart."""
        if base not in self._templates:
            self._templates[base] = Template(self.lowered(base))
        template = self._templates[base]
        for factor in template.unknown(extents):
            if not template.learn(factor, self.lowered((*base[:factor], 2 * base[factor], *base[factor + 1 :]))):
                self._apart[factor] += 1
                return None
        return template

    def seconds(self, grid: LayoutGrid, timed: int, patterns: np.ndarray) -> np.ndarray:
        """For each assignment, one micro-batch's seconds: forward and backward together, and forward alone."""
        extents = grid.extents(self._shardable.factors.sizes, timed, patterns)
        if not self._apart.any() and (template := self._template((1,) * patterns.shape[1], extents)):
            return template.seconds(grid, extents, patterns)
        parts = grid.parts[patterns] * np.where(np.arange(patterns.shape[1]) == timed, grid.mesh[0], 1)
        result = np.empty((len(patterns), 2))
        while True:
            bases = np.where(self._apart == _Apart.ALWAYS, parts, np.minimum(parts, 1 + self._apart))
            distinct, numbers = distinct_rows(bases)
            for number, base in enumerate(distinct.tolist()):
                own = numbers == number
                template = self._template(tuple(base), extents[own])
                if template is None:
                    break
                result[own] = template.seconds(grid, extents[own], patterns[own])
            else:
                return result
