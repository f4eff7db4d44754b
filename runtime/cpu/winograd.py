"""Bind convolutions with filters of 3 by 3 to `c/winograd.c`."""

import math
from typing import NamedTuple

from shardwright.graph.ops.small_filters import conv_3x3_by_weight
from shardwright.program.instructions import Access, KernelCall
from shardwright.runtime.cpu.launches import Launch, Workshop, shares
from shardwright.runtime.cpu.numpy_backend import Task, in_turn
from shardwright.runtime.cpu.printer import c_type

_PLANES, _MOST_PATCHES, _FEWEST_PATCHES = 16, 128, 24
_PLANES_BYTES = 1 << 22  # for the filters' planes, and as much for the patches'
_WIDEST_BLOCK = 256
_MOST_COLUMNS, _MOST_VECTOR_BYTES = 64, 64
_LEAST_PRODUCTS = 1 << 20  # for a thread


def _even_part(count: int, most: int, unit: int = 1) -> int:
    """The length of the fewest equal parts that have at most so many, in whole units."""
    return unit * math.ceil(count / math.ceil(count / most) / unit)


class _Patching(NamedTuple):
    x: Access
    weight: Access
    y: Access
    tile: tuple[int, int]
    together: int
    tiles: int
    block: tuple[int, int]
    """The channels, and the filters, whose planes are held at once."""

    @classmethod
    def of(cls, call: KernelCall) -> "_Patching":
        by_weight = call.op is conv_3x3_by_weight
        x, weight, y = ((*call.inputs, *call.outputs)[i] for i in ((1, 2, 0) if by_weight else (0, 1, 2)))
        (filters, channels), room = weight.shape[1:3], _PLANES_BYTES // (_PLANES * x.buffer.dtype.itemsize)
        if by_weight:
            block = (_even_part(channels, _WIDEST_BLOCK, 16), _even_part(filters, _WIDEST_BLOCK, 6))
        else:
            block = (channels, filters if channels * filters <= room else 1)
        most = min(_MOST_PATCHES, max(_FEWEST_PATCHES, room // block[0]))
        high, wide = (-(-n // 2) for n in y.shape[3:])
        across = _even_part(wide, most)
        down = _even_part(high, most // across)
        tiles = x.shape[0] * -(-high // down) * -(-wide // across)
        return cls(x, weight, y, (down, across), _even_part(tiles, most // (down * across)), tiles, block)

    @property
    def room(self) -> int:
        return math.prod(2 * n + 2 for n in self.tile)


def scratch_bytes(call: KernelCall) -> int:
    """Enough for the planes that the kernel carves out, with the gaps of any width of vector."""
    tiling = _Patching.of(call)
    patches, (channels, filters) = tiling.together * math.prod(tiling.tile), tiling.block
    panelled, other = (channels, filters) if call.op is conv_3x3_by_weight else (filters, channels)
    panels = _MOST_COLUMNS * -(-panelled // _MOST_COLUMNS) * (other + 8)
    elements = _PLANES * (panels + (patches + 1) * (other + 2 * _MOST_COLUMNS))
    return 2 * tiling.room * _MOST_VECTOR_BYTES + elements * tiling.x.buffer.dtype.itemsize


def bind_winograd(shop: Workshop, call: KernelCall) -> Task:
    """Threads share the tiles if each would get a batch of them, and else the filters."""
    tiling, by_weight = _Patching.of(call), call.op is conv_3x3_by_weight
    x, weight, y = (shop.array(access) for access in tiling[:3])
    kernel = shop.compiler.kernel("winograd.c", REAL=c_type(x.dtype), BY_WEIGHT=int(by_weight))
    (groups, filters, channels, _), tasks = weight.shape, []
    count = shop.parts(4 * y.size // groups * channels, _LEAST_PRODUCTS, shop.threads)
    counts = (1, count) if by_weight or tiling.tiles < count * tiling.together else (count, 1)
    parts = [(some, own) for some in shares(tiling.tiles, counts[0]) for own in shares(filters, counts[1], 16)]
    fixed = [*(window.before for window in call.attributes["shapes"]), call.attributes.get("is_flipped", False)]
    layouts = [*tiling.weight.strides[1:], *(n for a in (tiling.x, tiling.y) for n in _image(a))]
    for group in range(groups):
        launches = []
        for (some, own), space in zip(parts, shop.scratch, strict=False):
            numbers = [len(x), channels, own.stop - own.start, *fixed, *tiling.tile, tiling.together]
            numbers += [some.start, some.stop, tiling.room, *tiling.block, *layouts]
            launches.append(Launch(kernel, [x[:, group], weight[group, own], y[:, group, own], space], numbers))
        tasks.append(shop.together(launches))
    return in_turn(tasks)


def _image(x: Access) -> tuple[int, ...]:
    return *x.shape[3:], x.strides[0], *x.strides[2:]
