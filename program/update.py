"""The optimizer's part of a step, on each rank's share of the state."""

import copy
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardwright.graph.ir import Constant, Placeholder, Value
from shardwright.graph.ops.collective import all_reduce
from shardwright.graph.ops.lookup import embedding
from shardwright.graph.ops.pointwise import cast, convert, where
from shardwright.graph.ops.sparse import put_rows
from shardwright.graph.ops.update_rules import WeightShard
from shardwright.graph.optim.base import Optimizer, Options
from shardwright.graph.place import Place
from shardwright.program.ops import exchange, overwrite, redistribute
from shardwright.program.rows import Rows
from shardwright.program.sharding import Storage
from shardwright.strategies.layout import REPLICATED, Layout, Position, Sizes, axes_of
from shardwright.strategies.redistribute import Transfer, steps

GRADIENT = "gradient"


@dataclass(frozen=True)
class Training:
    optimizer: Optimizer
    groups: Mapping[str, int]
    """The optimizer's group for each trainable weight, by name."""
    clip_norm: float | None = None
    cohorts: Mapping[str, int] | None = None
    """Weights of one cohort are in one group and have had as many updates. By default each group is one."""
    keeps_gradients: bool = False
    """The step ends with the gradients, in state of the kind `GRADIENT`. `build_update` makes the rest."""
    accumulates: bool = False
    """It adds them to what that state holds."""
    pauses: bool = False
    """Its forward pass is an entry point of its own, which gives the results. That takes one micro-batch and stage."""

    @property
    def form(self) -> Hashable:
        """All that shapes the program, but for the cohorts."""
        structures = tuple(self.optimizer._structure(self.optimizer._options(x, 0)) for x in set(self.groups.values()))
        return tuple(self.groups.items()), structures, self.keeps_gradients, self.accumulates, self.pauses

    def cohort(self, name: str) -> int:
        return (self.groups if self.cohorts is None else self.cohorts)[name]

    def options(self, name: str) -> Options:
        return self.optimizer._options(self.groups[name], 0)

    def slots(self, name: str) -> tuple[str, ...]:
        return self.optimizer._slots(self.options(name))

    def built_in(self, group: int) -> dict[str, Any]:
        options = self.optimizer._options(group, 0)
        return {name: options[name] for name in self.optimizer._built_in}

    def is_pointwise(self, name: str) -> bool:
        return self.optimizer._is_pointwise(self.options(name))

    def skips_rows(self, name: str) -> bool:
        return self.optimizer._skips_rows(self.options(name))

    def goes_by_rows(self, name: str) -> bool:
        """Whether any of a weight's rows can be updated apart from the others."""
        return self.is_pointwise(name) or self.skips_rows(name)


class Scalar(NamedTuple):
    """A number that the host writes before each step."""

    cohort: int
    name: str
    dtype: str


class RankShard(WeightShard):
    """A rank's shard of a weight whose dimensions have these factors. Its tensors have a dimension per factor."""

    def __init__(self, dims: Sequence[Sizes], layout: Layout, position: Position) -> None:
        super().__init__(tuple(map(math.prod, dims)))
        self.sizes = tuple(size for dim in dims for size in dim)
        self._layout, self.position, self._row_factors = layout, position, len(dims[0]) if dims else 0
        self._row_axes, self.local_shape = self._row_factors, position.shape(self.sizes, layout)

    @property
    def matrix(self) -> tuple[int, int]:
        """How many rows are here, and how many elements of each."""
        return math.prod(self.local_shape[: self._row_factors]), math.prod(self.local_shape[self._row_factors :])

    @property
    def rows(self) -> Place:
        box = self.position.box(self.sizes, self._layout)
        return Place.of_box(self.sizes[: self._row_factors], box[: self._row_factors])

    @property
    def columns(self) -> Place:
        box = self.position.box(self.sizes, self._layout)
        return Place.of_box(self.sizes[self._row_factors :], box[self._row_factors :])

    @property
    def is_first_copy(self) -> bool:
        return self.position.is_first(axes_of(self._layout, REPLICATED))

    def for_matrices(self) -> "RankShard":
        """For tensors that are matrices of some of its rows."""
        twin = copy.copy(self)
        twin._row_axes = 1
        return twin

    def _axes_from(self, factor: int) -> tuple[int, ...]:
        return tuple(axis for axis, found in enumerate(self._layout) if found >= factor)

    def total(self, sums: Value) -> Value:
        return all_reduce(sums, self._axes_from(0))

    def row_totals(self, x: Value) -> Value:
        columns = tuple(range(self._row_axes, x.ndim))
        return all_reduce(x.sum(columns, True) if columns else x, self._axes_from(self._row_factors))

    def whole(self, x: Value) -> Value:
        whole = (REPLICATED,) * len(self._layout)
        return redistribute(x, self.sizes, self._layout, whole, self.position).reshape(self.shape)

    def part(self, whole: Value) -> Value:
        return redistribute(whole, self.sizes, (REPLICATED,) * len(self._layout), self._layout, self.position)


class Updater:
    """Emits the update of the weight of this name. It adds the placeholders that it reads to `scalars`."""

    def __init__(self, training: Training, name: str, scalars: dict[Scalar, Placeholder]) -> None:
        self.training, self.name, self.scalars = training, name, scalars

    def update(
        self,
        weight: Value,
        state: Mapping[str, Value],
        grad: Value | Rows,
        share: RankShard,
        storage: Storage,
        scale: Value | None,
        go: Value,
    ) -> Sequence[Value]:
        """Update this rank's shard of a weight if `go` holds, then fetch the other ranks' shards.

        `state` has the optimizer's slots, and for a half-precision weight its float32 "master".
        """
        name, own = self.name, redistribute(weight, share.sizes, storage.weight, storage.state, share.position)
        master = state.get("master", own)
        share.multiplies_in = own.dtype if own.dtype.name == "bfloat16" else None  # float16 has too little range
        old = [master, *(state[slot] for slot in self.training.slots(name))]
        if isinstance(grad, Rows):
            if master is own and storage.weight == storage.state and self.training.goes_by_rows(name):
                return self._update_rows(name, old, Rows(grad.indices, _scaled(grad.values, scale)), share, go)
            grad = grad.dense(own.shape, share.matrix[0])
        new = self._next(name, old, _scaled(grad, scale), share)
        writes = [overwrite(target, value, go) for target, value in zip(old, new, strict=True)]
        if master is not own:
            writes.insert(0, overwrite(own, convert(new[0], own.dtype), go))
        for step in steps(storage.state, storage.weight):
            writes.append(exchange(writes[0], Transfer(step, share.sizes, share.position), into=weight))
        return writes

    def _update_rows(self, name: str, old: Sequence[Value], grad: Rows, share: RankShard, go: Value) -> list[Value]:
        """If rows with no gradient move, all take that move; then the others are put over theirs."""
        tables, share = [x.reshape(share.matrix) for x in old], share.for_matrices()
        rows = self._next(name, [embedding(table, grad.indices) for table in tables], grad.values, share)
        if not self.training.skips_rows(name):
            idle = self._next(name, tables, Constant(0, tables[0].dtype), share)
            tables = [overwrite(table, value, go) for table, value in zip(tables, idle, strict=True)]
        indices = where(go, grad.indices, -1)
        return [put_rows(table, indices, values) for table, values in zip(tables, rows, strict=True)]

    def _next(self, name: str, old: Sequence[Value], grad: Value, share: WeightShard) -> Sequence[Value]:
        """The new weight and state, from the old ones."""
        optimizer, options = self.training.optimizer, self.training.options(name)
        keys = [Scalar(self.training.cohort(name), key, str(old[0].dtype)) for key in optimizer._scalars(options, 0)]
        scalars = {key.name: self.scalars.setdefault(key, Placeholder(key.name, (), key.dtype)) for key in keys}
        return optimizer._update(old[0], grad, old[1:], scalars, options, share)


def _scaled(grad: Value, scale: Value | None) -> Value:
    return grad if scale is None else grad * cast(scale, grad.dtype)
