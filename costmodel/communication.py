"""The seconds that collectives take, by the levels of links that their members span.

An all-to-all swaps directly with each member: on CPUs one after another, and on GPUs on all links at once. In gathers
and reductions a piece crosses the network once for a whole host. CPUs go through the levels in turn. NCCL does so as a
pipeline, whose slowest level sets the pace, and has the latency of a tree.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from shardwright.costmodel.cluster import Cluster, Level
from shardwright.program.target import Target
from shardwright.strategies.layout import Axes, Layout, Mesh, Position, Sizes, Stages
from shardwright.strategies.redistribute import Move, Transfer, steps

_BESIDE = 0.15  # of the time of communication that runs beside compute is lost all the same


def exposed(seconds: Any, compute: Any) -> Any:
    """What communication adds to the time of the compute that it overlaps."""
    return np.maximum(_BESIDE * seconds, seconds - compute)


class Route(NamedTuple):
    """A group's latencies, and its seconds for each byte that a member receives. They may be arrays."""

    members: Any
    latency: Any
    per_byte: Any
    """These two are for gathers and reductions."""
    direct_latency: Any
    direct_per_byte: Any
    least_per_byte: Any
    """What no sequence of steps over parts of the group can beat."""

    def collective(self, received: Any) -> Any:
        return self.latency + received * self.per_byte

    def direct(self, received: Any) -> Any:
        return self.direct_latency + received * self.direct_per_byte

    def all_reduce(self, nbytes: Any) -> Any:
        """A reduce-scatter and an all-gather; two ranks just swap."""
        return (1 + (self.members > 2)) * self.latency + 2 * nbytes * (1 - 1 / self.members) * self.per_byte

    def seconds(self, move: Move, nbytes: Any) -> Any:
        """For so many received bytes, or those of an all-reduce's array."""
        return {Move.ALL_REDUCE: self.all_reduce, Move.ALL_TO_ALL: self.direct}.get(move, self.collective)(nbytes)


def _together(level: Level, mesh: Mesh, axes: Sequence[int]) -> int:
    """How many of a group's members are certain to share one of a level's groups."""
    strides = {axis: math.prod(mesh[axis + 1 :]) for axis in axes}
    return math.prod(math.gcd(level.size // x, mesh[axis]) for axis, x in strides.items() if level.size % x == 0)


@lru_cache(maxsize=1 << 14)
def route(cluster: Cluster, mesh: Mesh, axes: Axes) -> Route:
    """`mesh` is a stage's, with any length along time."""
    ranks = math.prod(mesh[1:])
    if isinstance(axes, Stages):
        members, (first, last) = len(axes.numbers), (axes.numbers[0] * ranks, (axes.numbers[-1] + 1) * ranks - 1)
        inside = [members if first // level.size == last // level.size else 1 for level in cluster.levels]
    else:
        members = math.prod(mesh[axis] for axis in axes)
        inside = [members if x.size >= cluster.devices else _together(x, mesh, axes) for x in cluster.levels]
    if members == 1:
        return Route(1, 0.0, 0.0, 0.0, 0.0, 0.0)
    inside[-1] = members
    spans = [
        (x, inner, outer)
        for x, inner, outer in zip(cluster.levels, [1, *inside], inside, strict=False)
        if outer > inner
    ]
    direct = [(outer - inner) / (members - 1) / x.bandwidth / x.all_to_all for x, inner, outer in spans]
    shares = [(1 / inner - 1 / outer) / x.bandwidth * members / (members - 1) for x, inner, outer in spans]
    by_levels = max(shares)
    if cluster.target.device is Target.CPU:
        latency = sum((outer / inner - 1) * x.latency for x, inner, outer in spans)
        to_each = sum((outer - inner) * x.latency for x, inner, outer in spans)
        return Route(members, latency, sum(shares), to_each, sum(direct), by_levels)
    latency = sum(math.ceil(math.log2(outer / inner)) * x.latency for x, inner, outer in spans)
    return Route(members, latency, by_levels, latency, max(direct), by_levels)


def spans_hosts(cluster: Cluster, mesh: Mesh, axes: Axes) -> bool:
    """Of CPUs, whose first level is a host unless it is the only one. Stages are always taken to."""
    if isinstance(axes, Stages) or len(cluster.levels) == 1:
        return True
    return _together(cluster.levels[0], mesh, axes) < math.prod(mesh[axis] for axis in axes)


def copy_seconds(cluster: Cluster, nbytes: Any) -> Any:
    return 2 * nbytes / cluster.bandwidth


def transfer_seconds(cluster: Cluster, transfer: Transfer, itemsize: int, in_place: bool = False) -> float:
    (received, kept), move = transfer.volume(), transfer.step.move
    way = route(cluster, transfer.position.mesh, transfer.step.axes)
    copied = 0 if in_place or move is Move.REDUCE_SCATTER else kept * itemsize
    return way.seconds(move, received * itemsize) + copy_seconds(cluster, copied)


def redistribution_seconds(
    cluster: Cluster, position: Position, sizes: Sizes, itemsize: int, source: Layout, target: Layout
) -> float:
    """One entry of what `moves.py` tabulates."""
    seconds = 0.0
    for step in steps(source, target):
        nbytes = position.elements(sizes, step.source) * itemsize
        if step.move is Move.ALL_REDUCE:
            seconds += route(cluster, position.mesh, step.axes).all_reduce(nbytes)
        elif step.move is Move.KEEP_ONE:
            seconds += cluster.call_seconds + copy_seconds(cluster, nbytes)
        elif step.move is not Move.SLICE:
            seconds += transfer_seconds(cluster, Transfer(step, sizes, position), itemsize)
    return seconds
