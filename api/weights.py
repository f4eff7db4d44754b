"""Move weights between a model and the ranks' shards."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from shardwright.api.host_tables import HostShard
from shardwright.common.errors import warn
from shardwright.graph.floats import full_type, to_full
from shardwright.graph.ir import Constant, nodes_reached
from shardwright.graph.links import checksum
from shardwright.graph.parameter import initial_key
from shardwright.graph.tables import Cache
from shardwright.program.sharding import Sharding
from shardwright.program.staging import Staging
from shardwright.program.update import RankShard, Training
from shardwright.runtime.cpu.collectives import bind_transfer
from shardwright.runtime.executor import Executor
from shardwright.runtime.job.world import World
from shardwright.strategies.layout import REPLICATED, Layout, Position, Sizes
from shardwright.strategies.redistribute import Transfer, steps
from shardwright.strategies.shardable import ShardableGraph


class Held(NamedTuple):
    """A rank's shard of a weight, or of its float32 master. It refers to nothing of the user's module."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    sizes: Sizes
    layout: Layout
    dtype: np.dtype
    position: Position
    read: Callable[[], np.ndarray] | None
    """None on the ranks of a stage that does not have the weight."""
    stage: int = 0
    """The first that has it."""

    def whole(self, world: World) -> np.ndarray:
        """Every rank must ask."""
        out, ranks = np.empty(self.sizes, full_type(self.dtype)), math.prod(self.position.mesh[1:])
        moves = steps(self.layout, (REPLICATED,) * len(self.layout))
        if self.read and moves:
            (gather,) = moves
            group = world.group(self.position, gather.axes)
            bind_transfer(group, Transfer(gather, self.sizes, self.position), to_full(self.read()), out)()
        elif self.read:
            out[...] = self.read()
        if ranks < world.size:
            world.broadcast(out, self.stage * ranks)
        return out.reshape(self.shape)


def share_constants(graph: ShardableGraph, world: World) -> None:
    """Give every rank the constants of rank 0, where they differ as an unseeded module's buffers do."""
    if world.size == 1:
        return
    model = graph.model  # its own order of nodes may differ between ranks, if it loops over a set
    nodes = [*nodes_reached([*model.results, *model.updates.values()]), *model.nodes]
    constants = list(dict.fromkeys(x for node in nodes for x in node.inputs if isinstance(x, Constant)))
    own = [checksum([x.data]) for x in constants]
    world.agree("parallelize")
    for constant, *sums in zip(constants, *world.gather(own), strict=True):
        if len(set(sums)) > 1:
            announce_difference(0)
            constant.data = np.array(constant.data, order="C")
            world.broadcast(constant.data)


def announce_difference(root: int) -> None:
    warn(
        f"the ranks built different initial weights or buffers, or have changed their models differently, so all take "
        f"rank {root}'s. Seed them alike to save time."
    )


def host_shards(
    graph: ShardableGraph, sharding: Sharding, training: Training | None, world: World
) -> dict[str, HostShard]:
    """Make room for each rank's share of the tables that stay in host memory."""
    shares, position = {}, Position.of_rank(sharding.mesh, world.rank)
    for value, weight in graph.weights.items():
        if isinstance(value, Cache):
            cache = RankShard(graph.dims(value), sharding.storage[value].weight, position)
            make = partial(HostShard, weight.name, value.table, cache, training if weight.trainable else None, world)
            shares[weight.name] = world.together("parallelize", make)[0]
    return shares


def load(graph: ShardableGraph, sharding: Sharding, executor: Executor, seed: int) -> list[Held]:
    """Fill the shards of a program that is not a step's, reading or making only those."""
    held, program, staging = [], executor.program, Staging(graph, sharding)
    for value, weight in graph.weights.items():
        sizes, storage = graph.factoring.sizes(value), sharding.storage[value]
        copies = [(storage.weight, program.weights[weight.name])] if weight.name in program.weights else []
        copies += [(storage.state, program.masters[weight.name])] if weight.name in program.masters else []
        for layout, access in copies:
            with executor.filling(access) as array, np.errstate(over="ignore"):
                weight.value.read(sizes, program.position.box(sizes, layout), array, initial_key(seed, weight.name))
        has_master = graph.precision.has_master(value)
        form = (storage.state, value.dtype) if has_master else (storage.weight, graph.precision.stored(value))
        read = executor.reader(copies[-1][1]) if copies else None
        held.append(Held(weight.names, value.shape, sizes, *form, program.position, read, staging.holders(value)[0]))
    return held
