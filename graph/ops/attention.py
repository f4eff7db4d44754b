"""Scaled dot-product attention.

`place` numbers the query rows, over the batch dimensions and the query positions. It gives each
row its position for the causal mask, and its dropout bits: score `(row, key)` has the index
`row * keys + key`, as it would in a whole score tensor passed to `dropout_gen_mask`. If the op sees only a block of
the keys, `key_range` has the first one's position and the number of all.

A row that sees no key gives zeros. Its log-sum-exp is the lowest finite number, so it has no weight where the results
of several blocks are merged.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardwright.common.errors import ShardwrightError
from shardwright.graph import philox
from shardwright.graph.floats import full_type, to_full
from shardwright.graph.ir import Arguments, Array, JointRule, Node, Value, Work
from shardwright.graph.ops.dropout import RANDOM_FLOPS, check_keep_prob, check_seeds
from shardwright.graph.ops.pointwise import FLOAT, cast, promoting
from shardwright.graph.ops.shapes import broadcast_to
from shardwright.graph.place import Place
from shardwright.graph.registry import primitive
from shardwright.graph.signature import Kind, Shape, Shapes, Signature, Term, broadcast_term, labels_of, term_of

RING = "ring"


def repeats_of(q: Shape, k: Shape) -> int:
    """How many heads of queries share each head of keys."""
    return q[-3] // k[-3] if len(q) == len(k) > 2 and q[-3] > k[-3] > 0 and q[-3] % k[-3] == 0 else 1


def per_head(x: Value, repeats: int) -> Value:
    """Keys or values, with each head repeated."""
    if repeats == 1:
        return x
    spread = broadcast_to(x[..., None, :, :], (*x.shape[:-2], repeats, *x.shape[-2:]))
    return spread.reshape(*x.shape[:-3], x.shape[-3] * repeats, *x.shape[-2:])


def by_group(shape: Shape, repeats: int) -> Shape:
    """With the heads that share their keys along a dimension of their own."""
    return (*shape[:-3], shape[-3] // repeats, repeats, *shape[-2:])


def key_range(options: Mapping[str, Any], keys: int) -> tuple[int, int]:
    return options.get("key_range") or (0, keys)


def _signature(shapes: Shapes, _attributes: Mapping[str, Any]) -> Signature:
    q, k, v, mask, step = shapes
    if (repeats := repeats_of(q, k)) > 1 and k[:-1] == v[:-1]:
        spread = [(*x[:-3], q[-3], *x[-2:]) for x in (k, v)]
        return _grouped(_signature([q, *spread, mask, step], {}), repeats)
    if min(map(len, (q, k, v))) < 2 or not (q[:-2] == k[:-2] and k[:-1] == v[:-1] and q[-1] == k[-1]):
        raise ShardwrightError(
            f"q, k and v have shapes {q}, {k} and {v}. "
            "They must be (..., queries, size), (..., keys, size) and (..., keys, any)."
        )
    batch = labels_of(q[:-2])
    rows = batch | {"q": q[-2]}
    inputs = [term_of([*rows, "d"]), term_of([*batch, "k", "d"]), term_of([*batch, "k", "e"])]
    inputs += [] if mask is None else [broadcast_term(mask, rows | {"k": k[-2]})]
    inputs += [] if step is None else [()]
    return Signature(
        tuple(inputs),
        (term_of([*rows, "e"]), term_of(rows)),
        rows | {"k": k[-2], "d": q[-1], "e": v[-1]},
        dict.fromkeys("kde", Kind.WHOLE),
        tuple(rows),
    )


def _grouped(plain: Signature, repeats: int) -> Signature:
    (heads,) = plain.inputs[0][-3]

    def split(term: Term) -> Term:
        return tuple((heads, "r") if dim == (heads,) else dim for dim in term)

    inputs = tuple(term if number in (1, 2) else split(term) for number, term in enumerate(plain.inputs))
    sizes = {**plain.sizes, heads: plain.sizes[heads] // repeats, "r": repeats}
    return Signature(inputs, tuple(map(split, plain.outputs)), sizes, plain.kinds, (*plain.placed[:-1], "r", "q"))


def _ring(node: Node) -> JointRule | None:
    """A mask of floats may hide a whole row with one large number, and its blocks' weights could not then be told."""
    mask = node.op.spread(node.inputs, node.slots)[3]
    return JointRule(RING, ("q",), "k", (1, 2)) if mask is None or mask.dtype == bool else None


def _prepare(arguments: Arguments) -> None:
    promoting("q", "k", "v", at_least=FLOAT)(arguments)
    check_keep_prob(arguments["keep_prob"])
    check_seeds(arguments)
    q, mask = arguments["q"], arguments["mask"]
    if mask is not None and mask.dtype.kind != "b":
        if mask.dtype.kind != "f":
            raise ShardwrightError(f"the mask is {mask.dtype}. Pass booleans, or floats to add to the scores.")
        arguments["mask"] = cast(mask, q.dtype)
    for name in "kv":
        arguments[name] = per_head(arguments[name], repeats_of(q.shape, arguments[name].shape))
    if q.ndim >= 2:
        arguments["queries"] = q.shape[-2]
        if arguments["scale"] is None:
            arguments["scale"] = max(q.shape[-1], 1) ** -0.5


def _mean_seen(queries: int, keys: int, options: Mapping[str, Any]) -> float:
    place, whole = options["place"], max(options["queries"], 1)
    stride = place.runs[-1][1] if queries > 1 and place.runs else 1
    seen = place.offset % whole + 1 - key_range(options, keys)[0] + stride * np.arange(max(queries, 1))
    return float(seen.clip(0, keys).mean())


def _work(passes: int) -> Callable[[Sequence[Shape], Mapping[str, Any]], Work]:
    def work(shapes: Sequence[Shape], attributes: Mapping[str, Any]) -> Work:
        q, k, v = shapes[:3]
        keys: float = k[-2]
        if attributes["causal"]:  # a row sees the keys up to its own position
            keys = _mean_seen(q[-2], k[-2], attributes)
        scores = math.prod(q[:-1]) * keys
        per_score = 24 + (RANDOM_FLOPS if attributes["keep_prob"] < 1 else 0)
        return Work(passes * scores * (q[-1] + v[-1]), scores * per_score)

    return work


def _repeated(x: Array, like: Array) -> Array:
    repeats = repeats_of(like.shape, x.shape)
    return to_full(x if repeats == 1 else x.repeat(repeats, -3))


def _probabilities(q: Array, k: Array, mask: Array | None, step: Any, **options: Any) -> tuple[Array, ...]:
    """The softmax, its log-sum-exp, and the factor that dropout puts on each probability."""
    q, k = to_full(q), _repeated(k, q)
    scores = q @ k.mT * q.dtype.type(options["scale"])
    rows = options["place"].indices().reshape((*q.shape[:-1], 1))
    first, all_keys = key_range(options, k.shape[-2])
    keys = first + np.arange(k.shape[-2])
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if options["causal"]:
        scores = np.where(keys <= rows % max(options["queries"], 1), scores, -np.inf)
    largest = scores.max(-1, keepdims=True, initial=-np.inf)
    largest[largest == -np.inf] = np.finfo(largest.dtype).min
    weights = np.exp(scores - largest)
    total = weights.sum(-1, keepdims=True)
    total[total == 0] = 1
    factor = np.ones((), q.dtype)
    if (keep_prob := options["keep_prob"]) < 1:
        key = (options["seed0"], options["seed1"])
        factor = philox.keep_mask(rows * all_keys + keys, keep_prob, key, int(step)) * (factor / keep_prob)
    return weights / total, (largest + np.log(total))[..., 0], factor


def _gradient(
    g: Value, outs: tuple[Value, Value], q: Value, k: Value, v: Value, mask: Any, step: Value, **options: Any
) -> tuple[Value, ...]:
    arguments = (q, k, v, mask, step, *outs, g, tuple(options.items()))
    return (*attention_grad(*arguments), attention_score_grad(*arguments))


@primitive(
    _signature,
    prepare=_prepare,
    dtypes=lambda inputs, _attributes: [inputs[0].dtype, full_type(inputs[0].dtype)],
    gradient=_gradient,
    work=_work(2),
    half_operands=(0, 1, 2),
    joint=_ring,
    grouped=(1, 2),
)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    keep_prob: float = 1.0,
    seed0: int = 0,
    seed1: int = 0,
    step: Array | None = None,
    place: Place | None = None,
    queries: int | None = None,
    key_range: tuple[int, int] | None = None,
) -> tuple[Array, Array]:
    """softmax(q @ k.T * scale + mask) @ v, with dropout on the softmax.

    A boolean mask is true where a query may look. `scale` defaults to 1 / sqrt(size). Each head of k and v may serve
    several consecutive heads of q.
    """
    options = {"causal": causal, "scale": scale, "keep_prob": keep_prob, "seed0": seed0, "seed1": seed1}
    where = {"place": place, "queries": queries, "key_range": key_range}
    probabilities, log_total, factor = _probabilities(q, k, mask, step, **where, **options)
    return (probabilities * factor) @ _repeated(v, q), log_total


def _grad_signature(of_scores: bool) -> Callable[[Shapes, Mapping[str, Any]], Signature]:
    def rule(shapes: Shapes, attributes: Mapping[str, Any]) -> Signature:
        forward = _signature(shapes[:5], attributes)
        outputs = ((*forward.outputs[1], ("k",)),) if of_scores else forward.inputs[:3]
        return replace(forward, inputs=(*forward.inputs, *forward.outputs, forward.outputs[0]), outputs=outputs)

    return rule


def _grad_work(shapes: Sequence[Shape], attributes: Mapping[str, Any]) -> Work:
    return _work(5)(shapes, dict(attributes["options"]))


def _by_scores(probabilities: Array, factor: Array, v: Array, out: Array, grad: Array) -> Array:
    v, out, grad = _repeated(v, out), to_full(out), to_full(grad)
    return probabilities * (grad @ v.mT * factor - (grad * out).sum(-1, keepdims=True))


@primitive(_grad_signature(of_scores=False), work=_grad_work, many=True, public=False)
def attention_grad(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    step: Array,
    out: Array,
    log_total: Array,
    grad: Array,
    options: tuple,
) -> tuple[Array, Array, Array]:
    """The gradients of q, k and v. `options` are the forward op's attributes."""
    q, grad, repeats = to_full(q), to_full(grad), repeats_of(q.shape, k.shape)
    probabilities, _, factor = _probabilities(q, k, mask, step, **dict(options))
    by_product = _by_scores(probabilities, factor, v, out, grad) * q.dtype.type(dict(options)["scale"])
    by_k, by_v = by_product.mT @ q, (probabilities * factor).mT @ grad
    if repeats > 1:
        by_k, by_v = (x.reshape(by_group(x.shape, repeats)).sum(-3) for x in (by_k, by_v))
    return by_product @ _repeated(k, q), by_k, by_v


@primitive(
    _grad_signature(of_scores=True),
    dtypes=lambda inputs, _attributes: [full_type(inputs[0].dtype)],
    work=lambda shapes, attributes: _work(2)(shapes, dict(attributes["options"])),
    public=False,
)
def attention_score_grad(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    step: Array,
    out: Array,
    log_total: Array,
    grad: Array,
    options: tuple,
) -> Array:
    """The gradient of the scores, which only a learnt mask needs."""
    probabilities, _, factor = _probabilities(q, k, mask, step, **dict(options))
    return _by_scores(probabilities, factor, v, out, grad)
