"""The price of each choice that the search makes, taken alone.

An op under a strategy is partitioned, differentiated and lowered by the code that builds programs, and
its instructions are priced as the simulator prices them. What this leaves out is fusion between ops.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.costmodel.cluster import Cluster
from shardwright.costmodel.prices import graph_seconds, redistribution_seconds, transfer_seconds
from shardwright.graph.ir import Origin, Placeholder, Value, nodes_of, originating
from shardwright.graph.ops.pointwise import square
from shardwright.program.local import Localiser
from shardwright.program.rows import Rows, coalesced
from shardwright.program.sharding import Storage
from shardwright.program.update import RankShare, Training, Updater
from shardwright.strategies.factors import Assignment
from shardwright.strategies.layout import REPLICATED, Layout, Mesh, Position, Sizes
from shardwright.strategies.redistribute import Transfer, steps
from shardwright.strategies.sites import Site, Sites


class SitePrice(NamedTuple):
    seconds: float
    """Forward and backward, for one micro-batch."""
    saved_operands: frozenset[int]
    """Those whose roots the backward pass reads."""
    saved_outputs: frozenset[int]


class Prices:
    """Prices for one model on one cluster. Ops and tensors that are alike are priced once."""

    def __init__(self, sites: Sites, cluster: Cluster, training: Training | None) -> None:
        self.sites, self.cluster, self.training = sites, cluster, training
        kinds: dict[Hashable, int] = {}
        self.kind = {site: kinds.setdefault(self._describe(site), len(kinds)) for site in sites.sites}
        """Sites of one kind have the same candidates at the same prices."""
        self._sites: dict[Hashable, SitePrice] = {}
        self._updates: dict[Hashable, float] = {}
        self._moves: dict[Hashable, dict[tuple[Layout, Layout], float]] = {}

    def _describe(self, site: Site) -> Hashable:
        precision = self.sites.precision
        operands = tuple(
            (
                (operand.root.shape, self.sites.factoring.sizes(operand.root)),
                (precision.stored(operand.root), precision.gradient(operand.root)),
                tuple((view.op, *view.attributes.items()) for view in operand.views),
                (operand.factors, operand.needs_gradient),
            )
            for operand in site.operands
        )
        node = site.node
        trained = tuple((value in self.sites.trained, precision.stored(value)) for value in node.outputs)
        batch = self.sites.factor_number(node, self.sites.batch)
        return (
            node.op,
            node.slots,
            *node.attributes.items(),
            site.factors,
            operands,
            trained,
            batch,
            site.is_result,
            self.sites.gives_rows(site),
        )

    def site(self, site: Site, assignment: Assignment, mesh: Mesh) -> SitePrice:
        parts = [1] * len(site.factors.sizes)
        for factor, length in zip(assignment, mesh, strict=True):
            if factor >= 0:
                parts[factor] *= length
        key = (self.kind[site], mesh[0], *parts)
        if key not in self._sites:
            self._sites[key] = self._price_site(site, assignment, Position.fullest(mesh))
        return self._sites[key]

    def _price_site(self, site: Site, assignment: Assignment, position: Position) -> SitePrice:
        stored = self.sites.precision.stored
        roots = [
            Placeholder("", self.sites.local_shape(x.root, site.input_layout(i, assignment), position), stored(x.root))
            for i, x in enumerate(site.operands)
        ]
        local = Localiser(self.sites, position).site(site, assignment, roots)
        outputs = local.outputs
        grads = [
            Placeholder("", result.shape, result.dtype)
            if value in self.sites.trained and not self.sites.gives_rows(site)
            else None
            for value, result in zip(site.node.outputs, outputs, strict=True)
        ]
        with originating(Origin("", "backward")):
            found = list(local.backward(grads, {}).values()) if any(g is not None for g in grads) else []
        read = {value for node in nodes_of(found, outputs) for value in node.inputs}
        return SitePrice(
            self._seconds(position.mesh, [*outputs, *found]),
            frozenset(i for i, root in enumerate(roots) if root in read),
            frozenset(i for i, result in enumerate(outputs) if result in read),
        )

    def _seconds(self, mesh: Mesh, results: Sequence[Value]) -> float:
        return graph_seconds(self.cluster, mesh, results)

    def update(self, parameter: Value, storage: Storage, mesh: Mesh) -> float:
        """The norm of a rank's share of the gradient, its update, and fetching the others' shares."""
        assert self.training is not None
        position, sizes = Position.fullest(mesh), self.sites.factoring.sizes(parameter)
        name, stored = self.sites.weights[parameter].name, self.sites.precision.stored(parameter)
        dims, layout, where = self.sites.dims(parameter), storage.state, mesh
        looked_up = self.looked_up(parameter, mesh) if parameter in self.sites.row_sparse else None
        if looked_up is None and self.training.is_pointwise(name):  # only the share's size matters
            dims, layout, where = ((position.elements(sizes, layout),),), (REPLICATED,), mesh[:1]
        key = (dims, layout, where, looked_up, stored, self.training.groups[name])
        if key not in self._updates:
            self._updates[key] = self._price_update(parameter, dims, layout, where, looked_up)
        return self._updates[key] + sum(
            transfer_seconds(self.cluster, Transfer(step, sizes, position), stored.itemsize, in_place=True)
            for step in steps(storage.state, storage.weight)
        )

    def _price_update(
        self, parameter: Value, dims: Sequence[Sizes], layout: Layout, mesh: Mesh, looked_up: Sequence[int] | None
    ) -> float:
        assert self.training is not None
        position, dtype, stored = Position.fullest(mesh), parameter.dtype, self.sites.precision.stored(parameter)
        share, name = RankShare(dims, layout, position), self.sites.weights[parameter].name
        weight, grad, part = (Placeholder("", position.shape(share.sizes, layout), x) for x in (stored, dtype, dtype))
        master = None if stored == dtype else Placeholder("", weight.shape, dtype)
        updater, storage, go = Updater(self.training, position), Storage(layout, layout), Placeholder("", (), bool)
        if looked_up is None:
            writes = updater.update(name, weight, master, grad, dims, storage, None, go)
            summing = (mesh[0] - 1) * self._seconds(mesh, [grad + part])
            return self._seconds(mesh, writes) + self._seconds(mesh, [square(grad).sum()]) + summing
        parts = [Rows(Placeholder("", (n,), np.int64), Placeholder("", (n, share.matrix[1]), dtype)) for n in looked_up]
        rows = coalesced(parts, share.rows)
        squares = square(rows.values).sum()
        return self._seconds(mesh, [squares, *updater.update(name, weight, master, rows, dims, storage, None, go)])

    def looked_up(self, table: Value, mesh: Mesh) -> tuple[int, ...]:
        """How many rows a row-sparse table's gradient gets from each look-up in each micro-batch."""
        batch, counts = self.sites.timing(mesh).batch, []
        for site, index in self.sites.readers[table]:
            if site.operands[index].needs_gradient:
                indices = site.node.inputs[1]
                layout = (self.sites.factor_number(indices, batch), *[REPLICATED] * (len(mesh) - 1))
                positions = (Position.of_rank(mesh, 0, micro_batch) for micro_batch in range(mesh[0]))
                counts += [x.elements(self.sites.factoring.sizes(indices), layout) for x in positions]
        return tuple(counts)

    def moves(
        self, value: Value, itemsize: int, mesh: Mesh, sources: Iterable[Layout], targets: Iterable[Layout]
    ) -> np.ndarray:
        """The seconds to redistribute a tensor, from each source (rows) to each target (columns)."""
        sizes, position = self.sites.factoring.sizes(value), Position.fullest(mesh)
        known = self._moves.setdefault((sizes, itemsize, mesh), {})
        (rows, by_row), (columns, by_column) = _distinct(sources), _distinct(targets)
        table = np.empty((len(rows), len(columns)))
        for i, source in enumerate(rows):
            for j, target in enumerate(columns):
                if (source, target) not in known:
                    known[source, target] = redistribution_seconds(
                        self.cluster, position, sizes, itemsize, source, target
                    )
                table[i, j] = known[source, target]
        return table[by_row][:, by_column]


def _distinct(layouts: Iterable[Layout]) -> tuple[list[Layout], list[int]]:
    numbers: dict[Layout, int] = {}
    order = [numbers.setdefault(layout, len(numbers)) for layout in layouts]
    return list(numbers), order
