"""Note the runs of instructions for which a GPU's library has one call: convolutions, and matmuls with a bias.

The instructions stay, and are what is priced and given memory. The runtime times the library against them.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardwright.graph.floats import kind_of
from shardwright.graph.ir import Node, Op, OpForm, Origin
from shardwright.graph.ops.convolution import CONVOLUTIONS, has_whole_images
from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.ops.pointwise import add, cast
from shardwright.graph.place import merge_runs
from shardwright.program import ops
from shardwright.program.instructions import Access, Action, Buffer, Instruction, KernelCall, Life, Loop, accesses_of
from shardwright.program.views import regroup

WHOLE = {op: replace(op, form=OpForm.PRIMITIVE) for op in CONVOLUTIONS}
"""For each op, a twin that is left whole until it is lowered."""
START = KernelCall(ops.equivalent, (), {}, (), (), Origin())

_SMOOTH = ("add", "mul", "square", "cube", "pow", "tanh")  # formulas of these that agree at many points are equal
_POINTS = np.concatenate([np.linspace(-6, 6, 97), [-1e4, -50, 50, 1e4]])
_GELU = _POINTS / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (_POINTS + 0.044715 * _POINTS**3)))
# The library's ReLU is left out, because its header does not say that a NaN stays one.
_EPILOGUES = {("sum",): "BIAS", ("gelu",): "GELU_BIAS", ("gelu", "sum"): "GELU_AUX_BIAS"}


def is_candidate(node: Node) -> bool:
    return (
        node.op in WHOLE
        and has_whole_images(node.attributes.get("stretches"))
        and all(x.size and kind_of(x.dtype) == "f" for x in (*node.inputs, *node.outputs))
    )


def _note(op: Op, attributes: Mapping[str, Any], arrays: Sequence[Access], operands: int, at: Origin) -> KernelCall:
    meaning = {"meant": op, "attributes": attributes, "operands": operands, "count": 2}
    return KernelCall(ops.equivalent, (), meaning, tuple(arrays), (), at)


def end_of(node: Node, arrays: Sequence[Access]) -> KernelCall:
    op = next(op for op, twin in WHOLE.items() if twin is node.op)
    return _note(op, node.attributes, arrays, len(node.inputs), node.origin)


def meant_by(note: KernelCall) -> KernelCall:
    op, attributes, count = (note.attributes[key] for key in ("meant", "attributes", "operands"))
    return KernelCall(op, tuple(range(count)), attributes, note.inputs[:count], note.inputs[count:], note.origin)


def noted(instructions: Sequence[Instruction], wanted: Collection[Buffer]) -> list[Instruction]:
    """Each note gets the count of the instructions since its `START`, and matmuls with epilogues get notes."""
    uses = Counter(x.buffer for instruction in instructions for x in accesses_of(instruction))
    found: list[Instruction] = []
    start = 0
    for x in instructions:
        if x is START:
            start = len(found)
        elif isinstance(x, KernelCall):
            is_end = x.op is ops.equivalent
            found.append(x._replace(attributes={**x.attributes, "count": len(found) - start}) if is_end else x)
        else:
            before = found[-1] if found else None
            found.append(x)
            if isinstance(before, KernelCall) and before.op is matmul and x.origin.phase != "update":
                product = before.outputs[0].buffer
                if uses[product] == 2 and product.life is Life.TEMPORARY and product not in wanted:
                    found += filter(None, [_with_epilogue(before, x)])
    return found


def _as_matrix(x: Access, shape: tuple[int, ...]) -> Access | None:
    dims = regroup(merge_runs(zip(x.shape, x.strides, strict=True)), shape)
    if dims is None or any(len(dim) != 1 for dim in dims) or dims[1][0][1] != 1:
        return None
    return x._replace(shape=shape, strides=(dims[0][0][1], 1))


def _with_epilogue(call: KernelCall, loop: Loop) -> KernelCall | None:
    """If all that the loop does is to add a bias to the product's rows, and maybe take the tanh form of GELU."""
    (product,), bias = call.outputs, None
    if len(product.shape) != 2 or np.prod(loop.sizes) != np.prod(product.shape) or not call.inputs[0].shape[-1]:
        return None
    values: list[Any] = []  # "product", "bias", or what a statement gives where the sum is `_POINTS`
    stored: list[tuple[str, Access]] = []
    for line in loop.body:
        arguments, access = [values[i] for i in line.arguments], loop.accesses[line.access]
        names, matrix = sorted(x for x in arguments if isinstance(x, str)), _as_matrix(access, product.shape)
        if line.per_row or kind_of(line.dtype) != "f":
            return None
        if line.action is Action.LOAD and matrix == product:
            values.append("product")
        elif line.action is Action.LOAD and access.buffer.data is not None and access.buffer.count == 1:
            values.append(float(access.buffer.data.item()))
        elif line.action is Action.LOAD and bias is None and matrix and not matrix.strides[0]:
            values.append("bias")
            bias = matrix._replace(shape=matrix.shape[1:], strides=(1,))
        elif line.op is cast and line.dtype.itemsize >= product.buffer.dtype.itemsize:
            values.append(arguments[0])
        elif line.op is add and names == ["bias", "product"]:
            values.append(_POINTS)
        elif line.action is Action.APPLY and line.op and line.op.name in _SMOOTH and not names:
            with np.errstate(all="ignore"):
                values.append(line.op.function(*map(np.asarray, arguments)))
        elif line.action is Action.STORE and matrix and line.dtype == product.buffer.dtype and not names:
            is_gelu = np.allclose(arguments[0], _GELU, 1e-6, 1e-6)
            stored.append(("sum" if arguments[0] is _POINTS else "gelu" if is_gelu else "", matrix))
            values.append(None)
        else:
            return None
    stored.sort(key=lambda pair: pair[0])
    if bias is None or (epilogue := _EPILOGUES.get(tuple(name for name, _ in stored))) is None:
        return None
    return _note(matmul, {"epilogue": epilogue}, [*call.inputs, bias, *(x for _, x in stored)], 3, call.origin)
