"""A rule for each ATen op, by its name without the overload.

A rule gets `out`, PyTorch's description of the result, and then the op's arguments under their names in
its schema. The importer casts what it returns to `out`'s type.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardwright.graph.ir import OPS, Constant, Value, nodes_of
from shardwright.graph.ops import (
    activations,
    attention,
    dropout,
    lookup,
    losses,
    norms,
    products,
    reductions,
    shapes,
)
from shardwright.graph.ops import pointwise as p
from shardwright.graph.signature import broadcast_shape

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}

_REDUCTIONS = ("none", "mean", "sum")


class Unsupported(Exception):
    """The op cannot be converted. The message, if any, says with which arguments."""


def numpy_dtype(dtype: Any) -> np.dtype:
    if dtype.is_complex:
        raise Unsupported("on complex numbers")
    if dtype.is_floating_point:
        return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
    return np.dtype(str(dtype).removeprefix("torch."))


def is_constant(values: Sequence[Value]) -> bool:
    """Whether no input, parameter or random number is behind these values."""
    read = [*values, *(value for node in nodes_of(values) for value in node.inputs)]
    return all(value.node is not None or isinstance(value, Constant) for value in read)


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _shape(out: Any) -> tuple[int, ...]:
    if not all(isinstance(size, int) for size in out.shape):
        raise Unsupported("on a tensor whose shape depends on values")
    return tuple(out.shape)


def _as_result(out: Any, *operands: Any) -> list[Any]:
    """Arithmetic happens in the result's type."""
    dtype = numpy_dtype(out.dtype)
    return [x.astype(dtype) if isinstance(x, Value) else Constant(np.asarray(x).astype(dtype)) for x in operands]


def _same_op(op: str, in_result_type: bool) -> Rule:
    def convert(out: Any, **arguments: Any) -> Any:
        return OPS[op](*(_as_result(out, *arguments.values()) if in_result_type else arguments.values()))

    return convert


_ARITHMETIC = "abs sign exp expm1 log log1p sqrt rsqrt sin cos tanh erf sigmoid relu silu square neg mul pow"
RULES |= {name: _same_op(name, True) for name in [*_ARITHMETIC.split(), "maximum", "minimum", "remainder"]}
RULES |= {"floor_divide": _same_op("floor_div", True), "true_divide": _same_op("div", True)}
RULES |= {name: _same_op("matmul", False) for name in ("mm", "bmm", "matmul", "mv", "dot")}
RULES |= {name: _same_op(name, False) for name in ("logical_and", "logical_or", "logical_not")}
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
RULES |= {name: _same_op(op, False) for name, op in (_COMPARISONS | {"ge": "greater_equal"}).items()}


def _logical(op: str, out: Any, **arguments: Any) -> Value:
    if numpy_dtype(out.dtype).kind != "b":
        raise Unsupported("on integers")
    return OPS[op](*arguments.values())


for _names, _op in (
    ("__and__ bitwise_and", "logical_and"),
    ("__or__ bitwise_or", "logical_or"),
    ("__xor__ bitwise_xor", "not_equal"),
    ("bitwise_not", "logical_not"),
):
    rule(_names)(partial(_logical, _op))

rule("alias clone contiguous to _to_copy type_as lift_fresh_copy positive")(lambda out, x, **_: x)
rule("detach detach_")(lambda out, x: shapes.stop_gradient(x))
rule("copy")(lambda out, x, src, **_: shapes.broadcast_to(src, x.shape))
rule("view reshape _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as")(
    lambda out, x, **_: x.reshape(_shape(out))
)
rule("expand expand_as broadcast_to")(lambda out, x, **_: shapes.broadcast_to(x, _shape(out)))
rule("permute")(lambda out, x, dims: shapes.transpose(x, dims))
rule("transpose")(lambda out, x, dim0, dim1: x.transpose(dim0, dim1))
rule("t numpy_T")(lambda out, x: x.T)
rule("mT")(lambda out, x: x.transpose(-1, -2))
rule("slice")(lambda out, x, dim=0, start=None, end=None, step=1: shapes.strided_slice(x, dim, start, end, step))
rule("select")(lambda out, x, dim, index: shapes.select(x, dim, index))
rule("unbind")(lambda out, x, dim=0: shapes.unstack(x, dim))
rule("split split_with_sizes chunk")(lambda out, x, dim=0, **_: shapes.split(x, [y.shape[dim] for y in out], dim))
rule("stack")(lambda out, tensors, dim=0: shapes.stack(tensors, dim))
rule("cat concat")(lambda out, tensors, dim=0: shapes.concat([x for x in tensors if x.ndim == out.ndim], dim))
rule("zeros zeros_like new_zeros empty empty_like new_empty")(lambda out, **_: _full(out, 0))
rule("ones ones_like new_ones")(lambda out, **_: _full(out, 1))
rule("scalar_tensor")(lambda out, s, **_: _full(out, s))
rule("reciprocal")(lambda out, x: 1 / x)
rule("floor")(lambda out, x: p.floor(x) if x.dtype.kind == "f" else x)
rule("isnan")(lambda out, x: x != x)
rule("isfinite")(lambda out, x: p.is_finite(x))
rule("rsub")(lambda out, x, other, alpha=1: _sum(p.sub, out, other, x, alpha))
rule("add")(lambda out, x, other, alpha=1: _sum(p.add, out, x, other, alpha))
rule("sub")(lambda out, x, other, alpha=1: _sum(p.sub, out, x, other, alpha))
rule("masked_fill")(lambda out, x, mask, value: p.where(mask, *_as_result(out, value, x)))
rule("gelu")(lambda out, x, approximate="none": activations.gelu(x, approximate))
rule("leaky_relu")(lambda out, x, negative_slope=0.01: p.where(x > 0, x, x * negative_slope))
rule("hardtanh")(
    lambda out, x, min_val=-1, max_val=1: p.where(x <= min_val, min_val, p.where(x >= max_val, max_val, x))
)
rule("log2")(lambda out, x: p.log(x) / math.log(2))
rule("log10")(lambda out, x: p.log(x) / math.log(10))
rule("ceil")(lambda out, x: -p.floor(-x) if x.dtype.kind == "f" else x)
rule("isinf")(lambda out, x: abs(x) == math.inf)
rule("softmax _softmax _safe_softmax")(lambda out, x, dim, **_: norms.softmax(*_as_result(out, x), dim))
rule("log_softmax _log_softmax")(lambda out, x, dim, **_: norms.log_softmax(*_as_result(out, x), dim))
rule("linear")(lambda out, x, weight, bias=None: products.linear(x, weight, bias))
rule("dropout")(lambda out, x, p, train: dropout.dropout(x, p if train else 0))
rule("embedding")(
    lambda out, weight, indices, padding_idx=-1, scale_grad_by_freq=False, sparse=False: (
        _refuse("with scale_grad_by_freq")
        if scale_grad_by_freq
        else lookup.embedding(weight, indices, None if padding_idx < 0 else padding_idx)
    )
)
rule("index_select")(lambda out, x, dim, index: lookup.gather(x, index.reshape(-1), dim))
rule("cumsum")(lambda out, x, dim, **_: reductions.cumsum(*_as_result(out, x), dim))
rule("mse_loss")(lambda out, x, target, reduction=1: losses.mse_loss(x, target, _REDUCTIONS[reduction]))
rule("broadcast_tensors")(lambda out, tensors: [shapes.broadcast_to(x, _shape(out[0])) for x in tensors])


def _refuse(reason: str) -> Value:
    raise Unsupported(reason)


@rule("full full_like new_full")
def _full(out: Any, fill_value: Any, **_: Any) -> Value:
    return shapes.broadcast_to(_as_result(out, fill_value)[0], _shape(out))


def _sum(op: Rule, out: Any, x: Any, other: Any, alpha: Any) -> Value:
    x, other = _as_result(out, x, other)
    return op(x, other if alpha == 1 else other * alpha)


@rule("div")
def _div(out: Any, x: Value, other: Any, rounding_mode: str | None = None) -> Value:
    x, other = _as_result(out, x, other)
    if rounding_mode == "trunc":
        return p.sign(x) * p.sign(other) * (abs(x) // abs(other))
    return x // other if rounding_mode else x / other


@rule("where")
def _where(out: Any, condition: Value, x: Any = None, other: Any = None) -> Value:
    return _refuse("with one argument") if x is None else p.where(condition, *_as_result(out, x, other))


@rule("clamp clip clamp_min clamp_max")
def _clamp(out: Any, x: Value, min: Any = None, max: Any = None) -> Value:
    (x,) = _as_result(out, x)
    x = x if min is None else p.where(x < min, *_as_result(out, min), x)
    return x if max is None else p.where(x > max, *_as_result(out, max), x)


@rule("elu")
def _elu(out: Any, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return p.where(x > 0, x, p.expm1(p.where(x > 0, 0, x) * input_scale) * alpha) * scale


@rule("repeat")
def _repeat(out: Any, x: Value, repeats: Sequence[int]) -> Value:
    sizes = (1,) * (len(repeats) - x.ndim) + x.shape
    spaced = x.reshape([n for size in sizes for n in (1, size)])
    return shapes.broadcast_to(spaced, [n for pair in zip(repeats, sizes, strict=True) for n in pair]).reshape(
        _shape(out)
    )


@rule("flip")
def _flip(out: Any, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims:
        x = lookup.gather(x, x.shape[dim] - 1 - shapes.iota(x.shape[dim]), dim)
    return x


@rule("slice_scatter")
def _slice_scatter(
    out: Any, x: Value, src: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    if step != 1:
        raise Unsupported("with a step")
    first = range(x.shape[dim])[start:end].start
    return shapes.concat([shapes.slice_(x, dim, 0, first), src, shapes.slice_(x, dim, first + src.shape[dim])], dim)


@rule("arange")
def _arange(out: Any, start: Any = 0, step: Any = 1, **_: Any) -> Value:
    count = shapes.iota(_shape(out))
    if (start, step) == (0, 1):
        return count
    return (count if isinstance(start + step, int) else count.astype(np.float64)) * step + start


def _reduction(op: Rule, out: Any, x: Value, dim: Any = None, keepdim: bool = False, **_: Any) -> Value:
    axes = None if dim is None or not x.ndim or (not isinstance(dim, int) and not dim) else dim
    return op(*_as_result(out, x), axes, keepdim)


for _names, _op in (
    ("sum", "reduce_sum"),
    ("mean", "reduce_mean"),
    ("amax any", "reduce_max"),
    ("amin all", "reduce_min"),
):
    rule(_names)(partial(_reduction, OPS[_op]))


@rule("argmax")
def _argmax(out: Any, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return (reductions.argmax(x.reshape(-1)) if dim is None else reductions.argmax(x, dim)).reshape(_shape(out))


def _extreme(largest: bool, out: Any, x: Value, dim: int | None = None, other: Any = None, **_: Any) -> Any:
    if other is not None:
        return (p.maximum if largest else p.minimum)(*_as_result(out, x, other))
    if dim is None:
        return (reductions.reduce_max if largest else reductions.reduce_min)(x)
    position = reductions.argmax(x if largest else -x, dim, True)  # of tied elements, only this one gets a gradient
    along = shapes.iota(x.shape[dim]).reshape([-1] + [1] * (x.ndim - 1 - dim % x.ndim))
    return [y.reshape(_shape(out[0])) for y in (p.where(along == position, x, 0).sum(dim), position)]


RULES |= {"max": partial(_extreme, True), "min": partial(_extreme, False)}


@rule("var")
def _var(out: Any, x: Value, dim: Any = None, unbiased: bool = True, correction: Any = None, **_: Any) -> Value:
    lost = int(unbiased) if correction is None else correction
    squares = p.square(x - x.mean(dim or None, True)).sum(dim or None)
    return (squares / max(x.size // max(squares.size, 1) - lost, 0)).reshape(_shape(out))


@rule("pad constant_pad_nd")
def _pad(out: Any, x: Value, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Value:
    if mode != "constant":
        raise Unsupported(f"with mode {mode}")
    for i, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        x = shapes.slice_(x, -1 - i, max(-before, 0), x.shape[-1 - i] + min(after, 0))
        x = shapes.pad(x, -1 - i, max(before, 0), max(after, 0), value or 0)
    return x


@rule("diff")
def _diff(out: Any, x: Value, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Value:
    x = shapes.concat([part for part in (prepend, x, append) if part is not None], dim)
    for _ in range(n):
        x = (p.not_equal if x.dtype.kind == "b" else p.sub)(shapes.slice_(x, dim, 1), shapes.slice_(x, dim, 0, -1))
    return x


def _triangle(compare: Rule, out: Any, x: Value, diagonal: int = 0) -> Value:
    return p.where(compare(shapes.iota(x.shape[-1]) - shapes.iota((x.shape[-2], 1)), diagonal), x, False)


RULES |= {"tril": partial(_triangle, p.less_equal), "triu": partial(_triangle, p.greater_equal)}


def _take(x: Value, indices: Sequence[Value]) -> Value:
    """Index the leading dimensions together. An index outside its own dimension is put outside the whole."""
    sizes = x.shape[: len(indices)]
    flat = lookup.as_indices(indices[0])
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        flat = p.where((index >= 0) & (index < size), flat * size + index, math.prod(sizes))
    return lookup.gather(x.reshape((math.prod(sizes), *x.shape[len(sizes) :])), flat)


@rule("index")
def _index(out: Any, x: Value, indices: Sequence[Value | None]) -> Value:
    chosen = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype.kind != "i" for index in chosen.values()):
        raise Unsupported("with a boolean mask")
    front = shapes.transpose(x, [*chosen, *(axis for axis in range(x.ndim) if axis not in chosen)])
    found = _take(front, [p.where(index < 0, index + x.shape[axis], index) for axis, index in chosen.items()])
    first, count = min(chosen), len(broadcast_shape([index.shape for index in chosen.values()]))
    if max(chosen) - first + 1 != len(chosen):
        return found
    return shapes.transpose(found, [*range(count, count + first), *range(count), *range(count + first, found.ndim)])


@rule("gather")
def _gather(out: Any, x: Value, dim: int, index: Value, **_: Any) -> Value:
    grids = [shapes.iota((size, *[1] * (index.ndim - 1 - axis))) for axis, size in enumerate(index.shape)]
    grids[dim] = index
    return _take(x, grids)


@rule("addmm")
def _addmm(out: Any, x: Value, mat1: Value, mat2: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    if beta == alpha == 1 and x.shape == mat2.shape[1:]:
        return products.linear(mat1, mat2.T, x)
    return (mat1 @ mat2) * alpha + x * beta if beta else (mat1 @ mat2) * alpha


def _norm(op: Rule, x: Value, shape: Sequence[int], *affine: Value | None, eps: float) -> Value:
    rows = x.reshape((*x.shape[: x.ndim - len(shape)], math.prod(shape)))
    return op(rows, *(None if part is None else part.reshape(-1) for part in affine), eps=eps).reshape(x.shape)


@rule("layer_norm")
def _layer_norm(
    out: Any,
    x: Value,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    **_: Any,
) -> Value:
    return _norm(norms.layer_norm, x, normalized_shape, weight, bias, eps=eps)


@rule("rms_norm")
def _rms_norm(out: Any, x: Value, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Value:
    return _norm(norms.rms_norm, x, normalized_shape, weight, eps=float(np.finfo(x.dtype).eps) if eps is None else eps)


@rule("native_dropout")
def _native_dropout(out: Any, x: Value, p: float, train: bool | None) -> list[Any]:
    return [dropout.dropout(x, 0 if train is False else p), None]


@rule("scaled_dot_product_attention")
def _attention(
    out: Any,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    heads = _shape(out)[:-2]

    def per_head(x: Value) -> Value:
        if enable_gqa and x.shape[-3] != heads[-1]:
            grouped = (*x.shape[:-2], heads[-1] // x.shape[-3], *x.shape[-2:])
            x = shapes.broadcast_to(x[..., None, :, :], grouped).reshape((*x.shape[:-3], -1, *x.shape[-2:]))
        return shapes.broadcast_to(x, heads + x.shape[-2:])

    # Only a mask that no input can change is looked at.
    if attn_mask is not None and is_constant([attn_mask]):
        mask = attn_mask.numpy()
        seen = mask if mask.dtype == bool else mask == 0
        if mask.dtype == bool or (seen | (mask <= np.finfo(np.float32).min)).all():
            if seen.all():
                attn_mask = None
            elif (seen == np.tri(query.shape[-2], key.shape[-2], dtype=bool)).all():
                attn_mask, is_causal = None, True
    if dropout_p == 1:
        return _full(out, 0)
    return attention.attention(*map(per_head, (query, key, value)), attn_mask, is_causal, scale, 1 - dropout_p)


def _classes_last(x: Value) -> Value:
    return shapes.transpose(x, [0, *range(2, x.ndim), 1]) if x.ndim > 2 else x


@rule("cross_entropy_loss")
def _cross_entropy(
    out: Any,
    x: Value,
    target: Value,
    weight: Value | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Value:
    logits, classes = _classes_last(x), _classes_last(x).shape[-1]
    if target.dtype.kind != "f" and weight is None and not label_smoothing:
        return losses.cross_entropy(logits, target, ignore_index, _REDUCTIONS[reduction])
    surprise = -norms.log_softmax(logits) if weight is None else -norms.log_softmax(logits) * weight
    if target.dtype.kind == "f":
        shares = _classes_last(target) * (1 - label_smoothing) + label_smoothing / classes
        return losses.reduced((surprise * shares).sum(-1), _REDUCTIONS[reduction])
    weights = _target_weights(logits, target, weight, ignore_index)
    each = losses.cross_entropy_rows(logits, target, ignore_index) * weights
    if label_smoothing:
        each = each * (1 - label_smoothing) + p.where(target == ignore_index, 0, surprise.mean(-1)) * label_smoothing
    return losses.reduced(each, _REDUCTIONS[reduction], weights.sum())


def _target_weights(x: Value, target: Value, weight: Value | None, ignore_index: int) -> Value:
    table = shapes.full(x.shape[-1:], 1, x.dtype) if weight is None else weight
    return p.where(target == ignore_index, 0, lookup.gather(table, p.where(target == ignore_index, 0, target)))


@rule("nll_loss nll_loss_nd")
def _nll_loss(
    out: Any,
    x: Value,
    target: Value,
    weight: Value | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
) -> Value:
    x = _classes_last(x)
    weights = _target_weights(x, target, weight, ignore_index)
    picked = p.where((shapes.iota(x.shape[-1]) == target[..., None]) & (target != ignore_index)[..., None], x, 0)
    return losses.reduced(-picked.sum(-1) * weights, _REDUCTIONS[reduction], weights.sum())
