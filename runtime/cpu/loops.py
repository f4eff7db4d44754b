"""Bind a fused loop to its kernel, and share it out among threads."""

import ctypes
import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardwright.program.instructions import Action, Life
from shardwright.runtime.cpu.compiler import Kernel
from shardwright.runtime.cpu.launches import Launch, Workshop, shares
from shardwright.runtime.cpu.loop_order import STAGING_BYTES, Walk
from shardwright.runtime.cpu.numpy_backend import Task, in_turn
from shardwright.runtime.cpu.printer import loop_numbers

_LEAST_ELEMENTS = 1 << 14
_WHOLE_LINES = 64  # elements, so that no two threads write to one cache line
_STAGING = {Action.LOAD: 1, Action.STORE: 2}


def _launch(
    shop: Workshop, kernel: Kernel, walk: Walk, arrays: Sequence[Any], thread: int = 0, cleared: Collection[int] = ()
) -> Launch:
    """Staged tiles lie at the end of the thread's scratch space."""
    loop, numbers = walk.loop, loop_numbers(walk.loop, cleared)
    if not walk.staged:
        return Launch(kernel, arrays, numbers)
    tile, staging = walk.tile, [0] * len(arrays)
    for line in (line for line in loop.body if line.access in walk.staged):
        staging[line.access] |= _STAGING[line.action]
    sizes = [x.buffer.dtype.itemsize * (x.buffer.life is not Life.INDEX) for x in loop.accesses]
    heading = [len(tile), len(arrays), walk.dense_axis, -(-tile[-1] // 32) * 32 + 16]
    function = ctypes.cast(kernel, ctypes.c_void_p).value  # type: ignore[arg-type]
    arrays = [function, shop.scratch[thread][-STAGING_BYTES:], *arrays]
    return Launch(shop.compiler.kernel("staged.c"), arrays, [*heading, *tile, *sizes, *staging, *numbers])


def bind_loop(shop: Workshop, kernel: Kernel, walk: Walk) -> Task:
    loop = walk.loop
    sizes = {axis: loop.sizes[axis] for axis in walk.free_axes}
    wanted = shop.parts(math.prod(loop.sizes), _LEAST_ELEMENTS, max(sizes.values(), default=1))
    if wanted > 1:
        even = (axis for axis, size in sizes.items() if size % wanted == 0 or size >= 4 * wanted)
        if shared := _shared_out(shop, kernel, walk, next(even, max(sizes, key=sizes.__getitem__)), wanted):
            return shared
    return _launch(shop, kernel, walk, [shop.address(access) for access in loop.accesses])


def _shared_out(shop: Workshop, kernel: Kernel, walk: Walk, axis: int, parts: int) -> Task | None:
    """Sums across the axis go to each thread's scratch space, and are then folded. None if they do not fit there."""
    loop = walk.loop
    ranges = shares(loop.sizes[axis], parts, _WHOLE_LINES if axis == len(loop.sizes) - 1 else 1)
    before: list[Task] = []
    after: list[Task] = []
    private, cleared, used = {}, set(), 0
    for line in (line for line in loop.body if line.action is Action.ACCUMULATE):
        assert line.op is not None and line.op.reducer is not None
        access, reducer = loop.accesses[line.access], line.op.reducer
        total = shop.array(access._replace(shape=(access.buffer.count,), strides=(1,)))
        if access.strides[axis]:
            before.append(partial(total.fill, reducer.identity(line.dtype)))
            cleared.add(line.access)
            continue
        if used + total.nbytes > shop.scratch[0].nbytes - STAGING_BYTES * bool(walk.staged):
            return None
        own = private[line.access] = [
            x[used : used + total.nbytes].view(total.dtype) for x in shop.scratch[: len(ranges)]
        ]
        used += -(-total.nbytes // 64) * 64
        after += [partial(np.copyto, total, own[0]), *(partial(reducer.ufunc, total, x, out=total) for x in own[1:])]
    launches = []
    for thread, part in enumerate(ranges):
        sizes = (*loop.sizes[:axis], part.stop - part.start, *loop.sizes[axis + 1 :])
        moved = tuple(x._replace(offset=x.offset + part.start * x.strides[axis], shape=sizes) for x in loop.accesses)
        arrays = [private[i][thread] if i in private else shop.address(x) for i, x in enumerate(moved)]
        piece = walk._replace(loop=loop._replace(sizes=sizes, accesses=moved))
        launches.append(_launch(shop, kernel, piece, arrays, thread, cleared))
    return in_turn([*before, shop.together(launches), *after])
