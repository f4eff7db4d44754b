"""Cheap bounds on a mesh's cost, from each op taken alone. They rule out most meshes, and most options on the rest.

An op pays for its own compute. If it leaves a partial sum that stays in its block, a reduce-scatter must follow, and
a gather in the other pass. If it leaves a weight's gradient partial, that must be reduced and the weight gathered, at
least once in a step.
"""

from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from shardwright.costmodel.communication import exposed
from shardwright.costmodel.grid import LayoutGrid
from shardwright.graph.ir import Value
from shardwright.planner.problem.folding import Folding
from shardwright.planner.problem.priced import Priced
from shardwright.planner.problem.roles import weight_factors
from shardwright.planner.problem.terms import End, ParameterTerm, TensorSize
from shardwright.strategies.layout import REPLICATED
from shardwright.strategies.op_graph import ShardableOp


class _Sum(NamedTuple):
    tensor: TensorSize
    end: End
    share: float
    """How many reduce-scatters' time it takes at least. Several readers may add their parts first."""
    parameter: Value | None


class LowerBound(NamedTuple):
    """Bounds for each family: on its seconds in a step with no bubble, and on those in one more turn."""

    total: np.ndarray
    each: np.ndarray

    def at_least(self, by_count: Mapping[int, "LowerBound"], count: int) -> "LowerBound":
        """With so many micro-batches, given the same mesh's lower bounds with other numbers."""
        total, each = self
        for fewer in (x for x in by_count if count % x == 0):
            total, each = (
                np.maximum(total, by_count[fewer].total),
                np.maximum(each, by_count[fewer].each * fewer / count),
            )
        return LowerBound(total, each)


class LowerBounds:
    """What holds on any mesh. Its arrays are by family."""

    def __init__(self, folding: Folding) -> None:
        self.folding, graph, prices = folding, folding.graph, folding.prices
        one = LayoutGrid(prices.cluster, (1, 1))
        self.alone: dict[int, float] = {}
        """Each op's seconds on one device."""
        self.sums: dict[int, list[_Sum]] = {}
        in_matmuls = everywhere = 0.0
        instances = np.bincount([folding.units[unit].family for unit in folding.unit_of_block])
        for block in {unit: block for block, unit in enumerate(folding.unit_of_block)}.values():
            for shardable in graph.ops[folding.spans[block].start : folding.spans[block].stop]:
                found, variable = list(self._sums(shardable, block)), folding.of_op[shardable]
                self.sums[variable] = [x for x in self.sums.get(variable, found) if x[:3] in [y[:3] for y in found]]
        for count, own in zip(instances.tolist(), folding.families, strict=False):
            for variable in own.ops:
                shardable = folding.variables[variable].owner
                whole = np.zeros((1, len(shardable.factors.sizes)), int)
                seconds = self.alone[variable] = float(
                    prices.shardable(shardable).seconds(one, REPLICATED, whole)[0, 0]
                )
                learns = any(x.needs_gradient and x.root in graph.weights for x in shardable.operands)
                in_matmuls += (
                    count * seconds * bool(learns and shardable.node.op.multiplies and weight_factors(graph, shardable))
                )
                everywhere += count * seconds
        firsts: dict[Hashable, int] = {}
        self._first_alike = {x: firsts.setdefault(self._likeness(x), x) for x in self.alone}
        self.weights_share = in_matmuls / (everywhere or 1) / 3
        """Of a pass's time, for the weights' gradients: one of each layer's three matmuls."""
        self.compute = np.array([sum(self.alone[x] for x in family.ops) for family in folding.families])
        self.update, self.state = np.zeros((2, len(folding.families)))
        for family, core in enumerate(folding.cores):
            for term in (folding.terms[number][1] for number, count in core.items() if count):
                if isinstance(term, ParameterTerm):
                    parameter = folding.variables[term.storage].owner
                    dense = parameter in graph.trained and parameter not in graph.row_sparse
                    copies = (prices.copies_on_device(parameter) + dense) * parameter.dtype.itemsize
                    self.state[family] += parameter.size * (graph.precision.stored(parameter).itemsize + copies)
                    self.update[family] += prices.update(parameter, one, np.full((1, 1), REPLICATED))[0] if dense else 0
        order = {
            x: -count * self.alone[x] for count, own in zip(instances, folding.families, strict=False) for x in own.ops
        }
        self.by_weight = [(family, x) for family, own in enumerate(folding.families) for x in own.ops]
        """Families and ops, those that take the most time first."""
        self.by_weight.sort(key=lambda pair: order[pair[1]])
        so_far = np.cumsum([1e-30 - order[variable] for _, variable in self.by_weight])
        self.shares = (so_far / so_far[-1:]).tolist()
        """Of the model's time, in each of those and the ones before it."""

    def _likeness(self, variable: int) -> Hashable:
        """All that `of_op` reads of an op, apart from its options."""
        graph, shardable = self.folding.graph, self.folding.variables[variable].owner
        sums = [(x.tensor, x.end[1:], x.share, x.parameter is None) for x in self.sums[variable]]
        weights = [
            (x.shape, x.dtype, graph.precision.stored(x), self.folding.cover(shardable, x))
            for *_, x in self.sums[variable]
            if x is not None
        ]
        is_first = graph.can_micro_batch and shardable in graph.timing((2,)).first_pass
        return (
            graph.kinds[shardable],
            is_first,
            *sums,
            *weights,
            *((x.factors, x.added_once) for x in shardable.operands),
        )

    def ideal(self, ranks: int, micro_batches: int) -> LowerBound:
        return LowerBound((self.compute + self.update) / ranks, self.compute / ranks / micro_batches)

    def raise_by(
        self, lower_bound: LowerBound, priced: Priced, family: int, variable: int, offered: np.ndarray
    ) -> np.ndarray:
        """Put an op's best in place of its ideal share, and give each option's excess over that."""
        (total, each), ideal = self.of_op(priced, variable), self.alone[variable] / priced.grid.parts[-1]
        total = np.where(offered, total, np.inf)
        least = total.min()
        lower_bound.total[family] += least - ideal
        lower_bound.each[family] += each[offered].min() - ideal / priced.grid.mesh[0]
        return total - least

    def _sums(self, shardable: ShardableOp, block: int) -> Iterator[_Sum]:
        folding, graph, variable = self.folding, self.folding.graph, self.folding.of_op[shardable]
        for output, root in enumerate(shardable.node.outputs):
            if root in graph.readers and folding.block_of(graph.readers[root][0][0]) == block:
                tensor, end = folding.tensor(root, graph.precision.stored(root)), End(variable, "output", output)
                yield _Sum(tensor, end, 1 + graph.gets_gradient_from(root, 0), None)
        for index, (root, *_, needs_gradient) in enumerate(shardable.operands):
            if needs_gradient:
                tensor, end = (
                    folding.tensor(root, graph.precision.gradient(root)),
                    End(variable, "input gradient", index),
                )
                if root in graph.makers and folding.block_of(graph.makers[root][0]) == block:
                    yield _Sum(tensor, end, 2 / len(graph.readers[root]), None)
                elif root in graph.weights and len(graph.readers[root]) == 1 and root not in graph.row_sparse:
                    yield _Sum(folding.tensor(root, graph.precision.reduced(root)), end, 1, root)

    def of_op(self, priced: Priced, variable: int) -> tuple[np.ndarray, np.ndarray]:
        """For each option: a bound on its seconds in a step with no bubble, and one on those in one more turn."""
        key = ("bound", self._first_alike[variable], id(priced.space.options[variable]))
        if key not in priced.memo:
            priced.memo[key] = self._of_op(priced, variable)
        return priced.memo[key]

    def _of_op(self, priced: Priced, variable: int) -> tuple[np.ndarray, np.ndarray]:
        grid, count = priced.grid, priced.grid.mesh[0]
        each = priced.compute(variable)[:, 0]
        total = count * each
        for tensor, end, share, parameter in self.sums[variable]:
            partial, replicated = priced.space.masks(end)
            if parameter is None and not partial.any():
                continue
            nbytes, members = priced.nbytes(tensor, end), grid.parts[partial]
            reducing = share * nbytes / grid.parts[replicated] * (1 - 1 / members) * grid.routes.least_per_byte[partial]
            if parameter is None:
                each, total = each + reducing, total + count * reducing
            else:
                prices, owner = self.folding.prices, self.folding.variables[variable].owner
                fetching = reducing * self.folding.graph.precision.stored(parameter).itemsize / tensor.itemsize
                if cover := self.folding.cover(owner, parameter):
                    spare = cover * priced.spare(variable)
                    fetching = np.minimum(fetching, count * exposed(fetching, spare[:, 0]))
                    reducing = exposed(reducing, spare[:, 1])
                adding = prices.deferral(parameter, nbytes / tensor.itemsize)
                at_once = reducing + (count > 1) * prices.accumulation(
                    parameter, np.array(parameter.size / grid.parts[-1])
                )
                each = each + np.minimum(adding, at_once)
                total = total + np.minimum(count * adding + reducing, count * at_once) + fetching
        return total, each
