"""Ops that make, rename, cut and join tensors without arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardwright.common.errors import ShardwrightError
from shardwright.graph.ir import OPS, Arguments, Array, Constant, Value, checked_dtype
from shardwright.graph.ops.pointwise import pointwise_signature, promoted
from shardwright.graph.place import Place
from shardwright.graph.registry import composite, inline, primitive
from shardwright.graph.signature import (
    Kind,
    Shape,
    Shapes,
    Signature,
    Term,
    broadcast_term,
    checked_axis,
    labels_of,
    term_of,
)

Attributes = Mapping[str, Any]


def checked_shape(shape: Any, count: int | None = None) -> Shape:
    """A tuple of sizes. Given the number of elements, one size may be -1."""
    sizes = shape if isinstance(shape, tuple) else (shape,)
    if not all(isinstance(size, int) and size >= (0 if count is None else -1) for size in sizes):
        raise ShardwrightError(f"{shape!r} is not a shape. Pass whole numbers from 0 up.")
    if count is not None:
        known = math.prod(size for size in sizes if size != -1)
        if sizes.count(-1) == 1 and known:
            sizes = tuple(count // known if size == -1 else size for size in sizes)
        if math.prod(sizes) != count or -1 in sizes:
            raise ShardwrightError(f"{count} elements cannot have the shape {shape}. Change the shape.")
    return sizes


def checked_count(count: Any, name: str) -> int:
    if not isinstance(count, int) or count < 0:
        raise ShardwrightError(f"{name} is {count!r}. Pass a whole number from 0 up.")
    return count


def generator_signature(shapes: Shapes, attributes: Attributes) -> Signature:
    """For ops that make each element from its index in the whole."""
    sizes = labels_of(checked_shape(attributes["shape"]))
    return Signature(tuple(() for s in shapes if s is not None), (term_of(sizes),), sizes, placed=tuple(sizes))


def prepare_generator(arguments: Arguments) -> None:
    arguments["shape"] = checked_shape(arguments["shape"])


@primitive(
    generator_signature,
    prepare=prepare_generator,
    dtypes=lambda _inputs, attributes: [checked_dtype(attributes["dtype"])],
)
def iota(shape: Shape, dtype: Any = "int64", place: Place | None = None) -> Array:
    """0, 1, 2, ... in row-major order."""
    assert place is not None
    return place.indices().reshape(shape)


def positions_along(shape: Shape, axis: int) -> Value:
    """Each element's position along one axis, in a form that broadcasts to the shape."""
    return reshape(iota(shape[axis]), (shape[axis], *[1] * (len(shape) - axis - 1)))


def full(shape: Shape, value: Any, dtype: Any) -> Value:
    return broadcast_to(Constant(value, dtype), shape)


@inline(pointwise_signature)
def zeros_like(x: Value) -> Value:
    """Zeros of x's shape and type."""
    return full(x.shape, 0, x.dtype)


@primitive(pointwise_signature, gradient=lambda g, out, x: (g,), aliases=True, linear_in=((0,),))
def identity(x: Array) -> Array:
    """x itself."""
    return x


@primitive(pointwise_signature, aliases=True, linear_in=((0,),))
def stop_gradient(x: Array) -> Array:
    """x, with no gradient flowing back through it."""
    return x


def _reshape_signature(shapes: Shapes, attributes: Attributes) -> Signature:
    """Labels lie between the cuts of either shape; where cuts do not nest, the dimensions stay whole."""
    count = math.prod(shapes[0])
    sides = (shapes[0], checked_shape(attributes["shape"], count))
    cuts = [[1, *itertools.accumulate(shape, lambda a, b: a * b)] for shape in sides]
    sizes: dict[str, int] = {}
    kinds: dict[str, Kind] = {}
    terms: list[list[tuple[str, ...]]] = [[() for _ in shape] for shape in sides]

    def keep_whole(low: int, high: int) -> None:
        for side, shape in enumerate(sides):
            for dim, size in enumerate(shape):
                if not count or (size > 1 and low <= cuts[side][dim] < high):
                    label = f"f{len(sizes)}"
                    sizes[label], kinds[label], terms[side][dim] = size, Kind.WHOLE, (label,)

    if not count:
        keep_whole(0, 0)
    for low, high in itertools.pairwise(sorted(set(cuts[0]) & set(cuts[1])) if count else ()):
        spans = list(itertools.pairwise(sorted({c for c in cuts[0] + cuts[1] if low <= c <= high})))
        if any(stop % start for start, stop in spans):
            keep_whole(low, high)
            continue
        for start, stop in spans:
            label = f"f{len(sizes)}"
            sizes[label] = stop // start
            for side in range(2):
                dim = next(d for d in range(len(sides[side])) if cuts[side][d + 1] >= stop)
                terms[side][dim] += (label,)
    return Signature((tuple(terms[0]),), (tuple(terms[1]),), sizes, kinds)


def _prepare_reshape(arguments: Arguments) -> Value | None:
    x = arguments["x"]
    arguments["shape"] = checked_shape(arguments["shape"], x.size)
    return x if x.shape == arguments["shape"] else None


@primitive(
    _reshape_signature,
    prepare=_prepare_reshape,
    gradient=lambda g, out, x, shape: (reshape(g, x.shape),),
    is_view=True,
    aliases=True,
    linear_in=((0,),),
)
def reshape(x: Array, shape: Shape) -> Array:
    """The same elements in another shape, one size of which may be -1."""
    return x.reshape(shape)


def _permutation(perm: Any, rank: int) -> tuple[int, ...]:
    order = tuple(reversed(range(rank))) if perm is None else tuple(checked_axis(a, rank) for a in perm)
    if sorted(order) != list(range(rank)):
        raise ShardwrightError(f"{perm} does not order {rank} dimensions. Name each of them once.")
    return order


def _transpose_signature(shapes: Shapes, attributes: Attributes) -> Signature:
    sizes = labels_of(shapes[0])
    term = term_of(sizes)
    return Signature((term,), (tuple(term[a] for a in _permutation(attributes["perm"], len(term))),), sizes)


def _prepare_transpose(arguments: Arguments) -> Value | None:
    x = arguments["x"]
    arguments["perm"] = _permutation(arguments["perm"], x.ndim)
    return x if arguments["perm"] == tuple(range(x.ndim)) else None


@primitive(
    _transpose_signature,
    prepare=_prepare_transpose,
    gradient=lambda g, out, x, perm: (transpose(g, np.argsort(perm)),),
    is_view=True,
    aliases=True,
    linear_in=((0,),),
)
def transpose(x: Array, perm: tuple[int, ...] | None = None) -> Array:
    """Reorder the dimensions; by default, reverse them."""
    return x.transpose(perm)


def _broadcast_signature(shapes: Shapes, attributes: Attributes) -> Signature:
    sizes = labels_of(checked_shape(attributes["shape"]))
    return Signature((broadcast_term(shapes[0], sizes),), (term_of(sizes),), sizes)


def _prepare_broadcast(arguments: Arguments) -> Value | None:
    prepare_generator(arguments)
    return arguments["x"] if arguments["x"].shape == arguments["shape"] else None


@primitive(
    _broadcast_signature,
    prepare=_prepare_broadcast,
    gradient=lambda g, out, x, shape: (g,),
    is_view=True,
    aliases=True,
    linear_in=((0,),),
)
def broadcast_to(x: Array, shape: Shape) -> Array:
    """Repeat x along new leading dimensions and those of size 1."""
    return np.broadcast_to(x, shape)


def along_axis(inputs: Sequence[Shape], axis: Any, outputs: Sequence[int | None]) -> Signature:
    """For ops that need all of one axis. `outputs` are the results' sizes along it; None drops it."""
    axis = checked_axis(axis, len(inputs[0]))
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in inputs}) > 1:
        raise ShardwrightError(f"shapes {list(inputs)} may differ only along axis {axis}. Reshape them first.")
    sizes = labels_of(inputs[0])
    common = term_of(sizes)
    kinds = {f"d{axis}": Kind.WHOLE}

    def term(label: str, size: int | None) -> Term:
        if size is None:
            return common[:axis] + common[axis + 1 :]
        sizes[label], kinds[label] = size, Kind.WHOLE
        return (*common[:axis], (label,), *common[axis + 1 :])

    input_terms = (common, *(term(f"in{i}", shape[axis]) for i, shape in enumerate(inputs[1:])))
    return Signature(input_terms, tuple(term(f"out{i}", n) for i, n in enumerate(outputs)), sizes, kinds)


def _kept(shape: Shape, attributes: Attributes) -> range:
    size = shape[checked_axis(attributes["axis"], len(shape))]
    if attributes.get("stride") == 0:
        raise ShardwrightError("the stride is 0. Use a positive one, or a negative one to go backwards.")
    return range(size)[attributes["start"] : attributes["stop"] : attributes.get("stride", 1)]


def _slice_signature(shapes: Shapes, attributes: Attributes) -> Signature:
    return along_axis(shapes, attributes["axis"], [len(_kept(shapes[0], attributes))])


def _prepare_slice(arguments: Arguments) -> Value | None:
    x = arguments["x"]
    kept, axis = _kept(x.shape, arguments), checked_axis(arguments["axis"], x.ndim)
    arguments.update(axis=axis, start=kept.start, stop=kept.start + len(kept))
    return x if len(kept) == x.shape[axis] else None


@primitive(
    _slice_signature,
    prepare=_prepare_slice,
    gradient=lambda g, out, x, axis, start, stop: (pad(g, axis, start, x.shape[axis] - stop),),
    aliases=True,
    linear_in=((0,),),
)
def slice_(x: Array, axis: int, start: int | None = None, stop: int | None = None) -> Array:
    """The elements from start to stop along one axis."""
    return x[(slice(None),) * axis + (slice(start, stop),)]


def _adding_signature(shapes: Shapes, attributes: Attributes) -> Signature:
    plain = along_axis(shapes[:1], attributes["axis"], [shapes[1][attributes["axis"]]])
    return replace(plain, inputs=plain.inputs + plain.outputs, outputs=plain.inputs)


@primitive(
    _adding_signature,
    gradient=lambda g, out, x, part, axis, start: (g, slice_(g, axis, start, start + part.shape[axis])),
    public=False,
)
def add_slice(x: Array, part: Array, axis: int, start: int) -> Array:
    """x, with `part` added to its elements from start on along one axis."""
    out = np.array(x)
    out[(slice(None),) * axis + (slice(start, start + part.shape[axis]),)] += part
    return out


def _prepare_strided_slice(arguments: Arguments) -> Value | None:
    x = arguments["x"]
    return x if _kept(x.shape, arguments) == range(x.shape[arguments["axis"]]) else None


@inline(_slice_signature, prepare=_prepare_strided_slice)
def strided_slice(x: Value, axis: int, start: int | None = None, stop: int | None = None, stride: int = 1) -> Value:
    """Every stride-th element from start to stop along one axis, as in Python. The stride may be negative."""
    axis, kept = (
        checked_axis(axis, x.ndim),
        _kept(x.shape, {"axis": axis, "start": start, "stop": stop, "stride": stride}),
    )
    if stride < 0:
        bounds = (kept[-1], kept[0] + 1) if kept else (0, 0)
        return OPS["flip"](strided_slice(x, axis, *bounds, -stride), axis)
    x = slice_(x, axis, start, stop)
    if stride == 1:
        return x
    x = pad(x, axis, 0, -x.shape[axis] % stride)
    groups = reshape(x, (*x.shape[:axis], x.shape[axis] // stride, stride, *x.shape[axis + 1 :]))
    return select(groups, axis + 1, 0)


@inline(lambda shapes, attributes: along_axis(shapes, attributes["axis"], [None]))
def select(x: Value, axis: int, index: int) -> Value:
    """One position along an axis, which is dropped."""
    axis = checked_axis(axis, x.ndim)
    size = x.shape[axis]
    if not -size <= index < size:
        raise ShardwrightError(f"index {index} is outside a dimension of {size}. Use {-size} to {size - 1}.")
    return reshape(slice_(x, axis, index % size, index % size + 1), x.shape[:axis] + x.shape[axis + 1 :])


def _concat_signature(shapes: Shapes, attributes: Attributes) -> Signature:
    axis = checked_axis(attributes["axis"], min(map(len, shapes)))
    return along_axis(shapes, axis, [sum(shape[axis] for shape in shapes)])


def _prepare_concat(arguments: Arguments) -> Value | None:
    if not arguments["xs"]:
        raise ShardwrightError("there is nothing to join. Pass one tensor or more.")
    xs = arguments["xs"] = promoted(arguments["xs"])
    arguments["axis"] = checked_axis(arguments["axis"], xs[0].ndim)
    return xs[0] if len(xs) == 1 else None


def _concat_gradient(g: Value, out: Value, *xs: Value, axis: int) -> list[Value]:
    bounds = [0, *itertools.accumulate(x.shape[axis] for x in xs)]
    return [slice_(g, axis, start, stop) for start, stop in itertools.pairwise(bounds)]


@primitive(_concat_signature, prepare=_prepare_concat, gradient=_concat_gradient)
def concat(xs: Sequence[Array], axis: int = 0) -> Array:
    """Join tensors along an axis that they have."""
    return np.concatenate(xs, axis)


def _stack_signature(shapes: Shapes, attributes: Attributes) -> Signature:
    axis = checked_axis(attributes["axis"], len(shapes[0]) + 1)
    undone = along_axis([(*shapes[0][:axis], len(shapes), *shapes[0][axis:])], axis, [None] * len(shapes))
    return Signature(undone.outputs, undone.inputs, undone.sizes, undone.kinds)


@inline(_stack_signature)
def stack(xs: Sequence[Value], axis: int = 0) -> Value:
    """Join tensors along a new axis."""
    axis = checked_axis(axis, xs[0].ndim + 1) if xs else 0
    return concat([reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in xs], axis)


def _unstack_signature(shapes: Shapes, attributes: Attributes) -> Signature:
    axis = checked_axis(attributes["axis"], len(shapes[0]))
    return along_axis(shapes, axis, [None] * shapes[0][axis])


def prepare_axis(arguments: Arguments) -> None:
    arguments["axis"] = checked_axis(arguments["axis"], arguments["x"].ndim)


@primitive(
    _unstack_signature,
    prepare=prepare_axis,
    gradient=lambda grads, outs, x, axis: (stack(grads, axis),),
    many=True,
    aliases=True,
    linear_in=((0,),),
)
def unstack(x: Array, axis: int = 0) -> list[Array]:
    """One tensor for each position along an axis."""
    return list(np.moveaxis(x, axis, 0))


def _split_sizes(size: int, sections: Any) -> tuple[int, ...]:
    sizes = (size // sections,) * sections if isinstance(sections, int) and sections > 0 else sections
    if not isinstance(sizes, tuple) or sum(sizes) != size:
        raise ShardwrightError(
            f"a dimension of {size} cannot be split into {sections}. "
            "Pass a number of equal parts, or sizes that add up to it."
        )
    return sizes


def _split_signature(shapes: Shapes, attributes: Attributes) -> Signature:
    axis = checked_axis(attributes["axis"], len(shapes[0]))
    return along_axis(shapes, axis, _split_sizes(shapes[0][axis], attributes["sections"]))


@inline(_split_signature, prepare=prepare_axis, many=True)
def split(x: Value, sections: int | tuple[int, ...], axis: int = 0) -> tuple[Value, ...]:
    """Cut an axis into so many equal parts, or into parts of the given sizes."""
    sizes = _split_sizes(x.shape[axis], sections)
    if len(set(sizes)) == 1:  # as a reshape, the parts' own dimension can be spread over ranks
        return unstack(reshape(x, (*x.shape[:axis], len(sizes), sizes[0], *x.shape[axis + 1 :])), axis)
    bounds = [0, *itertools.accumulate(sizes)]
    return tuple(slice_(x, axis, start, stop) for start, stop in itertools.pairwise(bounds))


def _pad_signature(shapes: Shapes, attributes: Attributes) -> Signature:
    axis = checked_axis(attributes["axis"], len(shapes[0]))
    if min(attributes["before"], attributes["after"]) < 0:
        raise ShardwrightError("padding cannot be negative. Use sw.ops.slice to shorten a tensor.")
    return along_axis(shapes, axis, [attributes["before"] + shapes[0][axis] + attributes["after"]])


def _prepare_pad(arguments: Arguments) -> Value | None:
    prepare_axis(arguments)
    return arguments["x"] if arguments["before"] == arguments["after"] == 0 else None


@composite(_pad_signature, prepare=_prepare_pad)
def pad(x: Value, axis: int, before: int, after: int, value: float = 0) -> Value:
    """Add so many elements of one value at either end of an axis."""

    def border(size: int) -> list[Value]:
        return [full((*x.shape[:axis], size, *x.shape[axis + 1 :]), value, x.dtype)] if size else []

    return concat([*border(before), x, *border(after)], axis)
