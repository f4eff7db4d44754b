"""Mixtures of experts: each token is multiplied by the matrices of the experts that it was routed to.

A rank that holds some of the experts gives zeros for the tokens that go to others, as `embedding` does for rows. The
result is a partial sum, so no message's size depends on the routing, and an expert with no token needs no care.
Where tokens are instead sent to their experts (`program/dispatch.py`), they arrive in a buffer with room to spare.
`occupancy` is the share of its rows that even routing fills, which only prices read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardwright.common.errors import ShardwrightError, suggest
from shardwright.graph.autodiff import gradients
from shardwright.graph.floats import full_type, to_full
from shardwright.graph.ir import Arguments, Array, JointRule, Node, Value, Work
from shardwright.graph.ops.activations import gelu, relu, silu
from shardwright.graph.ops.lookup import as_indices, positions_in, to_check
from shardwright.graph.ops.matmuls import as_rows, matmul
from shardwright.graph.ops.pointwise import FLOAT, convert, promoting, square, where
from shardwright.graph.ops.shapes import broadcast_to, identity, iota, stack, unstack
from shardwright.graph.place import Place
from shardwright.graph.registry import composite, primitive
from shardwright.graph.signature import Kind, Shape, Shapes, Signature, broadcast_shape, parse

ALL_TO_ALL = "all-to-all"
ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, "tanh"),
    "relu": relu,
    "relu_squared": lambda x: square(relu(x)),
}


def _routes(indices: Array, leading: Shape, place: Place | None) -> Iterator[tuple[int, tuple[Array, ...]]]:
    """Each expert of this slice that has tokens, and where they are."""
    assert place is not None
    flat = np.broadcast_to(indices, leading).ravel()
    for expert, number in enumerate(place.indices()):
        if (found := np.flatnonzero(flat == number)).size:
            yield expert, np.unravel_index(found, leading)


def _spread(x: Array, leading: Shape) -> Array:
    return np.broadcast_to(x, leading + x.shape[-1:])


def _routed_work(rows: int, matrices: Shape, attributes: Mapping[str, Any]) -> Work:
    """For even routing: the slice's share of the tokens, each copied in and out."""
    count, outputs, inputs = matrices
    routed = rows * attributes["occupancy"] * count / max(attributes["place"].whole, 1)
    moved = (math.prod(matrices), 3 * routed * inputs, 3 * routed * outputs, rows * outputs)
    return Work(matrix_flops=2 * routed * outputs * inputs, elements_moved=moved)


def _linear_work(shapes: Sequence[Shape], attributes: Mapping[str, Any]) -> Work:
    return _routed_work(math.prod(broadcast_shape([shapes[0][:-1], shapes[2]])), shapes[1], attributes)


def _outer_work(shapes: Sequence[Shape], attributes: Mapping[str, Any]) -> Work:
    matrices = (attributes["count"], shapes[0][-1], shapes[1][-1])
    work = _routed_work(math.prod(shapes[0][:-1]), matrices, attributes)
    stack_elements, *rows, _ = work.elements_moved
    return work._replace(elements_moved=(stack_elements * (len(shapes) - 2), *rows))


def _is_routed(indices: Value, count: int, place: Place | None) -> Value:
    """With a dimension for the experts, and then one of size 1, after the indices' own."""
    return positions_in(indices, place)[..., None, None] == iota((count, 1))


def _linear_by_masking(x: Value, weight: Value, indices: Value, place: Place | None, **_: float) -> Value:
    """Every expert's product for every token, of which one is kept."""
    count, outputs, inputs = weight.shape
    products = matmul(as_rows(x), weight.reshape(count * outputs, inputs).T).reshape(*x.shape[:-1], count, outputs)
    return convert(where(_is_routed(indices, count, place), convert(products, full_type(x.dtype)), 0).sum(-2), x.dtype)


def _outer_by_masking(grad: Value, x: Value, indices: Value, count: int, place: Place | None, **_: object) -> Value:
    leading, outputs, dtype = grad.shape[:-1], grad.shape[-1], full_type(x.dtype)
    masked = where(_is_routed(indices, count, place), convert(grad, dtype)[..., None, :], 0)
    rows = as_rows(broadcast_to(convert(x, dtype), leading + x.shape[-1:]))
    return matmul(masked.reshape(math.prod(leading), count * outputs).T, rows).reshape(count, outputs, x.shape[-1])


def _linear_gradient(
    g: Value, out: Any, x: Value, weight: Value, indices: Value, **routing: Any
) -> tuple[Value, Value]:
    by_x = routed_linear(g, weight.transpose(1, 2), indices, **routing)
    return by_x, routed_outer(g, x, indices, weight.shape[0], **routing)


def _prepare_linear(arguments: Arguments) -> None:
    promoting("x", "weight", at_least=FLOAT)(arguments)
    arguments["indices"] = as_indices(arguments["indices"])


@primitive(
    "... i, e:looked_up o i, ... -> ... o",
    prepare=_prepare_linear,
    gradient=_linear_gradient,
    expansion=_linear_by_masking,
    work=_linear_work,
    integers=("indices",),
    indices=lambda node: to_check(node.inputs[2], node.inputs[1].shape[0]),
    linear_in=((0,), (1,)),
    half_operands=(0, 1),
)
def routed_linear(x: Array, weight: Array, indices: Array, place: Place | None = None, occupancy: float = 1.0) -> Array:
    """Each row of x times the transpose of the matrix that its index picks from a stack. Rows and indices broadcast."""
    leading = (1, *np.broadcast_shapes(x.shape[:-1], indices.shape))
    out = np.zeros((*leading, weight.shape[1]), full_type(x.dtype))
    for expert, tokens in _routes(indices, leading, place):
        out[tokens] = to_full(_spread(x, leading)[tokens]) @ to_full(weight[expert]).T
    return out[0]


def _outer_signature(shapes: Shapes, attributes: Mapping[str, Any]) -> Signature:
    forward = routed_linear.signature([shapes[1], (attributes["count"], shapes[0][-1], shapes[1][-1]), shapes[2]], {})
    x, weight, indices = forward.inputs
    return Signature(
        (forward.outputs[0], x, indices), (weight,), forward.sizes, dict.fromkeys(forward.sizes, Kind.WHOLE)
    )


@primitive(
    _outer_signature,
    prepare=promoting("grad", "x"),
    dtypes=lambda inputs, _attributes: [full_type(inputs[0].dtype)],
    expansion=_outer_by_masking,
    work=_outer_work,
    public=False,
)
def routed_outer(
    grad: Array,
    x: Array,
    indices: Array,
    count: int,
    place: Place | None = None,
    occupancy: float = 1.0,
    total: Array | None = None,
) -> Array:
    """The gradient of `routed_linear`'s stack of so many matrices. A program may add it to a `total` in place."""
    leading = (1, *grad.shape[:-1])
    out = np.zeros((count, grad.shape[-1], x.shape[-1]), full_type(x.dtype))
    for expert, tokens in _routes(indices, leading, place):
        np.matmul(to_full(grad[None][tokens]).T, to_full(_spread(x, leading)[tokens]), out[expert])
    return out if total is None else out + total


_EXPERTS = parse("... d:whole, ... k, ... k, e:looked_up g:whole h d, e o h -> ... o, ... k g h")


def _experts_signature(shapes: Shapes, attributes: Mapping[str, Any]) -> Signature:
    signature = _EXPERTS(shapes, attributes)
    if signature.sizes["g"] not in (1, 2) or not shapes[0][:-1] == shapes[1][:-1] == shapes[2][:-1]:
        raise ShardwrightError(
            f"x, indices, weights and up have shapes {', '.join(map(str, shapes[:4]))}. They must be (..., width), "
            "(..., k), (..., k) and (experts, 1 or 2, hidden, width)."
        )
    return replace(signature, kinds={**signature.kinds, "k": Kind.SUMMED, "h": Kind.SUMMED})


def _prepare_experts(arguments: Arguments) -> None:
    if (name := arguments["activation"]) not in ACTIVATIONS:
        raise ShardwrightError(f"there is no activation {name!r}. {suggest(str(name), ACTIVATIONS)}")
    promoting("x", "up", "down", at_least=FLOAT)(arguments)
    arguments["indices"] = as_indices(arguments["indices"])
    arguments["weights"] = convert(arguments["weights"], full_type(arguments["x"].dtype))


def _all_to_all(node: Node) -> JointRule:
    tokens = tuple(label for dim in node.signature.inputs[0][:-1] for label in dim)
    return JointRule(ALL_TO_ALL, tokens, "e", (3, 4))


def _as_stack(up: Value) -> Value:
    count, parts, hidden, width = up.shape
    return up.reshape(count, parts * hidden, width)


def _activated(parts: Sequence[Value], weights: Value, activation: str) -> Value:
    """The routing weights enter before the second product, so their gradient does not need its result."""
    first, *gated = parts
    return math.prod(gated, start=ACTIVATIONS[activation](first)) * weights[..., None]


def _total(x: Value) -> Value:
    """Over a token's experts."""
    return x[..., 0, :] if x.shape[-2] == 1 else x.sum(-2)


def _experts_gradient(
    g: Value,
    outs: Sequence[Value],
    x: Value,
    indices: Value,
    weights: Value,
    up: Value,
    down: Value,
    activation: str,
    **routing: Any,
) -> tuple[Value | None, ...]:
    by_each = broadcast_to(g[..., None, :], (*indices.shape, g.shape[-1]))
    by_active = routed_linear(by_each, down.transpose(1, 2), indices, **routing)  # first, so that the rest is one loop
    sources = [*(identity(convert(part, weights.dtype)) for part in unstack(outs[1], -2)), identity(weights)]
    active = _activated(sources[:-1], sources[-1], activation)
    *by_parts, by_weights = (
        y for y in gradients([active], [convert(by_active, weights.dtype)], sources) if y is not None
    )
    by_rows = stack([convert(part, x.dtype) for part in by_parts], -2).reshape(
        *indices.shape, up.shape[1] * up.shape[2]
    )
    active = convert(active, x.dtype)
    by_x, by_up = _linear_gradient(by_rows, None, x[..., None, :], _as_stack(up), indices, **routing)
    by_down = routed_outer(by_each, active, indices, down.shape[0], **routing)
    return _total(by_x), None, by_weights, by_up.reshape(up.shape), by_down


@composite(
    _experts_signature,
    prepare=_prepare_experts,
    gradient=_experts_gradient,
    integers=("indices",),
    indices=lambda node: to_check(node.inputs[1], node.inputs[3].shape[0]),
    half_operands=(0, 3, 4),
    joint=_all_to_all,
)
def experts(
    x: Value,
    indices: Value,
    weights: Value,
    up: Value,
    down: Value,
    activation: str = "silu",
    place: Place | None = None,
    occupancy: float = 1.0,
) -> tuple[Value, Value]:
    """For each token, the weighted sum of the k two-layer experts that its indices name.

    `up` is (experts, 1, hidden, width), or (experts, 2, hidden, width) for gated experts, whose activated first half
    multiplies the second. `down` is (experts, outputs, hidden). The activation is "silu", "gelu", "gelu_tanh", "relu"
    or "relu_squared".
    """
    hidden = routed_linear(x[..., None, :], _as_stack(up), indices, place, occupancy)
    hidden = hidden.reshape(indices.shape + up.shape[1:3])
    active = convert(
        _activated([convert(part, weights.dtype) for part in unstack(hidden, -2)], weights, activation), x.dtype
    )
    return convert(_total(routed_linear(active, down, indices, place, occupancy)), x.dtype), hidden
