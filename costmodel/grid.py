"""Many layouts at once, as arrays, for one mesh of one cluster.

An array of layouts has a row for each and a column for each axis of space. A *pattern* says the same by factor: for
each, a mask with a bit for each axis that cuts it. Patterns do not depend on the mesh's lengths, so they are made once.
"""

from functools import cached_property, lru_cache

import numpy as np

from shardwright.costmodel.cluster import Cluster
from shardwright.costmodel.communication import Route, route
from shardwright.graph.place import cut
from shardwright.strategies.factors import OpFactors
from shardwright.strategies.layout import Mesh, Sizes


def mask_of(flags: np.ndarray) -> np.ndarray:
    """From a flag for each axis, which is the last dimension."""
    return flags @ (1 << np.arange(flags.shape[-1]))


def patterns_of(layouts: np.ndarray, factors: int) -> np.ndarray:
    return mask_of(layouts[..., None, :] == np.arange(factors)[:, None])


def op_patterns(factors: OpFactors, assignments: np.ndarray) -> np.ndarray:
    """A joint cut counts for both of its factors."""
    count = len(factors.sizes)
    found = patterns_of(assignments, count + len(factors.joints))
    for number, joint in enumerate(factors.joints, count):
        found[:, [joint.first, joint.second]] |= found[:, [number]]
    return found[:, :count]


@lru_cache(maxsize=1 << 14)
def _slices(size: int, parts: tuple[int, ...]) -> np.ndarray:
    """For each mask: a factor's largest shard, and whether that would be larger without any one of the cuts."""
    largest = [stop - start for start, stop in (cut(size, count, count - 1) for count in parts)]
    bits = [1 << axis for axis in range(len(parts).bit_length() - 1)]
    shrinks = [all(largest[mask ^ bit] != x for bit in bits if mask & bit) for mask, x in enumerate(largest)]
    return np.array([largest, shrinks], float)


class LayoutGrid:
    def __init__(self, cluster: Cluster, mesh: Mesh) -> None:
        self.cluster, self.mesh = cluster, mesh
        parts = [1]
        for length in mesh[1:]:
            parts += [count * length for count in parts]
        self._parts = tuple(parts)
        self.parts = np.array(parts)
        """For each mask."""
        self._tables: dict[tuple[Sizes, int], np.ndarray] = {}

    @cached_property
    def _routes(self) -> np.ndarray:
        return _routes(self.cluster, self.mesh[1:])

    @cached_property
    def routes(self) -> Route:
        """Of arrays, with an entry for each mask."""
        return Route(*self._routes)

    def route(self, masks: np.ndarray) -> Route:
        return Route(*self._routes.take(masks, 1))

    def _by_factor(self, sizes: Sizes, timed: int, patterns: np.ndarray, which: int) -> np.ndarray:
        """`timed` is the factor that the micro-batches cut, if any."""
        if (table := self._tables.get((sizes, timed))) is None:
            in_time = tuple(count * self.mesh[0] for count in self._parts)
            own = [_slices(size, in_time if f == timed else self._parts) for f, size in enumerate(sizes)]
            table = self._tables[sizes, timed] = np.concatenate([np.empty((2, 0)), *own], 1)
        return table[which].take(patterns.T + _starts(len(sizes), len(self._parts)))

    def extents(self, sizes: Sizes, timed: int, patterns: np.ndarray) -> np.ndarray:
        """The largest shard of each factor."""
        return self._by_factor(sizes, timed, patterns, 0).T

    def elements(self, sizes: Sizes, timed: int, patterns: np.ndarray) -> np.ndarray:
        return np.multiply.reduce(self._by_factor(sizes, timed, patterns, 0))

    def shrinks(self, sizes: Sizes, timed: int, patterns: np.ndarray) -> np.ndarray:
        """Whether every one of a layout's cuts makes its largest shard smaller."""
        return np.multiply.reduce(self._by_factor(sizes, timed, patterns, 1)) > 0


@lru_cache(maxsize=1 << 8)
def _starts(factors: int, masks: int) -> np.ndarray:
    return masks * np.arange(factors)[:, None]


@lru_cache(maxsize=1 << 12)
def _routes(cluster: Cluster, space: tuple[int, ...]) -> np.ndarray:
    groups = (tuple(axis + 1 for axis in range(len(space)) if mask >> axis & 1) for mask in range(1 << len(space)))
    return np.array([route(cluster, (1, *space), axes) for axes in groups], float).T.copy()
