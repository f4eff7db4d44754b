"""Choose how a CPU walks a fused loop: along which dimension its vectors lie, and which arrays it stages."""

import math
from typing import NamedTuple

from shardwright.program.instructions import Access, Action, Life, Loop, passes

# Costs, in the time of reading one of many adjacent elements.
_GATHERED, _STAGED, _MISSED = 6, 4, 16
_LOOP_START, _ROW_END, _SCALAR = 100, 150, 6
_LINE, _CACHED_BYTES = 16, 1 << 14
_LEAST_STAGED_SIDE, _LEAST_STAGED_ELEMENTS = 8, 1 << 12
_TILE, _LONGEST_STAGED_ROW, _MOST_STAGED = 1 << 13, 2048, 4
STAGING_BYTES = _MOST_STAGED * 4 * _LINE * (_LONGEST_STAGED_ROW + 2 * _LINE) * 2


class Walk(NamedTuple):
    loop: Loop
    """With its dimensions in the order in which they are nested."""
    across: bool = False
    """Whether the last dimension counts rows, so that each lane has a row of its own."""
    staged: tuple[int, ...] = ()
    """The accesses that `c/staged.c` turns. They are dense along `dense_axis`."""
    dense_axis: int = 0

    @property
    def tile(self) -> list[int]:
        """Of a walk that stages. A row is never cut."""
        sizes, tile = self.loop.sizes, [1] * len(self.loop.sizes)
        first, second = (-1, self.dense_axis) if not self.across else (self.dense_axis, -1)
        tile[first] = sizes[first] if _has_rows(self.loop) else min(sizes[first], 128)
        tile[second] = min(sizes[second], max(1, _TILE // tile[first] // _LINE) * _LINE)
        return tile

    @property
    def printed(self) -> Loop:
        """As its kernel sees it."""
        strides = tuple(
            int(axis in (self.dense_axis, len(self.loop.sizes) - 1)) for axis in range(len(self.loop.sizes))
        )
        own = (x._replace(strides=strides) if i in self.staged else x for i, x in enumerate(self.loop.accesses))
        return self.loop._replace(accesses=tuple(own)) if self.staged else self.loop

    @property
    def free_axes(self) -> list[int]:
        """Those that threads may share out."""
        rank = len(self.loop.sizes)
        return [*range(self.loop.outer), *[rank - 1] * self.across] if _has_rows(self.loop) else list(range(rank))


def _has_rows(loop: Loop) -> bool:
    return any(line.per_row for line in loop.body)


def _is_apart(x: Access, axis: int) -> bool:
    return x.strides[axis] >= _LEAST_STAGED_SIDE and x.distinct_bytes > _CACHED_BYTES


def _stageable(loop: Loop, inner: int) -> tuple[tuple[int, ...], int]:
    """The accesses to stage if the vectors lie along `inner`, and the axis along which they are dense."""
    kept = {line.access for line in loop.body if line.action is Action.ACCUMULATE or line.per_row}
    apart = [i for i, x in enumerate(loop.accesses) if _is_apart(x, inner) and x.buffer.dtype.itemsize == 4]
    apart = [i for i in apart if i not in kept and 1 in loop.accesses[i].strides]
    if not apart or math.prod(loop.sizes) < _LEAST_STAGED_ELEMENTS:
        return (), 0
    dense, last = loop.accesses[apart[0]].strides.index(1), len(loop.sizes) - 1
    has_whole_rows = loop.outer == last and last in (inner, dense) and loop.sizes[last] <= _LONGEST_STAGED_ROW
    if min(loop.sizes[inner], loop.sizes[dense]) < _LEAST_STAGED_SIDE or (_has_rows(loop) and not has_whole_rows):
        return (), 0
    return tuple(i for i in apart if loop.accesses[i].strides[dense] == 1)[:_MOST_STAGED], dense


def _cost(loop: Loop, inner: int) -> float:
    """For each element, if the vectors lie along that axis."""
    staged, size, reading = _stageable(loop, inner)[0], loop.sizes[inner], 0
    for i, x in enumerate(loop.accesses):
        if x.strides[inner] <= 1 or x.buffer.life is Life.INDEX:
            reading += min(x.strides[inner], 1)
        else:
            reading += _STAGED if i in staged else _MISSED if _is_apart(x, inner) else _GATHERED
    count, work = max(passes(loop.body)) + 1, sum(not line.per_row for line in loop.body) / 2
    ends = _ROW_END * count * (_has_rows(loop) and inner >= loop.outer)
    return reading + (_LOOP_START * count + ends + size % 4 * _SCALAR * work) / size


def walk_of(loop: Loop) -> Walk:
    """The other dimensions follow the memory of the array that is read most, but rows stay inside."""
    rank = len(loop.sizes)
    if rank < 2:
        return Walk(loop)
    rows = range(loop.outer, rank) if _has_rows(loop) else range(0)
    inner, main = min(reversed(range(rank)), key=lambda axis: _cost(loop, axis)), _largest(loop).strides
    others = sorted((axis for axis in range(rank) if axis != inner), key=lambda axis: (axis in rows, -main[axis]))
    order, across = [*others, inner], bool(rows) and inner not in rows
    staged, dense = _stageable(loop, inner)
    if order != sorted(order):
        sizes = tuple(loop.sizes[axis] for axis in order)
        moved = tuple(x._replace(shape=sizes, strides=tuple(x.strides[axis] for axis in order)) for x in loop.accesses)
        loop = loop._replace(sizes=sizes, outer=loop.outer - across if rows else rank - 1, accesses=moved)
    return Walk(loop, across, staged, order.index(dense) if staged else 0)


def _largest(loop: Loop) -> Access:
    return max(loop.accesses, key=lambda x: x.distinct_bytes)
