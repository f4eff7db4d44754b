"""An op's price under a joint cut, with the communication inside it and what it keeps for its gradient.

It is lowered once for each size of group, on made-up extents. A few terms, such as a sort's, are not powers of those,
and get the nearest. So this price is close, and the simulator's is exact.
"""

import math
from collections.abc import Sequence

import numpy as np

from shardwright.costmodel.cluster import Cluster
from shardwright.costmodel.grid import LayoutGrid
from shardwright.costmodel.templates import Lowered, Template
from shardwright.graph.ir import Origin, Placeholder, Value, nodes_since, originating, serial_now
from shardwright.program.joints import JointCut
from shardwright.program.local import Localiser
from shardwright.program.lower import Lowering
from shardwright.program.recompute import reads_of
from shardwright.strategies.layout import REPLICATED, Position
from shardwright.strategies.op_graph import ShardableOp
from shardwright.strategies.shardable import ShardableGraph


class JointPrices:
    """For one kind of op."""

    def __init__(self, graph: ShardableGraph, cluster: Cluster, shardable: ShardableOp) -> None:
        self._graph, self._cluster, self._shardable = graph, cluster, shardable
        self._templates: dict[int, tuple[Template, float, np.ndarray]] = {}
        """By the group's size. With each are the bytes that it keeps, and their exponents."""

    def _lowered(self, extents: Sequence[int], members: int) -> tuple[Lowered, float]:
        """With the bytes that it keeps, beyond those of the operands and outputs that the op is known to."""
        graph, shardable, node = self._graph, self._shardable, self._shardable.node
        _, first, second, _ = shardable.factors.joints[0]
        sizes = tuple(size * (members if f in (first, second) else 1) for f, size in enumerate(extents))
        factors, assignment = shardable.factors._replace(sizes=sizes), (REPLICATED, len(sizes))
        joint_cut = JointCut.of(factors, assignment, position := Position.fullest((1, members)))
        assert joint_cut is not None

        def placeholder(value: Value, dtype: np.dtype, number: int | None, mapped: Sequence[int | None]) -> Value:
            local, shape = position.shape(sizes, factors.seen_by(assignment, number)), [1] * value.ndim
            for f, dim, whole in zip(mapped, graph.factoring.dim_of(value), graph.factoring.sizes(value), strict=True):
                shape[dim] *= (
                    whole if f is None else 1 if number in node.op.grouped and f in shardable.repeated else local[f]
                )
            return Placeholder("", tuple(shape), dtype)

        inputs = [
            placeholder(x, graph.precision.operand(shardable, i), i, factors.inputs[i])
            for i, x in enumerate(node.inputs)
        ]
        outputs = [
            placeholder(x, graph.precision.stored(x), None, factors.outputs[i]) for i, x in enumerate(node.outputs)
        ]
        begun = serial_now()
        run, middle = Localiser(graph, position).joint(node, joint_cut, inputs)[1], serial_now()
        wanted = [i for i, x in enumerate(shardable.operands) if x.needs_gradient]
        with originating(Origin("", "backward")):
            grads = list(run.gradients(outputs[0], {}, wanted, False).values()) if wanted else []
        read = {_stored(x) for late in nodes_since(grads, middle) for x in late.inputs}
        reads = reads_of(graph, shardable)
        known = [inputs[i] for i in reads.operands if inputs[i] not in read] + [outputs[i] for i in reads.outputs]
        kept = _bytes([x for x in read if x.node and begun < x.node.serial < middle]) - _bytes(known)
        instructions = Lowering([], [run.result, *grads], self._cluster.target).instructions
        return Lowered.of(self._cluster, position.mesh, extents, instructions), max(kept, 0)

    def _template(self, members: int, extents: np.ndarray) -> tuple[Template, float, np.ndarray]:
        if members not in self._templates:
            _, first, second, _ = self._shardable.factors.joints[0]
            sizes = self._shardable.factors.sizes
            base = [max(-(-size // members), 2) if f in (first, second) else size for f, size in enumerate(sizes)]
            lowered, kept = self._lowered(base, members)
            self._templates[members] = Template(lowered), kept, np.zeros(len(base))
        template, kept, exponents = self._templates[members]
        for factor in template.unknown(extents):
            probe, more = self._lowered([int(x) << (f == factor) for f, x in enumerate(template.base.extents)], members)
            template.exponents[factor] = 1  # if the instructions differ
            template.learn(factor, probe)
            template.known[factor], exponents[factor] = True, math.log2(more / kept) if more and kept else 0
        return template, kept, exponents

    def costs(self, grid: LayoutGrid, timed: int, patterns: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """For each assignment, with the mask of its joint axes: one micro-batch's seconds, those of the forward pass
        alone, and the bytes that it keeps."""
        extents, members = grid.extents(self._shardable.factors.sizes, timed, patterns), grid.parts[masks]
        found = np.empty((len(patterns), 3))
        for count in np.unique(members).tolist():
            own = members == count
            template, kept, exponents = self._template(count, extents[own])
            found[own, :2] = template.seconds(grid, extents[own], masks[own, None])
            found[own, 2] = kept * np.exp(template.ratios(extents[own]) @ exponents)
        return found


def _stored(value: Value) -> Value:
    """The one whose memory it shares."""
    while value.node and (value.node.op.is_view or value.node.op.aliases):
        value = value.node.inputs[0]
    return value


def _bytes(values: Sequence[Value]) -> int:
    return sum(x.size * x.dtype.itemsize for x in values)
