"""Every variable's options on meshes of one kind, and the layouts that they give, as arrays.

An option is a row with a column for each axis of space: an op's assignment, or a shared layout's layout. A parameter's
has the weight's layout, the state's, and a flag for communicating only once in a step. With micro-batches that defers
the gradient, and without them it keeps the gathered weight. None of this depends on the axes' lengths.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from shardwright.costmodel.grid import mask_of, op_patterns, patterns_of
from shardwright.costmodel.moves import Moves
from shardwright.planner.problem.folding import Folding
from shardwright.planner.problem.terms import LEVELS, End
from shardwright.program.sharding import Storage
from shardwright.strategies.layout import PARTIAL, REPLICATED, Mesh


@lru_cache(maxsize=1 << 9)
def _moves(sources: bytes, targets: bytes, axes: int, factors: int) -> Moves:
    rows, columns = (np.frombuffer(x, np.int64).reshape(-1, axes) for x in (sources, targets))
    return Moves(rows, columns, factors)


class Space:
    def __init__(self, folding: Folding, axes: int, options: Sequence[np.ndarray]) -> None:
        self.folding, self.axes, self.options = folding, axes, options
        self._cache: dict[Hashable, Any] = {}

    def layouts(self, end: End) -> np.ndarray:
        if end not in self._cache:
            self._cache[end] = np.ascontiguousarray(self._layouts(end), np.int64)
        return self._cache[end]

    def _layouts(self, end: End) -> np.ndarray:
        (variable, side, index), graph = end, self.folding.graph
        options, shardable = self.options[variable], self.folding.variables[index if side == "rows" else variable].owner
        if side in ("shared", "shared gradient"):
            return np.maximum(options, REPLICATED) if side == "shared" else options
        if side in ("weight", "state"):
            return options[:, : self.axes] if side == "weight" else options[:, self.axes : -1]
        # Each axis is mapped alone, so one layout with an axis for every factor, and one for none, is the whole table.
        if side == "rows":
            every = (REPLICATED, *range(len(shardable.factors.inputs[0])), REPLICATED)
            return np.array(graph.rows_layout(shardable, every, (1,))[1:])[options[:, self.axes : -1]]
        every = (REPLICATED, *range(len(shardable.factors.sizes) + len(shardable.factors.joints)), REPLICATED)
        mapped = {"input": shardable.input_layout, "input gradient": shardable.gradient_layout}.get(
            side, shardable.factors.output_layout
        )
        found = np.array(mapped(index, every)[1:])[options]
        return np.where(found == PARTIAL, REPLICATED, found) if side == "output gradient" else found

    def patterns(self, of: End | int, factors: int) -> np.ndarray:
        """Of a tensor's layouts, or of an op's assignments."""
        if (of, factors) not in self._cache:
            if isinstance(of, End):
                found = patterns_of(self.layouts(of), factors)
            else:
                found = op_patterns(self.folding.variables[of].owner.factors, self.options[of])
            self._cache[of, factors] = self._cache.setdefault(
                (found.shape, found.tobytes()), found
            )  # equal ones are one
        return self._cache[of, factors]

    def joined(self, variable: int) -> np.ndarray:
        """For each of an op's options, the mask of the axes with a joint cut."""
        if ("joined", variable) not in self._cache:
            count = len(self.folding.variables[variable].owner.factors.sizes)
            self._cache["joined", variable] = mask_of(self.options[variable] >= count)
        return self._cache["joined", variable]

    def masks(self, end: End) -> tuple[np.ndarray, np.ndarray]:
        """The axes along which a tensor is partial, and those along which it is replicated."""
        if ("masks", end) not in self._cache:
            self._cache["masks", end] = tuple(mask_of(self.layouts(end) == x) for x in (PARTIAL, REPLICATED))
        return self._cache["masks", end]

    def moves(self, source: End, target: End, factors: int) -> Moves:
        if (source, target) not in self._cache:
            self._cache[source, target] = _moves(
                self.layouts(source).tobytes(), self.layouts(target).tobytes(), self.axes, factors
            )
        return self._cache[source, target]

    def choice(self, variable: int, option: int, mesh: Mesh) -> Any:
        """An option as a sharding has it."""
        (role, owner), row, graph = (
            self.folding.variables[variable],
            self.options[variable][option].tolist(),
            self.folding.graph,
        )
        if role == "recompute":
            return LEVELS[row[0]]
        if role == "storage":
            flags = (bool(row[-1]), False) if mesh[0] > 1 else (False, bool(row[-1]))
            return Storage((REPLICATED, *row[: self.axes]), (REPLICATED, *row[self.axes : -1]), *flags)
        return (graph.factor_number(owner.node if role == "op" else owner, graph.timing(mesh).batch), *row)
