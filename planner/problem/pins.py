"""The user's pins, as demands on the strategies of the ops that read the pinned tensors."""

import math
from collections.abc import Hashable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from shardwright.common.errors import ShardwrightError, suggest
from shardwright.graph.ir import Value
from shardwright.graph.registry import frozen
from shardwright.strategies.factors import FactorMap
from shardwright.strategies.op_graph import ShardableOp
from shardwright.strategies.shardable import ShardableGraph


class _Demand(NamedTuple):
    """An op must cut some of its factors, which make up one pinned dimension, so many ways."""

    glob: str
    name: str
    dimension: int
    factors: tuple[int, ...]
    parts: int
    operand: int


class Pins:
    def __init__(self, graph: ShardableGraph, shard: Mapping[str, Any] | None, ranks: int) -> None:
        self.graph, self.ranks = graph, ranks
        self._demands: dict[ShardableOp, list[_Demand]] = {}
        if shard is not None and not isinstance(shard, Mapping):
            raise ShardwrightError('shard must map globs to shards per dimension, as in {"*.up.weight": (2, 1)}.')
        named: dict[str, Value] = {name: weight.value for weight in graph.model.weights for name in weight.names}
        named |= graph.model.inputs
        for glob, cuts in (shard or {}).items():
            matched = [name for name in named if fnmatchcase(name, str(glob))]
            if not matched:
                raise ShardwrightError(f'the pin "{glob}" matches no parameter or input. {suggest(str(glob), named)}')
            for name in matched:
                self._pin(glob, name, named[name], frozen(cuts))

    def __bool__(self) -> bool:
        return bool(self._demands)

    def _pin(self, glob: str, name: str, value: Value, cuts: Any) -> None:
        start = f'the pin "{glob}": {cuts} is impossible for {name}, of shape {value.shape}:'
        if not (isinstance(cuts, tuple) and len(cuts) == value.ndim):
            raise ShardwrightError(f"{start} give one number for each of its {value.ndim} dimensions.")
        if not all(isinstance(parts, int) and parts >= 1 for parts in cuts):
            raise ShardwrightError(f"{start} each number of shards must be a whole number from 1 up.")
        if self.ranks % math.prod(cuts):
            raise ShardwrightError(
                f"{start} it makes {math.prod(cuts)} shards, and there are {self.ranks} ranks. "
                f"Use a number of shards that divides {self.ranks}."
            )
        dim_of, reached = self.graph.factoring.dim_of(value), set()
        for shardable, operand, factors in self._readers(value):
            for dimension, parts in enumerate(cuts):
                own = tuple(f for f, d in zip(factors, dim_of, strict=True) if d == dimension and f is not None)
                if own:
                    reached.add(dimension)
                    self._demands.setdefault(shardable, []).append(_Demand(glob, name, dimension, own, parts, operand))
        for dimension, parts in enumerate(cuts):
            if parts > 1 and value.shape[dimension] > 1 and dimension not in reached:
                raise ShardwrightError(f"{start} no op computes on shards of dimension {dimension}. Use 1 there.")

    def _readers(self, value: Value) -> list[tuple[ShardableOp, int, FactorMap]]:
        """The ops that read a tensor, with its factors among theirs. An input is traced through free ops."""
        found: dict[Value, FactorMap] = {value: tuple(range(len(self.graph.factoring.sizes(value))))}
        for node in self.graph.model.nodes if self.graph.is_parameter_independent(value) else ():
            position = next((i for i, x in enumerate(node.inputs) if x in found), None)
            if position is not None and all(map(self.graph.is_parameter_independent, node.inputs)):
                factors = self.graph.factoring.op(node)
                own = _through(found[node.inputs[position]], factors.inputs[position])
                for output, mapped in zip(node.outputs, factors.outputs, strict=True):
                    found[output] = tuple(mapped.index(f) if f is not None and f in mapped else None for f in own)
        return [
            (shardable, index, _through(found[operand.root], operand.factors))
            for shardable in self.graph.ops
            for index, operand in enumerate(shardable.operands)
            if operand.root in found and not shardable.is_result
        ]

    def marks(self) -> dict[ShardableOp, Hashable]:
        """Blocks can share their strategies only if these are the same."""
        return {shardable: tuple((x.factors, x.parts) for x in demands) for shardable, demands in self._demands.items()}

    def allowed(self, shardable: ShardableOp, options: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
        """Which of some assignments, over axes of these lengths, meet the demands."""
        allowed = np.ones(len(options), bool)
        for demand in self._demands.get(shardable, ()):
            seen = shardable.factors.seen_by(shardable.entries, demand.operand)
            cutting = [entry for entry, f in zip(shardable.entries, seen, strict=True) if f in demand.factors]
            allowed &= np.where(np.isin(options, cutting), lengths, 1).prod(1) == demand.parts
        return allowed

    def refusal(self, shardable: ShardableOp, plan: str | None) -> ShardwrightError:
        demands = self._demands[shardable]
        for demand in demands:
            if demand.parts > 1 and set(demand.factors).isdisjoint(shardable.splittable):
                return ShardwrightError(
                    f'{shardable.node}: the pin "{demand.glob}" cuts dimension {demand.dimension} of {demand.name}, '
                    "which this op needs whole. Use 1 there, or remove the pin."
                )
        asked = "; ".join(f'"{d.glob}" cuts dimension {d.dimension} of {d.name} {d.parts} ways' for d in demands)
        setting = f'under the plan "{plan}"' if plan else "on a mesh of up to three axes"
        return ShardwrightError(
            f"{shardable.node}: no strategy for {self.ranks} ranks {setting} meets the pins: {asked}. "
            "Make them agree, or remove one."
        )


def _through(factors: FactorMap, mapped: FactorMap) -> FactorMap:
    return tuple(None if f is None else mapped[f] for f in factors)
