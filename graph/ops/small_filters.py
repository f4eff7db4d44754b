"""Convolutions with filters of 3 by 3 that move one pixel at a time, on one rank's shards.

They are ops of their own because a CPU has a kernel that needs fewer multiplications for them. Their x is (rows,
groups, channels, height, width), their weight (groups, filters, channels, 9), and their `shapes` include the padding.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardwright.graph.autodiff import in_type, pulled_back
from shardwright.graph.floats import full_type, to_full
from shardwright.graph.ir import Array, Value, Work
from shardwright.graph.ops.patches import as_matmul, flipped, reversed_windows
from shardwright.graph.ops.pointwise import convert
from shardwright.graph.ops.windows import Window
from shardwright.graph.registry import primitive
from shardwright.graph.signature import Kind, Shape, Shapes, Signature, SignatureRule, term_of

Windows = tuple[Window, ...]

_FEWEST_CHANNELS, _FEWEST_PIXELS = 16, 64  # with fewer, transforming costs more than it saves


def _places(x: Shape, shapes: Windows) -> Shape:
    return tuple(window.positions(length) for window, length in zip(shapes, x[3:], strict=True))


def has_small_filters(x: Shape, weight: Shape, shapes: Windows) -> bool:
    is_plain = len(shapes) == 2 and all(w[:3] == (3, 1, 1) and max(w.before, w.after) <= 2 for w in shapes)
    return is_plain and min(weight[1:3]) >= _FEWEST_CHANNELS and x[0] * math.prod(x[3:]) >= _FEWEST_PIXELS


def _signature(order: str) -> SignatureRule:
    """`order` has two operands and then the result, of x, the weight `w` and the convolution's result `y`."""

    def rule(shapes: Shapes, attributes: Mapping[str, Any]) -> Signature:
        x, other = (shapes[order.index(name)] for name in ("x", order[:2].replace("x", "")))
        places, filters = _places(x, attributes["shapes"]), other[1 if order[2] == "y" else 2]
        sizes = dict(zip("ngchwijok", (*x, *places, filters, 9), strict=True))
        first, second, result = (term_of({"x": "ngchw", "w": "gock", "y": "ngoij"}[name]) for name in order)
        return Signature((first, second), (result,), sizes, dict.fromkeys(sizes, Kind.WHOLE))

    return rule


def _work(x: Shape, filters: int, shapes: Windows) -> Work:
    (rows, groups, channels), pixels = x[:3], math.prod(n + n % 2 for n in _places(x, shapes))
    moved = (math.prod(x), rows * groups * filters * pixels, groups * filters * channels * 9)
    return Work(8 * rows * groups * channels * filters * pixels, 0, tuple(3 * n for n in moved))


def _patches(x: Array, shapes: Sequence[Window]) -> Array:
    padded = np.pad(to_full(x), [*[(0, 0)] * 3, *((window.before, window.after) for window in shapes)])
    patches = sliding_window_view(padded, (3, 3), (3, 4))
    return patches.reshape(*patches.shape[:5], 9)


def _in_matmuls(x: Value, weight: Value, shapes: Windows, is_flipped: bool) -> Value:
    square = weight.reshape(*weight.shape[:3], 3, 3)
    return as_matmul(x, flipped(square) if is_flipped else square, shapes, None)


def _by_weight_in_matmuls(grad: Value, x: Value, shapes: Windows) -> Value:
    found = pulled_back(lambda weight: _in_matmuls(x, weight, shapes, False), (*grad.shape[1:3], x.shape[2], 9), grad)
    return in_type(found, full_type(grad.dtype))


def _gradient(g: Value, out: Value, x: Value, weight: Value, shapes: Windows, is_flipped: bool) -> tuple[Value, Value]:
    by_weight = conv_3x3_by_weight(g, x, shapes)
    by_x = conv_3x3(g, weight.transpose(1, 2), reversed_windows(shapes), not is_flipped)
    return by_x, flipped(by_weight) if is_flipped else by_weight


def _by_weight_gradient(g: Value, out: Value, grad: Value, x: Value, shapes: Windows) -> tuple[Value, Value]:
    g = convert(g, x.dtype)
    return conv_3x3(x, g, shapes), conv_3x3(grad, g.transpose(1, 2), reversed_windows(shapes), True)


@primitive(
    _signature("xwy"),
    gradient=_gradient,
    expansion=_in_matmuls,
    work=lambda shapes, attributes: _work(shapes[0], shapes[1][1], attributes["shapes"]),
    public=False,
)
def conv_3x3(x: Array, weight: Array, shapes: Windows, is_flipped: bool = False) -> Array:
    taps = to_full(weight)[..., :: -1 if is_flipped else 1]
    return np.einsum("ngcijk,gock->ngoij", _patches(x, shapes), taps, optimize=True)


@primitive(
    _signature("yxw"),
    dtypes=lambda inputs, _attributes: [full_type(inputs[0].dtype)],
    gradient=_by_weight_gradient,
    expansion=_by_weight_in_matmuls,
    work=lambda shapes, attributes: _work(shapes[1], shapes[0][2], attributes["shapes"]),
    public=False,
)
def conv_3x3_by_weight(grad: Array, x: Array, shapes: Windows) -> Array:
    return np.einsum("ngcijk,ngoij->gock", _patches(x, shapes), to_full(grad), optimize=True)


SMALL_FILTERS = (conv_3x3, conv_3x3_by_weight)
