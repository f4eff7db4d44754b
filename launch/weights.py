"""Move weights between a model and the ranks' slices."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardwright.graph.errors import warn
from shardwright.graph.floats import is_narrow, widen
from shardwright.graph.ir import Constant, Value
from shardwright.graph.parameter import Parameter, initial_key
from shardwright.launch.batches import checksum
from shardwright.program.instructions import Access
from shardwright.program.sharding import Sharding
from shardwright.runtime.executor import Executor, bind_transfer
from shardwright.runtime.world import World
from shardwright.strategies.layout import REPLICATED, Layout, Position, Sizes
from shardwright.strategies.redistribute import Transfer, steps
from shardwright.strategies.sites import Sites


class Held(NamedTuple):
    """A rank's slice of a weight, or of its float32 master. It refers to nothing of the user's module."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    sizes: Sizes
    layout: Layout
    access: Access
    position: Position
    read: Callable[[], np.ndarray]

    @property
    def is_rounded(self) -> bool:
        """A weight that is not trained has no master."""
        return is_narrow(self.access.buffer.dtype)

    def whole(self, world: World) -> np.ndarray:
        """Every rank must ask."""
        array, position = widen(self.read()), self.position
        out = np.empty(self.sizes, array.dtype)
        moves = steps(self.layout, (REPLICATED,) * len(self.layout))
        if moves:
            (gather,) = moves
            bind_transfer(world, Transfer(gather, self.sizes, position), array, out)()
        else:
            out[...] = array
        return out.reshape(self.shape)


def differing(sites: Sites, world: World, parameters: bool = True) -> set[Value]:
    """The parameters and constants whose values differ between ranks, as unseeded modules' do."""
    if world.size == 1:
        return set()
    constants = (x for node in sites.model.nodes for x in node.inputs if isinstance(x, Constant))
    leaves = [weight.value for weight in sites.model.weights if parameters] + list(dict.fromkeys(constants))
    own = [0 if leaf.data is None else checksum([leaf.data]) for leaf in leaves]
    world.agree("parallelize")
    found = {leaf for leaf, *sums in zip(leaves, *world.gather(own), strict=True) if len(set(sums)) > 1}
    if found:
        warn(
            "the ranks built different initial weights or buffers, so all take rank 0's. Seed them alike to save time."
        )
    for leaf in leaves:
        if leaf in found and isinstance(leaf, Constant):
            leaf.data = _from_first(leaf, world)
    return set(found)


def _from_first(leaf: Parameter | Constant, world: World) -> np.ndarray:
    array = np.array(leaf.data, order="C")
    world.broadcast(array)
    return array


def load(
    sites: Sites, sharding: Sharding, executor: Executor, world: World, seed: int, unlike: set[Value]
) -> list[Held]:
    """Fill each rank's slices, reading or making only those."""
    held, program = [], executor.program
    for value, weight in sites.weights.items():
        sizes, storage = sites.factoring.sizes(value), sharding.storage[value]
        copies = [(storage.weight, program.weights[weight.name])]
        copies += [(storage.state, program.masters[weight.name])] if weight.name in program.masters else []
        source = Parameter(_from_first(weight.value, world)) if value in unlike else weight.value
        for layout, access in copies:
            with executor.filling(access) as array, np.errstate(over="ignore"):
                source.read(sizes, program.position.box(sizes, layout), array, initial_key(seed, weight.name))
        held.append(
            Held(weight.names, value.shape, sizes, *copies[-1], program.position, executor.reader(copies[-1][1]))
        )
    return held
