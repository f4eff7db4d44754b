"""What a back end makes of an op: whether it is expanded there, and in which types its kernel works."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any

import numpy as np

from shardwright.common.errors import ShardwrightError
from shardwright.graph import registry
from shardwright.graph.evaluate import Substitute, evaluate, expand
from shardwright.graph.floats import full_type
from shardwright.graph.ir import OPS, Constant, Node, Op, OpForm, Placeholder, Value, nodes_of
from shardwright.graph.ops.attention import attention, attention_grad, attention_score_grad
from shardwright.graph.ops.collective import all_reduce
from shardwright.graph.ops.depthwise import DEPTHWISE
from shardwright.graph.ops.experts import routed_linear, routed_outer
from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.ops.small_filters import SMALL_FILTERS
from shardwright.graph.tracing import tracing
from shardwright.program import equivalents, ops, substitutes
from shardwright.program.target import Target

Inference = Callable[[Node], tuple[Sequence[np.dtype], Sequence[np.dtype]]]


def _in_full_types(node: Node) -> tuple[list[np.dtype], list[np.dtype]]:
    return [full_type(x.dtype) for x in node.inputs], [full_type(x.dtype) for x in node.outputs]


def _for_matmul(node: Node) -> tuple[list[np.dtype], list[np.dtype]]:
    """A thin one reads its matrix as it is stored, and one that is packed reads both operands so."""
    (a, b), (taken, made) = node.inputs, _in_full_types(node)
    if ops.is_thin(a.shape, b.shape):
        return [taken[0], b.dtype], made
    is_packed = a.dtype == b.dtype and min(node.outputs[0].shape[-2:]) >= ops.LEAST_PACKED_SIDE
    return [a.dtype, b.dtype] if is_packed else taken, made


def _for_experts(node: Node) -> tuple[list[np.dtype], list[np.dtype]]:
    return [x.dtype for x in node.inputs], _in_full_types(node)[1]


def _for_attention(node: Node) -> tuple[list[np.dtype], list[np.dtype]]:
    """A lone query reads the keys and values as they are stored."""
    (q, k, v, *_), (taken, made) = node.inputs, _in_full_types(node)
    return [taken[0], k.dtype, v.dtype, *taken[3:]] if ops.is_one_query(q.shape, node.attributes) else taken, made


INFERENCE: dict[Target, dict[Op, Inference]] = {
    Target.CPU: {
        matmul: _for_matmul,
        routed_linear: _for_experts,
        attention: _for_attention,
        **dict.fromkeys((attention_grad, attention_score_grad, *DEPTHWISE, *SMALL_FILTERS), _in_full_types),
    },
    Target.CUDA: {},
}
"""Where a back end's kernel reads or writes other types than the op's record says. Lowering converts around it."""


def substitute_for(target: Target) -> Substitute | None:
    listed = _expansion_list(os.environ.get("SHARDWRIGHT_EXPAND", ""))
    return partial(_substitute, target, listed) if listed or not target.can.runs_numpy else None


@cache
def _expansion_list(text: str) -> dict[Op, bool]:
    """For debugging: "attention,-layer_norm" expands the first, and keeps the second whole."""
    listed = {}
    for word in filter(None, map(str.strip, text.split(","))):
        name = word.lstrip("+-")
        op, wanted = OPS.get(name) or registry.get(name), not word.startswith("-")
        if op.form is OpForm.INLINE or (wanted and op.form is OpForm.PRIMITIVE and not substitutes.expansion_of(op)):
            why = "is replaced by other ops as the model is traced" if op.form is OpForm.INLINE else "has no expansion"
            raise ShardwrightError(f"SHARDWRIGHT_EXPAND names {op.name}, which {why}. Leave it out.")
        listed[op] = wanted
    return listed


def _substitute(target: Target, listed: dict[Op, bool], node: Node) -> Callable[..., Any] | None:
    op, wanted = node.op, listed.get(node.op)
    if op is routed_outer and len(node.inputs) == len(op.operands):  # only its kernel adds in place
        return None
    if target.can.has_libraries and wanted is None and equivalents.is_candidate(node):
        return partial(_as_one_node, equivalents.WHOLE[op], node)
    if op.form is not OpForm.PRIMITIVE:
        keeps = wanted is False and all(part.op is not all_reduce for part in _parts(node, op.function, None))
        return partial(_as_one_node, _unexpanded(op), node) if keeps else None
    if wanted is not None:
        return substitutes.expansion_of(op) if wanted else None
    function = None if target.can.runs_numpy else substitutes.substitute(node)
    if function is None or op.has_kernels:
        return function
    # Half an expansion would leave the host in the step all the same, and be slower than the op's own function.
    parts = _parts(node, function, partial(_substitute, target, {**listed, op: False}))
    return function if all(part.op.has_kernels for part in parts) else None


def _parts(node: Node, function: Callable[..., Any], substitute: Substitute | None) -> list[Node]:
    with tracing():
        results = node.op.run(
            [Placeholder("", x.shape, x.dtype) for x in node.inputs], node.slots, node.attributes, function
        )
    return nodes_of(expand(results, substitute))


@cache
def _unexpanded(op: Op) -> Op:
    @wraps(op.function)
    def in_numpy(**arguments: Any) -> Any:
        arrays = {name: arguments[name] for name in op.operands if arguments[name] is not None}
        values = {name: list(map(Constant, x)) if op.variadic else Constant(x) for name, x in arrays.items()}
        with tracing():
            result = op.function(**(arguments | values))
        return evaluate(result if isinstance(result, tuple | list) else [result])

    return replace(op, function=in_numpy, form=OpForm.PRIMITIVE, has_kernels=False)


def _as_one_node(twin: Op, node: Node, **arguments: Any) -> tuple[Value, ...]:
    op = node.op
    inputs = arguments[op.operands[0]] if op.variadic else [arguments[op.operands[slot]] for slot in node.slots]
    dtypes = [x.dtype for x in node.outputs]
    return Node(twin, tuple(inputs), node.slots, node.attributes, node.signature, dtypes).outputs
