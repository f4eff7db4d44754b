"""Reading and writing by indices and masks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardwright.frontends.torch.aten.rules import Out, Unsupported, as_result, filled, rule
from shardwright.graph.extents import with_extents
from shardwright.graph.ir import Constant, Value
from shardwright.graph.ops import bounded, lookup, reductions, shapes
from shardwright.graph.ops import pointwise as p
from shardwright.graph.ops.elements import gather_elements
from shardwright.graph.ops.scatter import scatter_elements, tensor_scatter
from shardwright.graph.signature import broadcast_shape

Indices = Sequence[Value | None]

_FOLDS = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}

rule("nonzero")(lambda out, x: bounded.nonzero(x))
rule("masked_select")(lambda out, x, mask: bounded.masked_select(x, mask))
rule("one_hot")(lambda out, x, num_classes: x[..., None] == shapes.iota(out.shape[-1]))
rule("take")(lambda out, x, index: lookup.gather(x.reshape(x.size), _from_start(index, x.size)))


def _not_scalar(x: Value) -> Value:
    return x if x.ndim else x[None]


def _from_start(index: Value, size: int) -> Value:
    index = lookup.as_indices(index)
    return p.where(index < 0, index + size, index)


def _is_mask(index: Value) -> bool:
    return index.dtype in (np.dtype(bool), np.dtype(np.uint8))


def _by_axis(x: Value, indices: Indices) -> dict[int, Value]:
    """The indices along each axis that has some. A mask gives those of its true elements."""
    chosen: dict[int, Value] = {}
    axis = 0
    for index in indices:
        if index is not None and _is_mask(index):
            chosen.update(enumerate(shapes.unstack(bounded.nonzero(index), 1), axis))
            axis += index.ndim
        else:
            chosen.update({} if index is None else {axis: _from_start(index, x.shape[axis])})
            axis += 1
    return chosen


def _as_table(x: Value, chosen: Mapping[int, Value]) -> tuple[Value, Value, list[int]]:
    """x with the chosen axes first and merged, the indices into that, and the order of x's axes in it.

    An index outside its own dimension is put outside the whole, so that the step's check meets it.
    """
    order = [*chosen, *(axis for axis in range(x.ndim) if axis not in chosen)]
    rows, (flat, *others) = math.prod(x.shape[axis] for axis in chosen), chosen.values()
    for index, axis in zip(others, order[1:], strict=False):
        flat = p.where((index >= 0) & (index < x.shape[axis]), flat * x.shape[axis] + index, rows)
    return shapes.transpose(x, order).reshape((rows, *(x.shape[axis] for axis in order[len(chosen) :]))), flat, order


def _result_order(chosen: Mapping[int, Value], rank: int) -> list[int]:
    """The indices' dimensions stand where neighbouring indexed axes stood, and otherwise first."""
    first, count = min(chosen), len(broadcast_shape([index.shape for index in chosen.values()]))
    if max(chosen) - first + 1 != len(chosen):
        return list(range(rank))
    return [*range(count, count + first), *range(count), *range(count + first, rank)]


def _lone_mask(indices: Indices) -> tuple[int, Value] | None:
    present = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    return present[0] if len(present) == 1 and _is_mask(present[0][1]) else None


def _merged(x: Value, axis: int, mask: Value) -> Value:
    return x.reshape((*x.shape[:axis], mask.size, *x.shape[axis + mask.ndim :]))


def _counting_axis(index: Value | None, size: int) -> int | None:
    """If the index is 0, 1, 2, ... up to this size, its one axis that is longer than 1, counted from the right."""
    if index is None or index.size != size or size not in index.shape or size < 2:
        return None
    source = index
    while (node := source.node) is not None and node.op is not shapes.iota:
        adds_nothing = node.op is p.add and isinstance(zero := node.inputs[1], Constant) and not zero.data.any()
        if node.inputs[0].size != size or not (adds_nothing or node.op in (shapes.reshape, shapes.identity)):
            return None
        source = node.inputs[0]
    return index.shape.index(size) - index.ndim if node is not None else None


@rule("index _unsafe_index")
def _index(out: Out, x: Value, indices: Indices) -> Value:
    axes = [_counting_axis(index, size) for index, size in zip(indices, x.shape, strict=False)]
    if len(axes) > 1 and None not in axes and axes == sorted(set(filter(None, axes))):
        return x.reshape(out.shape)  # as transformers reads its masks; a rank then needs only its own rows of them
    if (found := _lone_mask(indices)) is not None:
        axis, mask = found
        return bounded.compress(_merged(x, axis, mask), mask.reshape(mask.size), axis)
    chosen = _by_axis(x, indices)
    table, flat, _ = _as_table(x, chosen)
    rows = lookup.gather(table, flat)
    return shapes.transpose(rows, _result_order(chosen, rows.ndim))


def _ranks(mask: Value) -> Value:
    """How many true elements come before each true one; 0 for the others."""
    flat = mask.reshape(mask.size).astype(bool)
    return p.where(flat, reductions.cumsum(flat) - 1, 0)


def _put_by_mask(x: Value, axis: int, mask: Value, values: Value, accumulate: bool) -> Value:
    after = x.ndim - axis - mask.ndim
    rank = axis + 1 + after
    values = with_extents(values) if values.bounded else values
    values = values.reshape(((1,) * rank + values.shape)[-rank:])
    if not values.size:
        return x
    if values.shape[axis] > 1:
        values = lookup.gather(values, _ranks(mask).reshape(mask.shape), axis)
    else:
        values = values.reshape((*values.shape[:axis], *[1] * mask.ndim, *values.shape[axis + 1 :]))
    return p.where(mask.reshape((*mask.shape, *[1] * after)), x + values if accumulate else values, x)


@rule("index_put _unsafe_index_put _index_put_impl")
def _index_put(out: Out, x: Value, indices: Indices, values: Value, accumulate: bool, **_: Any) -> Value:
    (values,) = as_result(out, values)
    if (found := _lone_mask(indices)) is not None:
        return _put_by_mask(x, *found, values, accumulate)
    chosen = _by_axis(x, indices)
    table, flat, order = _as_table(x, chosen)
    shape = flat.shape + table.shape[1:]
    shown = _result_order(chosen, len(shape))
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :])
    rows = shapes.transpose(shapes.broadcast_to(values, [shape[axis] for axis in shown]), np.argsort(shown))
    written = _scattered(table, flat, rows, "add" if accumulate else "update")
    return shapes.transpose(written.reshape([x.shape[axis] for axis in order]), np.argsort(order))


def _scattered(table: Value, indices: Value, rows: Value, reduction: str) -> Value:
    """`tensor_scatter`, also by indices whose number depends on data: the unused ones go to a spare row."""
    if indices.bounded is None:
        return tensor_scatter(table, indices, rows, reduction)
    axis, size = indices.bounded.axis, table.shape[0]
    used = (shapes.iota(indices.shape[axis]) < indices.bounded.size).reshape([-1] + [1] * (indices.ndim - axis - 1))
    indices = with_extents(indices)
    indices = p.where(used, p.where(indices == size, size + 1, indices), size)
    return tensor_scatter(shapes.pad(table, 0, 0, 1), indices, with_extents(rows), reduction)[:size]


@rule("index_add")
def _index_add(out: Out, x: Value, dim: int, index: Value, source: Value, alpha: Any) -> Value:
    table, rows = (_not_scalar(y).transpose(0, dim) for y in (x, source if alpha == 1 else source * alpha))
    return _scattered(table, _not_scalar(index), rows, "add").transpose(0, dim).reshape(x.shape)


@rule("masked_scatter")
def _masked_scatter(out: Out, x: Value, mask: Value, source: Value) -> Value:
    if not source.size:
        return shapes.broadcast_to(x, out.shape)
    if source.bounded and source.bounded.axis:
        raise Unsupported("from a selection along another than the first dimension")
    ranks = _ranks(shapes.broadcast_to(mask, out.shape)).reshape(out.shape)
    return p.where(mask, lookup.gather(with_extents(source).reshape(source.size), ranks), x)


@rule("index_select")
def _index_select(out: Out, x: Value, dim: int, index: Value) -> Value:
    return lookup.gather(_not_scalar(x), _not_scalar(index), dim).reshape(out.shape)


@rule("gather")
def _gather(out: Out, x: Value, dim: int, index: Value, sparse_grad: bool) -> Value:
    if not index.size:
        return filled(out, 0)
    return gather_elements(_not_scalar(x), _not_scalar(index), dim).reshape(index.shape)


@rule("scatter scatter_reduce")
def _scatter(
    out: Out,
    x: Value,
    dim: int,
    index: Value,
    src: Value | None = None,
    value: Any = None,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if not index.size:
        return x
    x, index, (updates,) = _not_scalar(x), _not_scalar(index), as_result(out, value if src is None else src)
    fold = _FOLDS[reduce] if reduce else "update"
    if not include_self:
        neutral = {"add": 0, "mul": 1, "max": reductions.lowest(x.dtype), "min": reductions.highest(x.dtype)}[fold]
        x = scatter_elements(x, index, *as_result(out, neutral), dim)
    result = scatter_elements(x, index, updates, dim, fold)
    if reduce == "mean":
        counts = scatter_elements(shapes.full(x.shape, include_self, x.dtype), index, 1, dim, "add")
        result = (p.div if x.dtype.kind == "f" else p.floor_div)(result, p.maximum(counts, 1))
    return result.reshape(out.shape)


rule("scatter_add")(lambda out, x, dim, index, src: _scatter(out, x, dim, index, src, reduce="sum"))


@rule("searchsorted bucketize")
def _search(
    out: Out, x: Any, right: bool, sorted_sequence: Any = None, boundaries: Any = None, side: Any = None, **_: Any
) -> Value:
    """A count of comparisons, for which the order does not matter."""
    edges = boundaries if sorted_sequence is None else sorted_sequence
    x, edges = (x[..., None] if isinstance(x, Value) else x), (edges[..., None, :] if edges.ndim > 1 else edges)
    return (~(edges > x) if right or side == "right" else ~(edges >= x)).sum(-1)


@rule("repeat_interleave")
def _repeat_counts(out: Out, repeats: Value, output_size: int | None) -> Value:
    """Each position, as often as its count says. The forms that take a tensor to repeat decompose to this."""
    return (shapes.iota((*out.shape, 1)) >= reductions.cumsum(repeats)).sum(-1)


@rule("histc")
def _histogram(out: Out, x: Value, bins: int, min: float, max: float) -> Value:
    if min == max:
        raise Unsupported("without a range")
    x = shapes.stop_gradient(x).reshape(x.size)
    inside = (x >= min) & (x <= max)
    chosen = p.minimum((p.where(inside, x - min, 0) * bins / (max - min)).astype(np.int64), bins - 1)
    return tensor_scatter(filled(out, 0), lookup.unchecked(chosen), inside, "add")
