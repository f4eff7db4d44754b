"""Ops that have no CUDA kernel, written with ops that have one. Each function takes its op's parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shardwright.graph.floats import full_type, kind_of
from shardwright.graph.ir import Node, Value
from shardwright.graph.ops.attention import (
    attention,
    attention_grad,
    attention_score_grad,
    by_group,
    key_range,
    per_head,
    repeats_of,
)
from shardwright.graph.ops.dropout import dropout_gen_mask
from shardwright.graph.ops.experts import routed_linear, routed_outer
from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.ops.pointwise import cast, convert, exp, log, where
from shardwright.graph.ops.reductions import reduce_max
from shardwright.graph.ops.scatter import fold_rows
from shardwright.graph.ops.shapes import iota
from shardwright.graph.ops.sorting import argsort
from shardwright.graph.place import Place, merge_runs

_LARGEST_HEAD, _LARGEST_HEAD_BYTES = 256, 1024  # what fits in a block's registers and shared memory
_WITH_KERNELS = (argsort, fold_rows, routed_linear, routed_outer)  # so their expansions are not needed


def substitute(node: Node) -> Callable[..., Any] | None:
    if node.op in _ATTENTION and not has_attention_kernel(node, node.inputs[0].dtype):
        return _ATTENTION[node.op]
    if node.op is matmul and kind_of(node.inputs[0].dtype) != "f":
        return _integer_matmul
    return None if node.op in _WITH_KERNELS else _ALWAYS.get(node.op, node.op.expansion)


def expansion_of(op: Any) -> Callable[..., Any] | None:
    return _ATTENTION.get(op) or _ALWAYS.get(op, op.expansion)


def has_attention_kernel(node: Node, dtype: np.dtype) -> bool:
    q, _, v = node.inputs[:3]
    size = max(q.shape[-1], v.shape[-1])
    return size <= _LARGEST_HEAD and size * dtype.itemsize <= _LARGEST_HEAD_BYTES


def _integer_matmul(a: Value, b: Value, **_: bool) -> Value:
    return cast((a[..., None] * b[..., None, :, :]).sum(-2), a.dtype)


def _product(a: Value, b: Value, dtype: np.dtype) -> Value:
    """In float32 or wider, as the attention kernels add up."""
    return convert(matmul(convert(a, full_type(a.dtype)), convert(b, full_type(b.dtype))), dtype)


def _probabilities(
    q: Value, k: Value, mask: Value | None, step: Value, options: Mapping[str, Any]
) -> tuple[Value, Value, Any]:
    """The softmax, its log-sum-exp, and the factor that dropout puts on each probability."""
    place, keys, keep_prob = options["place"], k.shape[-2], options["keep_prob"]
    (first, all_keys), k = key_range(options, keys), per_head(k, repeats_of(q.shape, k.shape))
    scores = _product(q, k.transpose(-1, -2), full_type(q.dtype)) * options["scale"]
    if mask is not None:
        scores = where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if options["causal"]:
        positions = iota(q.shape[:-1], place=place) % max(options["queries"], 1)
        scores = where(iota((keys,)) <= positions[..., None] - first, scores, -np.inf)
    largest = reduce_max(scores, -1, True)
    largest = where(largest == -np.inf, np.finfo(largest.dtype).min, largest)
    weights = exp(scores - largest)
    total = weights.sum(-1, True)
    total = where(total == 0, 1, total)
    factor: Any = 1
    if keep_prob < 1:
        runs = merge_runs([*((size, stride * all_keys) for size, stride in place.runs), (keys, 1)])
        of_scores = Place(place.offset * all_keys + first, runs, place.whole * all_keys)
        keep = dropout_gen_mask(scores.shape, keep_prob, options["seed0"], options["seed1"], step, of_scores)
        factor = cast(keep, scores.dtype) / keep_prob
    return weights / total, (largest + log(total))[..., 0], factor


def _attention(q: Value, k: Value, v: Value, mask: Value | None, step: Value, **options: Any) -> tuple[Value, Value]:
    probabilities, log_total, factor = _probabilities(q, k, mask, step, options)
    return _product(probabilities * factor, per_head(v, repeats_of(q.shape, v.shape)), q.dtype), log_total


def _by_scores(probabilities: Value, factor: Any, v: Value, out: Value, grad: Value) -> Value:
    dtype, v = probabilities.dtype, per_head(v, repeats_of(out.shape, v.shape))
    mean = (convert(grad, dtype) * out).sum(-1, True)
    return probabilities * (_product(grad, v.transpose(-1, -2), dtype) * factor - mean)


def _attention_grad(
    q: Value, k: Value, v: Value, mask: Value | None, step: Value, out: Value, grad: Value, options: tuple, **_: Value
) -> tuple[Value, ...]:
    probabilities, _total, factor = _probabilities(q, k, mask, step, dict(options))
    by_product = _by_scores(probabilities, factor, v, out, grad) * dict(options)["scale"]
    repeats, pairs = repeats_of(q.shape, k.shape), ((by_product, q), (probabilities * factor, grad))
    shared = [_product(a.transpose(-1, -2), b, full_type(q.dtype)) for a, b in pairs]
    shared = [x.reshape(by_group(x.shape, repeats)).sum(-3) for x in shared] if repeats > 1 else shared
    return _product(by_product, per_head(k, repeats), q.dtype), *(convert(x, q.dtype) for x in shared)


def _attention_score_grad(
    q: Value, k: Value, v: Value, mask: Value | None, step: Value, out: Value, grad: Value, options: tuple, **_: Value
) -> Value:
    probabilities, _total, factor = _probabilities(q, k, mask, step, dict(options))
    return _by_scores(probabilities, factor, v, out, grad)


_ATTENTION: dict[object, Callable[..., Any]] = {attention: _attention, attention_grad: _attention_grad}
_ALWAYS: dict[object, Callable[..., Any]] = {attention_score_grad: _attention_score_grad}
