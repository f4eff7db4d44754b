"""Convolutions and pooling, channels first, in any number of spatial dimensions.

A stride, dilation or kernel is one number or one for each spatial dimension. So is the padding, whose entries may also
be (before, after) pairs. A convolution is one matrix product for each group, with windows that the backward pass
makes again, unless each group has one channel or the filters are 3 by 3.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from shardwright.common.errors import ShardwrightError
from shardwright.graph.autodiff import gradients, in_type, pulled_back
from shardwright.graph.floats import full_type, kind_of
from shardwright.graph.ir import Value
from shardwright.graph.ops.depthwise import MOST_DIMENSIONS, depthwise
from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.ops.patches import as_matmul, flipped, reversed_windows
from shardwright.graph.ops.pointwise import FLOAT, promoted, where
from shardwright.graph.ops.reductions import lowest, reduce_max, reduce_min
from shardwright.graph.ops.shapes import broadcast_to, identity, iota, pad, slice_, transpose
from shardwright.graph.ops.small_filters import conv_3x3, has_small_filters
from shardwright.graph.ops.windows import Window, by_offset, overlap_add, with_halo
from shardwright.graph.place import Stretch, cut
from shardwright.graph.registry import composite, inline
from shardwright.graph.signature import Kind, Shape, Shapes, Signature, labels_of, term_of

Attributes = Mapping[str, Any]
Stretches = tuple[Stretch, ...] | None

_MOST_DEPTHWISE_FILTERS = 3  # for a channel; more fill a matmul's tile


def _each(setting: Any, count: int, name: str, least: int = 1) -> tuple[Any, ...]:
    entries = setting if isinstance(setting, tuple) else (setting,)
    entries = entries * count if len(entries) == 1 else entries
    pairs = [entry if name == "padding" and isinstance(entry, tuple) else (entry, entry) for entry in entries]
    if len(pairs) != count or not all(len(p) == 2 and all(isinstance(n, int) and n >= least for n in p) for p in pairs):
        raise ShardwrightError(
            f"{name} is {setting!r}. Pass a whole number from {least} up, or one for each of {count} dimensions."
        )
    return tuple(pairs) if name == "padding" else entries


def _windows(kernel: Sequence[int], stride: Any, padding: Any, dilation: Any) -> tuple[Window, ...]:
    count = len(kernel)
    settings = (_each(stride, count, "stride"), _each(dilation, count, "dilation"), _each(padding, count, "padding", 0))
    return tuple(Window(size, step, gap, *pair) for size, step, gap, pair in zip(kernel, *settings, strict=True))


def _check_fit(x: Shape, shapes: Sequence[Window]) -> None:
    if not all(window.positions(length) for window, length in zip(shapes, x[2:], strict=True)):
        spans = tuple(window.span for window in shapes)
        raise ShardwrightError(
            f"a window of {spans} does not fit in an input of {x[2:]}. Pad it, or use a smaller one."
        )


def _sliding(signature: Signature, lengths: Shape, shapes: Sequence[Window], stretches: Stretches) -> Signature:
    """Give the first input and the output their spatial dimensions."""
    spatial = labels_of(lengths, "s")
    stretches = stretches or tuple(map(Stretch, lengths))
    spans = (cut(window.positions(x.length), x.parts, x.number) for window, x in zip(shapes, stretches, strict=True))
    return Signature(
        (signature.inputs[0] + term_of(spatial), *signature.inputs[1:]),
        (signature.outputs[0] + term_of(spatial),),
        {**signature.sizes, **{label: stop - start for label, (start, stop) in zip(spatial, spans, strict=True)}},
        {**signature.kinds, **dict.fromkeys(spatial, Kind.WINDOWED)},
        windowed=spatial,
    )


def _grouped_signature(shapes: Shapes, attributes: Attributes) -> Signature:
    x, weight = shapes
    kernel = labels_of(weight[3:], "k")
    sizes = {"n": x[0], "g": x[1], "o": weight[1], "c": x[2], **kernel}
    kinds = {"c": Kind.SUMMED, **dict.fromkeys(kernel, Kind.WHOLE)}
    channels = Signature((term_of("ngc"), term_of([*"goc", *kernel])), (term_of("ngo"),), sizes, kinds)
    return _sliding(channels, x[3:], attributes["shapes"], attributes["stretches"])


def _is_depthwise(weight: Value) -> bool:
    _, filters, channels, *taps = weight.shape
    is_thin = channels == 1 and filters <= _MOST_DEPTHWISE_FILTERS
    return is_thin and len(taps) <= MOST_DIMENSIONS and kind_of(weight.dtype) == "f"


def _with_halos(x: Value, shapes: tuple[Window, ...], stretches: Stretches) -> tuple[Value, tuple[Window, ...]]:
    """For kernels that pad for themselves, which they can along each dimension that is whole."""
    own = list(shapes)
    for i, stretch in enumerate(stretches or ()):
        if stretch.parts > 1:
            x, own[i] = with_halo(x, 3 + i, own[i], stretch, 0), own[i]._replace(before=0, after=0)
    return x, tuple(own)


def _has_small_filters(x: Value, weight: Value, shapes: tuple[Window, ...], stretches: Stretches) -> bool:
    """All ranks that share an image agree on it, so that their graphs have the same collectives."""
    whole = stretches or tuple(map(Stretch, x.shape[3:]))
    has_places = all(w.positions(own.length) >= own.parts for w, own in zip(shapes, whole, strict=True))
    lengths = tuple(own.length for own in whole)
    return (
        has_places
        and kind_of(weight.dtype) == "f"
        and has_small_filters((*x.shape[:3], *lengths), weight.shape, shapes)
    )


def _depthwise(x: Value, weight: Value, shapes: tuple[Window, ...]) -> Value:
    rows, (groups, filters) = x.shape[0], weight.shape[:2]
    x = broadcast_to(x, (rows, groups, filters, *x.shape[3:])).reshape(rows, groups * filters, *x.shape[3:])
    out = depthwise(x, weight.reshape(groups * filters, *weight.shape[3:]), shapes)
    return out.reshape(rows, groups, filters, *out.shape[2:])


def has_whole_images(stretches: Stretches) -> bool:
    return all(own.parts == 1 for own in stretches or ())


def _convolution_gradient(
    g: Value, out: Value, x: Value, weight: Value, shapes: tuple[Window, ...], stretches: Stretches
) -> Any:
    """On a rank's shards the gradients are ops of their own, which a GPU's library can run."""
    if not (has_whole_images(stretches) and g.size and weight.size and x.size):
        x, weight = identity(x), identity(weight)
        return gradients([convolution.function(x, weight, shapes, stretches)], [g], [x, weight])
    if stretches is not None:
        return convolution_by_input(g, weight, shapes, x.shape), convolution_by_weight(g, x, shapes, weight.shape)
    by_weight = pulled_back(lambda weight: convolution.function(x, weight, shapes), weight.shape, g)
    return convolution_by_input.function(g, weight, shapes, x.shape), by_weight


def _gradient_signature(shapes: Shapes, attributes: Attributes) -> Signature:
    sizes = [labels_of(shape, name) for shape, name in zip((*shapes, attributes["like"]), "gxy", strict=True)]
    every = sizes[0] | sizes[1] | sizes[2]
    return Signature(tuple(map(term_of, sizes[:2])), (term_of(sizes[2]),), every, dict.fromkeys(every, Kind.WHOLE))


@composite(_gradient_signature, public=False)
def convolution_by_input(grad: Value, weight: Value, shapes: tuple[Window, ...], like: Shape) -> Value:
    """Where windows move one element at a time, this is a convolution too. That stores no windows, and adds up none."""
    turned = reversed_windows(shapes)
    has_kernel = _is_depthwise(weight) or _has_small_filters(Value(like, grad.dtype), weight, shapes, None)
    if has_kernel or not all(w.stride == 1 and min(w.before, w.after) >= 0 for w in turned):
        return pulled_back(lambda x: convolution.function(x, weight, shapes), like, grad)
    return convolution.function(grad, flipped(weight).transpose(1, 2), turned)


@composite(_gradient_signature, dtypes=lambda inputs, _attributes: [full_type(inputs[0].dtype)], public=False)
def convolution_by_weight(grad: Value, x: Value, shapes: tuple[Window, ...], like: Shape) -> Value:
    found = pulled_back(lambda weight: convolution.function(x, weight, shapes), like, grad)
    return in_type(found, full_type(grad.dtype))


@composite(
    _grouped_signature, gradient=_convolution_gradient, linear_in=((0,), (1,)), half_operands=(0, 1), public=False
)
def convolution(x: Value, weight: Value, shapes: tuple[Window, ...], stretches: Stretches = None) -> Value:
    """x is (rows, groups, channels, ...) and the weight (groups, filters, channels, ...)."""
    if _is_depthwise(weight):
        x, shapes = _with_halos(x, shapes, stretches)
        return _depthwise(x, weight, shapes)
    if _has_small_filters(x, weight, shapes, stretches):
        x, shapes = _with_halos(x, shapes, stretches)
        return conv_3x3(x, weight.reshape(*weight.shape[:3], 9), shapes)
    return as_matmul(x, weight, shapes, stretches)


CONVOLUTIONS = (convolution, convolution_by_input, convolution_by_weight)


def _check_channels(x: Shape, weight: Shape, bias: Shape | None, groups: Any, transposed: bool) -> None:
    fits = isinstance(groups, int) and groups >= 1 and len(x) == len(weight) > 2 and weight[0] % groups == 0
    inputs, outputs = (weight[0], weight[1] * groups)[:: 1 if transposed else -1] if fits else (0, 0)
    if not fits or x[1] != inputs or bias not in (None, (outputs,)):
        form = "(channels, filters / groups, ...)" if transposed else "(filters, channels / groups, ...)"
        raise ShardwrightError(
            f"x has shape {x}, the weight {weight} and the bias {bias}, with groups={groups}. "
            f"They must be (rows, channels, ...), {form} and (filters,)."
        )


def _conv_signature(shapes: Shapes, attributes: Attributes) -> Signature:
    (x, weight, bias), groups = shapes, attributes["groups"]
    _check_channels(x, weight, bias, groups, transposed=False)
    kernel = labels_of(weight[2:], "k")
    inputs, outputs = (("g", label) if groups > 1 else (label,) for label in "co")
    terms = ((("n",), inputs), (outputs, ("c",), *term_of(kernel)), *[(outputs,)] * (bias is not None))
    sizes = {"n": x[0], "g": groups, "o": weight[0] // groups, "c": weight[1], **kernel}
    kinds = {"c": Kind.SUMMED if groups == 1 else Kind.WHOLE, **dict.fromkeys(kernel, Kind.WHOLE)}
    settings = _windows(weight[2:], attributes["stride"], attributes["padding"], attributes["dilation"])
    return _sliding(Signature(terms, ((("n",), outputs),), sizes, kinds), x[2:], settings, None)


def _biased(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias.reshape(bias.size, *[1] * (x.ndim - 2))


@inline(_conv_signature, added_once=(2,))
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    """Cross-correlate x (rows, channels, ...) with a weight (filters, channels / groups, ...), as PyTorch does."""
    _check_channels(x.shape, weight.shape, None if bias is None else bias.shape, groups, transposed=False)
    shapes = _windows(weight.shape[2:], stride, padding, dilation)
    _check_fit(x.shape, shapes)
    x, weight = promoted([x, weight])
    grouped = x.reshape(x.shape[0], groups, weight.shape[1], *x.shape[2:])
    out = convolution(grouped, weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:]), shapes)
    return _biased(out.reshape(x.shape[0], weight.shape[0], *out.shape[3:]), bias)


@inline(_conv_signature, added_once=(2,))
def conv2d(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    """`conv`, on images."""
    return conv(x, weight, bias, stride, padding, dilation, groups)


def _transposed_windows(x: Shape, weight: Shape, attributes: Attributes) -> list[tuple[Window, int]]:
    """Each with the length that its windows cover, before the padding is cut off."""
    shapes = _windows(weight[2:], attributes["stride"], attributes["padding"], attributes["dilation"])
    extras = _each(attributes["output_padding"], len(shapes), "output_padding", 0)
    return [
        (window._replace(after=window.after - extra), (length - 1) * window.stride + window.span)
        for window, extra, length in zip(shapes, extras, x[2:], strict=True)
    ]


def _transposed_signature(shapes: Shapes, attributes: Attributes) -> Signature:
    (x, weight, bias), groups = shapes, attributes["groups"]
    _check_channels(x, weight, bias, groups, transposed=True)
    lengths = tuple(covered - w.before - w.after for w, covered in _transposed_windows(x, weight, attributes))
    given, kernel, made = labels_of(x[2:], "s"), labels_of(weight[2:], "k"), labels_of(lengths, "t")
    inputs, outputs = (("g", label) if groups > 1 else (label,) for label in "co")
    terms = ((("n",), inputs, *term_of(given)), (inputs, ("o",), *term_of(kernel)), *[(outputs,)] * (bias is not None))
    sizes = {"n": x[0], "g": groups, "o": weight[1], "c": x[1] // groups} | given | kernel | made
    kinds = {"c": Kind.SUMMED, **dict.fromkeys([*given, *kernel, *made, *"o" * (groups > 1)], Kind.WHOLE)}
    return Signature(terms, ((("n",), outputs, *term_of(made)),), sizes, kinds)


@inline(_transposed_signature, added_once=(2,))
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    """The gradient of `conv` by its input, as a layer. The weight is (channels, filters / groups, ...)."""
    _check_channels(x.shape, weight.shape, None if bias is None else bias.shape, groups, transposed=True)
    settings = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
    (rows, channels, *places), (_, filters, *kernel), count = x.shape, weight.shape, x.ndim - 2
    spread = weight.reshape(groups, channels // groups, filters * math.prod(kernel)).transpose(1, 2)
    out = matmul(spread, x.reshape(rows, groups, channels // groups, math.prod(places)))
    out = out.reshape(rows, groups * filters, *kernel, *places)
    out = transpose(out, (0, 1, *range(2 + count, out.ndim), *range(2, 2 + count)))
    for axis, (window, covered) in reversed(list(enumerate(_transposed_windows(x.shape, weight.shape, settings), 2))):
        out = overlap_add(out, axis, covered, window.stride, window.dilation)
        out = slice_(pad(out, axis, 0, max(0, -window.after)), axis, window.before, covered - window.after)
    return _biased(out, bias)


def _pool_signature(shapes: Shapes, attributes: Attributes) -> Signature:
    (x,) = shapes
    plain = Signature((term_of("nc"),), (term_of("nc"),), {"n": x[0], "c": x[1]})
    return _sliding(plain, x[2:], attributes["shapes"], attributes["stretches"])


def _largest_gradient(g: Value, out: Value, x: Value, shapes: Sequence[Window], stretches: Stretches) -> Any:
    """Of tied elements the first gets it, as in PyTorch."""
    patches, axes = by_offset(x, shapes, stretches, lowest(x.dtype))
    offsets = iota((*patches.shape[: len(axes)], *[1] * x.ndim), np.int32)
    first = reduce_min(
        where((patches == reduce_max(patches, axes)) | (patches != patches), offsets, offsets.size), axes
    )
    return gradients([patches], [where(offsets == first, g, 0)], [x])


@composite(_pool_signature, gradient=_largest_gradient, public=False)
def window_max(x: Value, shapes: tuple[Window, ...], stretches: Stretches = None) -> Value:
    return reduce_max(*by_offset(x, shapes, stretches, lowest(x.dtype)))


@composite(_pool_signature, linear_in=((0,),), public=False)
def window_sum(x: Value, shapes: tuple[Window, ...], stretches: Stretches = None) -> Value:
    patches, axes = by_offset(x, shapes, stretches, 0)
    return patches.sum(axes)


def _pooling(
    x: Shape, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, **_: Any
) -> tuple[Window, ...]:
    if len(x) < 3:
        raise ShardwrightError(f"x has shape {x}. It must be (rows, channels, ...).")
    sizes = _each(kernel, len(x) - 2, "kernel")
    shapes = list(_windows(sizes, stride or sizes, padding, dilation))
    for i, (window, length) in enumerate(zip(shapes, x[2:], strict=True)):
        longer = window._replace(
            after=window.after + -(window.before + length + window.after - window.span) % window.stride
        )
        if ceil_mode and (longer.positions(length) - 1) * window.stride < window.before + length:
            shapes[i] = longer  # a last, partial window, unless it would start in the padding
    _check_fit(x, shapes)
    return tuple(shapes)


def _public_pool_signature(shapes: Shapes, attributes: Attributes) -> Signature:
    return _pool_signature(shapes, {"shapes": _pooling(shapes[0], **attributes), "stretches": None})


@inline(_public_pool_signature)
def max_pool(
    x: Value, kernel: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Value:
    """The largest element of each window of x (rows, channels, ...). The stride defaults to the kernel."""
    return window_max(x, _pooling(x.shape, kernel, stride, padding, dilation, ceil_mode))


@inline(_public_pool_signature)
def avg_pool(
    x: Value,
    kernel: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """The mean of each window of x (rows, channels, ...). The stride defaults to the kernel."""
    (x,) = promoted([x], FLOAT)
    shapes, asked = (
        _pooling(x.shape, kernel, stride, padding, dilation, ceil_mode),
        _each(padding, x.ndim - 2, "padding", 0),
    )
    counts = []
    for window, length, (before, after) in zip(shapes, x.shape[2:], asked, strict=True):
        starts = np.arange(window.positions(length)) * window.stride - before
        read = np.add.outer(starts, np.arange(window.size) * window.dilation)
        low, high = (-before, length + after) if count_include_pad else (0, length)
        counts.append(((low <= read) & (read < high)).sum(1))
    return window_sum(x, shapes) / reduce(np.multiply.outer, counts).astype(x.dtype)
