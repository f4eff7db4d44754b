"""The optimizer's part of a step, on each rank's share of the state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardwright.graph.ir import Placeholder, State, Value
from shardwright.graph.ops.pointwise import cast, convert
from shardwright.graph.optim import Optimizer
from shardwright.program.ops import exchange, overwrite, redistribute
from shardwright.program.sharding import Storage
from shardwright.strategies.layout import Position, Sizes
from shardwright.strategies.redistribute import Transfer, steps


@dataclass(frozen=True)
class Training:
    optimizer: Optimizer
    groups: Mapping[str, int]
    """The optimizer's group for each trainable weight, by name."""
    clip_norm: float | None = None

    def slots(self, name: str) -> tuple[str, ...]:
        return self.optimizer._slots(self.optimizer._options(self.groups[name], 0))


class Scalar(NamedTuple):
    """A number that the host writes before each step."""

    group: int
    name: str
    dtype: str


class Updater:
    """Emits updates, and keeps the placeholders that they read."""

    def __init__(self, training: Training, position: Position) -> None:
        self.training, self.position = training, position
        self.scalars: dict[Scalar, Placeholder] = {}

    def update(
        self,
        name: str,
        weight: Value,
        master: Value | None,
        grad: Value,
        sizes: Sizes,
        storage: Storage,
        scale: Value | None,
        go: Value,
    ) -> Sequence[Value]:
        """Update this rank's share of a weight if `go` holds, then fetch the other ranks' shares.

        A narrow weight has a `master`, which is that share in float32.
        """
        share = redistribute(weight, sizes, storage.weight, storage.state, self.position)
        master = share if master is None else master
        state = [State(f"{slot}:{name}", share.shape, master.dtype) for slot in self.training.slots(name)]
        grad = grad if scale is None else grad * cast(scale, grad.dtype)
        scalars = self._scalars(self.training.groups[name], str(master.dtype))
        new = self.training.optimizer._update(master, grad, state, scalars)
        writes = [overwrite(old, value, go) for old, value in zip([master, *state], new, strict=True)]
        if master is not share:
            writes.insert(0, overwrite(share, convert(new[0], share.dtype), go))
        for step in steps(storage.state, storage.weight):
            writes.append(exchange(writes[0], Transfer(step, sizes, self.position), into=weight))
        return writes

    def _scalars(self, group: int, dtype: str) -> dict[str, Value]:
        optimizer = self.training.optimizer
        keys = [Scalar(group, name, dtype) for name in optimizer._scalars(optimizer._options(group, 0), 0)]
        return {key.name: self.scalars.setdefault(key, Placeholder(key.name, (), dtype)) for key in keys}
