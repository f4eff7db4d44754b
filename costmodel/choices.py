"""The price of each choice that the search makes, taken alone. What this leaves out is fusion between ops."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import numpy as np

from shardwright.costmodel.cluster import Cluster
from shardwright.costmodel.grid import LayoutGrid, patterns_of
from shardwright.costmodel.joints import JointPrices
from shardwright.costmodel.moves import distinct_rows
from shardwright.costmodel.prices import graph_seconds
from shardwright.costmodel.scaling import Scaled
from shardwright.graph.ir import Placeholder, Value
from shardwright.graph.ops.matmuls import linear, matmul
from shardwright.graph.ops.pointwise import square
from shardwright.program.gradients import is_of_experts
from shardwright.program.library import can_offload
from shardwright.program.ops import HostState
from shardwright.program.rows import Rows, coalesced
from shardwright.program.sharding import Storage
from shardwright.program.update import RankShard, Training, Updater
from shardwright.strategies.layout import REPLICATED, Layout, Mesh, Position, Sizes
from shardwright.strategies.op_graph import ShardableOp
from shardwright.strategies.shardable import ShardableGraph

_SAMPLE = 1 << 20


class Prices:
    """Prices for one model on one cluster. Ops and tensors that are alike are priced once."""

    def __init__(
        self, graph: ShardableGraph, cluster: Cluster, training: Training | None, offloads: bool = False
    ) -> None:
        self.graph, self.cluster, self.training, self.offloads = graph, cluster, training, offloads
        self._joints: dict[int, JointPrices] = {}
        self._scaled: dict[int, Scaled] = {}
        self._lines: dict[Hashable, tuple[float, float]] = {}
        self._updates: dict[Hashable, float] = {}

    def shardable(self, shardable: ShardableOp) -> Scaled:
        kind = self.graph.kinds[shardable]
        if kind not in self._scaled:
            self._scaled[kind] = Scaled(self.graph, self.cluster, shardable)
        return self._scaled[kind]

    def joint(self, shardable: ShardableOp) -> JointPrices:
        kind = self.graph.kinds[shardable]
        return self._joints.get(kind) or self._joints.setdefault(kind, JointPrices(self.graph, self.cluster, shardable))

    def is_offloaded(self, parameter: Value) -> bool:
        return self.offloads and can_offload(self.graph, parameter, self.cluster.target)

    @cached_property
    def model_flops(self) -> float:
        """The matmuls of one step on one device, with nothing recomputed."""
        return math.fsum(self.shardable(x).lowered((1,) * len(x.factors.sizes)).flops for x in self.graph.ops)

    def _by_elements(self, key: Hashable, price: Callable[[int], float], elements: np.ndarray) -> np.ndarray:
        """For pointwise work, which takes a fixed time and one for each element."""
        if key not in self._lines:
            one, two = price(_SAMPLE), price(2 * _SAMPLE)
            self._lines[key] = max(2 * one - two, 0), (two - one) / _SAMPLE
        fixed, each = self._lines[key]
        return fixed + each * elements

    def accumulation(self, parameter: Value, elements: np.ndarray) -> np.ndarray:
        """To add one micro-batch's gradient to the others', after it has been reduced."""

        def price(count: int) -> float:
            total, part = (Placeholder("", (count,), parameter.dtype) for _ in range(2))
            return graph_seconds(self.cluster, (1,), [total + part])

        return self._by_elements(parameter.dtype, price, elements)

    def deferral(self, parameter: Value, elements: np.ndarray) -> np.ndarray:
        """The same before it is reduced. For experts, and on GPUs, that is part of the matmul that makes it."""
        (shardable, _), *others = self.graph.readers[parameter]
        is_matmul = shardable.node.op is linear or (shardable.node.op is matmul and shardable.node.outputs[0].ndim == 2)
        fuses = self.cluster.target.can.adds_in_matmuls and is_matmul and parameter.ndim == 2 and not others
        return 0 * elements if fuses or is_of_experts(self.graph, parameter) else self.accumulation(parameter, elements)

    def update(self, parameter: Value, grid: LayoutGrid, states: np.ndarray) -> np.ndarray:
        """The norm of a rank's share of the gradient and its update, for each layout of the state."""
        assert self.training is not None
        graph, name = self.graph, self.graph.weights[parameter].name
        sizes = graph.factoring.sizes(parameter)
        kind = graph.precision.stored(parameter), self.training.groups[name], self.is_offloaded(parameter)
        if parameter not in graph.row_sparse and self.training.is_pointwise(name):
            elements = grid.elements(sizes, REPLICATED, patterns_of(states, len(sizes)))
            return self._by_elements(kind, lambda n: self._update(parameter, ((n,),), (REPLICATED,), (1,)), elements)
        (layouts, numbers), dims, found = distinct_rows(states), graph.dims(parameter), []
        mesh = (1, *grid.mesh[1:])
        for layout in layouts.tolist():
            key = (*kind, parameter if parameter in graph.row_sparse else dims, mesh, *layout)
            if key not in self._updates:
                self._updates[key] = self._update(parameter, dims, (REPLICATED, *layout), mesh)
            found.append(self._updates[key])
        return np.array(found)[numbers]

    def _update(self, parameter: Value, dims: Sequence[Sizes], layout: Layout, mesh: Mesh) -> float:
        assert self.training is not None
        position, dtype, stored = Position.fullest(mesh), parameter.dtype, self.graph.precision.stored(parameter)
        share, name = RankShard(dims, layout, position), self.graph.weights[parameter].name
        weight, dense = (Placeholder("", position.shape(share.sizes, layout), x) for x in (stored, dtype))
        state = {
            x: (HostState if self.is_offloaded(parameter) else Placeholder)("", weight.shape, dtype)
            for x in ["master"] * (stored != dtype) + [*self.training.slots(name)]
        }
        updater, storage, go = Updater(self.training, name, {}), Storage(layout, layout), Placeholder("", (), bool)
        if parameter not in self.graph.row_sparse:
            writes = updater.update(weight, state, dense, share, storage, None, go)
            return graph_seconds(self.cluster, mesh, writes) + graph_seconds(self.cluster, mesh, [square(dense).sum()])
        count, width = self.graph.rows_looked_up(parameter), share.matrix[1]
        rows = coalesced(Rows(Placeholder("", (count,), np.int64), Placeholder("", (count, width), dtype)), share.rows)
        writes = updater.update(weight, state, rows, share, storage, None, go)
        return graph_seconds(self.cluster, mesh, [square(rows.values).sum(), *writes])

    def copies_on_device(self, parameter: Value) -> int:
        return 0 if self.is_offloaded(parameter) else self.copies(parameter)

    def copies(self, parameter: Value) -> int:
        """How many tensors like its gradient the optimizer keeps for a parameter."""
        if self.training is None or parameter not in self.graph.trained:
            return 0
        return len(self.training.slots(self.graph.weights[parameter].name)) + self.graph.precision.has_master(parameter)
