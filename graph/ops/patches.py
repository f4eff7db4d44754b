"""A convolution as one matmul for each group, of its filters with the patches that they meet.

Its x is (rows, groups, channels, ...), and its weight (groups, filters, channels, ...).
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from shardwright.graph.ir import Value
from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.ops.shapes import concat, slice_, transpose
from shardwright.graph.ops.windows import Window, unfolded
from shardwright.graph.place import Stretch


def as_matmul(x: Value, weight: Value, shapes: Sequence[Window], stretches: Sequence[Stretch] | None) -> Value:
    patches, count = unfolded(x, shapes, stretches, 0), len(shapes)
    (groups, filters), depth, places = weight.shape[:2], math.prod(weight.shape[2:]), patches.shape[3:-count]
    columns = transpose(patches, (1, 2, *range(3 + count, patches.ndim), 0, *range(3, 3 + count)))
    columns = columns.reshape(groups, depth, x.shape[0] * math.prod(places))
    product = matmul(weight.reshape(groups, filters, depth), columns).reshape(groups, filters, x.shape[0], *places)
    return transpose(product, (2, 0, 1, *range(3, product.ndim)))


def flipped(weight: Value) -> Value:
    """With each filter's taps in the opposite order."""
    taps = weight.reshape(*weight.shape[:3], -1)
    taps = concat([slice_(taps, 3, i, i + 1) for i in reversed(range(taps.shape[3]))], 3) if taps.shape[3] > 1 else taps
    return taps.reshape(weight.shape)


def reversed_windows(shapes: Sequence[Window]) -> tuple[Window, ...]:
    """Those of the convolution with flipped filters that gives the gradient of x, if the strides are 1."""
    return tuple(w._replace(before=w.span - 1 - w.before, after=w.span - 1 - w.after) for w in shapes)
