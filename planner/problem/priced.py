"""What a space's options cost on one mesh, each alone."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from shardwright.costmodel.grid import LayoutGrid, mask_of
from shardwright.planner.problem.space import Space
from shardwright.planner.problem.terms import (
    End,
    Field,
    TensorSize,
)
from shardwright.strategies.layout import REPLICATED, Sizes

_REFILLING = 0.01
"""The share of its weights that a rank copies in for each generated token, if training changes them between sequences.
So a rank stores no more of a weight than it reads."""


class Priced:
    def __init__(self, space: Space, grid: LayoutGrid) -> None:
        self.space, self.grid, self.folding, self.graph = space, grid, space.folding, space.folding.graph
        self.memo: dict[Hashable, Any] = {}

    def timed(self, batch: int) -> int:
        return batch if self.grid.mesh[0] > 1 else REPLICATED

    def _op(self, variable: int) -> np.ndarray:
        shardable, prices = self.folding.variables[variable].owner, self.folding.prices
        if (key := (self.graph.kinds[shardable], id(self.space.options[variable]))) not in self.memo:
            timed = self.timed(self.graph.factor_number(shardable.node, self.graph.batch))
            patterns, masks = self.space.patterns(variable, len(shardable.factors.sizes)), self.space.joined(variable)
            found, is_plain = np.zeros((len(patterns), 3)), masks == 0
            if is_plain.any():
                found[is_plain, :2] = prices.shardable(shardable).seconds(self.grid, timed, patterns[is_plain])
            if not is_plain.all():
                found[~is_plain] = prices.joint(shardable).costs(
                    self.grid, timed, patterns[~is_plain], masks[~is_plain]
                )
            self.memo[key] = found
        return self.memo[key]

    def compute(self, variable: int) -> np.ndarray:
        """By option: one micro-batch's seconds, and those of its forward pass alone."""
        seconds = self._op(variable)[:, :2]
        runs_twice = self.folding.variables[variable].owner in self.graph.timing(self.grid.mesh).first_pass
        return seconds @ np.array([[1, 0], [1, 1]]) if runs_twice else seconds

    def kept_within(self, variable: int) -> np.ndarray:
        """By option: the bytes that an op with a joint cut saves, beyond its operands and outputs."""
        return self._op(variable)[:, 2]

    def deferred(self, variable: int) -> np.ndarray:
        """By option of a parameter. See `space.py`."""
        return self.space.options[variable][:, -1] * (self.grid.mesh[0] > 1)

    def kept(self, variable: int) -> np.ndarray:
        return self.space.options[variable][:, -1] * (self.grid.mesh[0] == 1)

    def spare(self, variable: int) -> np.ndarray:
        """By option: the compute that runs beside a fetch of an op's weights, and that beside their gradients' sum.

        The backward pass fetches too, so the second is what it takes beyond a forward pass.
        """
        return np.maximum(self._op(variable)[:, :2] @ np.array([[0, 1], [1, -2]]), 0)

    def nbytes(self, tensor: TensorSize, end: End) -> np.ndarray:
        patterns = self.space.patterns(end, len(tensor.sizes))
        if (key := (tensor, id(patterns))) not in self.memo:
            self.memo[key] = self.grid.elements(tensor.sizes, self.timed(tensor.batch), patterns) * tensor.itemsize
        return self.memo[key]

    def shrinks(self, sizes: Sizes, timed: int, of: End | int) -> np.ndarray:
        patterns = self.space.patterns(of, len(sizes))
        if (key := (sizes, timed, id(patterns))) not in self.memo:
            self.memo[key] = self.grid.shrinks(sizes, timed, patterns)
        return self.memo[key]

    def passing(self, variable: int) -> np.ndarray:
        """The bytes that an op or a shared layout holds only while it runs."""
        (role, owner), stored = self.folding.variables[variable], self.graph.precision.stored
        ends = [(owner, End(variable, "shared"))] if role == "shared" else []
        if role == "op":
            ends += [(x.root, End(variable, "input", i)) for i, x in enumerate(owner.operands)]
            ends += [(x, End(variable, "output", i)) for i, x in enumerate(owner.node.outputs)]
        found = (self.nbytes(self.folding.tensor(x, stored(x)), end) for x, end in ends)
        return sum(found, np.zeros(len(self.space.options[variable])))

    def store(self, variable: int) -> np.ndarray:
        """By field and option. A deferred gradient is left to `Reduce`, as its size depends on its readers."""
        parameter, prices, graph = self.folding.variables[variable].owner, self.folding.prices, self.graph
        if ("store", variable) in self.memo:
            return self.memo["store", variable]
        weight, state, options = End(variable, "weight"), End(variable, "state"), self.space.options[variable]
        stored = self.folding.tensor(parameter, graph.precision.stored(parameter))
        found = self.memo["store", variable] = np.zeros((len(Field), len(options)))
        found[Field.STATE] = self.nbytes(stored, weight)
        if self.folding.caches:
            found[Field.ONCE] = _REFILLING * found[Field.STATE] / prices.cluster.bandwidth
        if parameter in graph.trained:
            states, elements = self.space.layouts(state), self.nbytes(stored, state) / stored.itemsize
            fetching = self.grid.route(mask_of(states != self.space.layouts(weight)))
            found[Field.ONCE] = prices.update(parameter, self.grid, states)
            found[Field.ONCE] += fetching.collective(found[Field.STATE] - elements * stored.itemsize)
            gradient = elements * (1 - self.deferred(variable))
            if parameter in graph.row_sparse:
                extents = self.grid.extents(stored.sizes, REPLICATED, self.space.patterns(state, len(stored.sizes)))
                gradient = graph.rows_looked_up(parameter) * extents[:, len(graph.dims(parameter)[0]) :].prod(1)
            elif self.grid.mesh[0] > 1:
                found[Field.EACH] = prices.accumulation(parameter, elements) * (1 - self.deferred(variable))
            found[Field.STATE] += (prices.copies_on_device(parameter) * elements + gradient) * parameter.dtype.itemsize
        return found
