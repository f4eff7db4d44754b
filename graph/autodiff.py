"""Reverse-mode differentiation. Gradients are ordinary ops, so they fuse and expand like any other."""

from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from shardwright.graph.floats import full_type, is_half, kind_of
from shardwright.graph.ir import Constant, Node, Value, nodes_of
from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.ops.pointwise import convert
from shardwright.graph.ops.reductions import sum_to_shape
from shardwright.graph.ops.shapes import add_slice, full, identity, pad, reshape, transpose, zeros_like
from shardwright.graph.tracing import tracing


def depending_on(nodes: Iterable[Node], sources: Iterable[Value]) -> set[Value]:
    """The values through which a gradient could flow back to the sources."""
    active = set(sources)
    for node in nodes:
        if node.op.differentiable and not active.isdisjoint(node.inputs):
            active.update(value for value in node.outputs if kind_of(value.dtype) == "f")
    return active


def input_gradients(
    node: Node,
    grads: Sequence[Value | None],
    inputs: Sequence[Value] | None = None,
    outputs: Sequence[Value] | None = None,
) -> list[Value | None]:
    """A gradient for each input, from those of the outputs.

    `inputs` and `outputs` are other copies of the node's for the gradient to read, such as weights that
    were gathered again. A half-precision input's gradient may be float32.
    """
    op, inputs, outputs = node.op, node.inputs if inputs is None else inputs, outputs or node.outputs
    if op.gradient is None:
        # Fresh names keep an input that is passed twice from getting its gradient twice.
        names = [_renamed(value) for value in inputs]
        return gradients(op.run(names, node.slots, node.attributes), grads, names)
    grad: object = grads[0]
    if op.many:
        grad = [zeros_like(out) if g is None else g for g, out in zip(grads, node.outputs, strict=True)]
    out = outputs if op.many or len(outputs) > 1 else outputs[0]
    found = op.gradient(grad, out, *op.spread(inputs, node.slots), **node.attributes)
    results = [found[slot] if slot < len(found) else None for slot in node.slots]
    return [
        None if result is None or kind_of(value.dtype) != "f" else sum_to_shape(result, value.shape)
        for result, value in zip(results, inputs, strict=True)
    ]


def _renamed(value: Value) -> Value:
    return identity(value) if kind_of(value.dtype) == "f" else value


def gradients(
    outputs: Sequence[Value], grads: Sequence[Value | None], sources: Collection[Value]
) -> list[Value | None]:
    """The sources' gradients, given the outputs'. None stands for zero."""
    nodes = nodes_of(outputs, sources)
    active = depending_on(nodes, (value for value in sources if kind_of(value.dtype) == "f"))
    totals: dict[Value, Value] = {}

    def collect(values: Iterable[Value], found: Iterable[Value | None]) -> None:
        for value, grad in zip(values, found, strict=True):
            if grad is not None and value in active:
                totals[value] = accumulate(totals.get(value), grad)

    collect(outputs, grads)
    with tracing(follows_extents=False):
        for node in reversed(nodes):
            incoming = [totals.get(value) for value in node.outputs]
            if any(grad is not None for grad in incoming):
                collect(node.inputs, input_gradients(node, incoming))
    return [totals.get(value) for value in sources]


def pulled_back(function: Callable[[Value], Value], shape: tuple[int, ...], grad: Value) -> Value:
    """The gradient of a linear function of a tensor of this shape."""
    source = identity(full(shape, 0, grad.dtype))
    (found,) = gradients([function(source)], [grad], [source])
    return source if found is None else found


def accumulate(total: Value | None, grad: Value) -> Value:
    """`total + grad`, unrounded. A gradient that is scattered into zeros is scattered into the total instead."""
    if total is None:
        return grad
    if (found := _with_slice_added(convert(total, full_type(total.dtype)), grad)) is not None:
        return found
    total, grad = (convert(x, full_type(x.dtype)) for x in (total, grad))
    for base, sparse in ((total, grad), (grad, total)):
        node = sparse.node
        if node and node.op.updates is not None and _is_zero(node.inputs[node.op.updates]):
            inputs = tuple(base if i == node.op.updates else x for i, x in enumerate(node.inputs))
            return node.op.node(inputs, node.slots, node.attributes).outputs[0]
    return total + grad


def _with_slice_added(total: Value, grad: Value) -> Value | None:
    """If the gradient is a small slice among zeros. A loop that reads a sequence step by step has one for each step,
    and adding them whole would take the square of its length."""
    node = grad.node
    if node is not None and node.op in (identity, reshape):
        found = _with_slice_added(reshape(total, node.inputs[0].shape), node.inputs[0])
        return None if found is None else reshape(found, total.shape)
    if node is not None and node.op is transpose:
        found = _with_slice_added(transpose(total, np.argsort(node.attributes["perm"]).tolist()), node.inputs[0])
        return None if found is None else transpose(found, node.attributes["perm"])
    if node is None or node.op is not pad or node.attributes["value"] or not 0 < 2 * node.inputs[0].size <= grad.size:
        return None
    return add_slice(total, convert(node.inputs[0], total.dtype), node.attributes["axis"], node.attributes["before"])


def in_type(grad: Value, dtype: np.dtype) -> Value:
    """A gradient in another type. A half-precision matmul makes it in that type, from its unrounded sums."""
    node = grad.node
    if node is None or is_half(grad.dtype) == is_half(dtype):
        return convert(grad, dtype)
    if node.op.is_view:
        return node.op.node((in_type(node.inputs[0], dtype),), node.slots, node.attributes).outputs[0]
    if node.op is matmul and (not is_half(dtype) or node.inputs[0].dtype == dtype):
        return Node(matmul, node.inputs, node.slots, node.attributes, node.signature, [dtype]).outputs[0]
    return convert(grad, dtype)


def _is_zero(value: Value) -> bool:
    while value.node and value.node.op.is_view:
        value = value.node.inputs[0]
    return isinstance(value, Constant) and not value.data.any()
