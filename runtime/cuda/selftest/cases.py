"""The small computations by which each kind of kernel is judged, with NumPy's results.

Their sizes give more than one tile or block, and leave the last one partly filled.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright.graph.autodiff import in_type
from shardwright.graph.evaluate import evaluate
from shardwright.graph.floats import FLOAT32, as_dtype, full_type, kind_of
from shardwright.graph.ir import OPS, STEP, Origin, Placeholder, Value
from shardwright.graph.ops.activations import gelu
from shardwright.graph.ops.attention import attention, attention_grad
from shardwright.graph.ops.convolution import convolution
from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.ops.pointwise import cast, convert
from shardwright.graph.ops.shapes import iota
from shardwright.graph.ops.windows import Window
from shardwright.graph.tracing import tracing
from shardwright.program import ops
from shardwright.program.instructions import Access, Action, Buffer, Instruction, Life, Loop, Statement
from shardwright.program.lower import Lowering
from shardwright.program.target import Target
from shardwright.program.views import View
from shardwright.runtime.cuda import forms
from shardwright.runtime.cuda.forms import KernelKind
from shardwright.runtime.cuda.vendor import sites

_STEP = np.array(5, np.int64)


class Case(NamedTuple):
    instructions: list[Instruction]
    given: list[tuple[Access, np.ndarray]]
    expected: list[tuple[Access, np.ndarray]]


def _numbers(dtype: Any, *shape: int) -> np.ndarray:
    dtype, random = as_dtype(dtype), np.random.default_rng(shape)
    if kind_of(dtype) == "f":
        return random.standard_normal(shape).astype(dtype)
    return random.integers(-9 if dtype.kind == "i" else 0, 2 if dtype.kind == "b" else 10, shape).astype(dtype)


def _indices(bound: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(0, bound, shape)


def _traced(function: Callable[..., Any], *arrays: np.ndarray) -> Case:
    given = [Placeholder("", x.shape, x.dtype) for x in arrays]
    with tracing(follows_extents=False):
        results = function(*given)
    results, known = (
        [results] if isinstance(results, Value) else results,
        [*zip(given, arrays, strict=True), (STEP, _STEP)],
    )
    lowering, expected = (
        Lowering(results, target=Target.CUDA),
        zip(results, evaluate(results, {value: x.copy() for value, x in known}), strict=True),
    )
    inputs, outputs = ([(lowering.access(value), x) for value, x in side] for side in (known, expected))
    return Case(lowering.instructions, inputs, outputs)


def _lasting(x: np.ndarray) -> Access:
    return View.dense(Buffer(x.size, x.dtype, Life.LASTING), x.shape).access()


def _applied(name: str, arrays: Sequence[np.ndarray], dtype: np.dtype, phase: str = "forward") -> Case:
    """One loop that holds one function, or folds rows with it."""
    op, count, shape = OPS[name], len(arrays), arrays[0].shape
    with np.errstate(all="ignore"):
        found = op.reducer.ufunc.reduce(arrays[0], 1) if op.reducer else op.function(*arrays, *[dtype] * (op is cast))
    inputs, out, folds = list(map(_lasting, arrays)), _lasting(expected := found.astype(dtype)), bool(op.reducer)
    body = (
        *(Statement(Action.LOAD, x.dtype, False, access=i) for i, x in enumerate(arrays)),
        Statement(Action.REDUCE if folds else Action.APPLY, dtype, folds, op, tuple(range(count))),
        Statement(Action.STORE, dtype, folds, None, (count,), count),
    )
    spread = out._replace(shape=shape, strides=(1, 0)) if folds else out
    loop = Loop(shape, len(shape) - 1, (*inputs, spread), body, Origin("", phase))
    return Case([loop], list(zip(inputs, arrays, strict=True)), [(out, expected)])


def _function(name: str, *types: str) -> Iterator[Case]:
    """Later integers are small and positive, since they may be divisors, exponents or shifts. Some pairs are equal."""
    *taken, made = map(as_dtype, types)
    arrays = [_numbers(dtype, 11 + i, 12)[:11] for i, dtype in enumerate(taken)]
    for x in arrays[1:]:
        x[0] = abs(arrays[0][0]) if x.dtype.kind == "u" else arrays[0][0]
        x[...] = x % 5 + 1 if x.dtype.kind in "iu" else x
    arrays[0] = abs(arrays[0]) if made.kind == "u" else arrays[0]
    yield _applied(name, arrays, made)


def _loops(dtype: str) -> Iterator[Case]:
    """Each way in which `geometry.py` shares out a loop. Every float type goes through the sums."""

    def wide(x: Value) -> Value:
        return convert(x, full_type(x.dtype))

    def centred(x: Value) -> Value:
        return convert(wide(x) - wide(x).sum(-1, True) / x.shape[-1], x.dtype)

    yield _traced(lambda x: x.T, _numbers(dtype, 72, 48))
    yield _traced(lambda x: x[:, 1:], _numbers(dtype, 5, 302))
    if kind_of(as_dtype(dtype)) == "f":
        yield _traced(lambda x: (centred(x), wide(centred(x)).sum(0)), _numbers(dtype, 19, 776))
        yield _traced(lambda x: wide(x).sum(0), _numbers(dtype, 300, 72))
    if dtype == "float32":
        yield _traced(lambda x: centred(x + cast(iota(x.shape) % 7, x.dtype)), _numbers(dtype, 37, 24))
        yield _traced(centred, _numbers(dtype, 2, 8200))
        yield _traced(lambda x: x.sum(-1), _numbers(dtype, 2, 8200))


def _batched() -> Iterator[Case]:
    parts = [_applied("neg", [_numbers(FLOAT32, size)], FLOAT32, "update") for size in (8, 300, 1100)]
    yield Case([x.instructions[0] for x in parts], [x.given[0] for x in parts], [x.expected[0] for x in parts])


def _host_memory() -> Iterator[Case]:
    case = _applied("neg", [_numbers(FLOAT32, 300)], FLOAT32)
    for number, (access, _) in enumerate(case.given + case.expected):
        access.buffer.name, access.buffer.on_host = str(number), True
    yield case


def _matmuls(dtype: str, result: str, batched: bool = True) -> Iterator[Case]:
    def products(a: Value, b: Value, c: Value) -> list[Value]:
        found = [matmul(a, b), matmul(a, c.T), matmul(b.T, c.T), *[matmul(a.reshape(2, 24, 32), b[None])] * batched]
        return [in_type(x, as_dtype(result)) for x in found]

    a, b = _numbers(dtype, 48, 32), _numbers(dtype, 32, 80)
    yield _traced(products, a, b, _numbers(dtype, 16, 32))
    yield _traced(ops.add_matmul, a, b, _numbers(result, 48, 80))


def _epilogue(dtype: str, epilogue: str) -> Iterator[Case]:
    def layer(a: Value, b: Value, bias: Value) -> list[Value]:
        sums = convert(convert(matmul(a, b), FLOAT32) + bias, a.dtype)
        activations = convert(gelu(convert(sums, FLOAT32), "tanh"), a.dtype)
        return {"BIAS": [sums], "GELU_BIAS": [activations], "GELU_AUX_BIAS": [sums, activations]}[epilogue]

    yield _traced(layer, _numbers(dtype, 48, 8), _numbers(dtype, 8, 80), _numbers(FLOAT32, 80))


def _attention(name: str, dtype: str, size: int, value_size: int, causal: str, drops: str, mask: str) -> Iterator[Case]:
    """Two heads share their keys and values."""
    rows, options = 72, {"causal": bool(causal), "keep_prob": 0.8 if drops else 1.0, "seed0": 3, "seed1": 4}
    q, grad = _numbers(dtype, 1, 2, rows, size), _numbers(dtype, 2, 1, rows, value_size).swapaxes(0, 1)
    k, v = _numbers(dtype, 1, 1, rows, size), _numbers(dtype, 3, 1, rows, value_size)[:1]
    masks = [_numbers(mask, rows, rows)] if mask else []
    for x in masks:
        x[5] = 0  # a query that a boolean mask shows no key

    def forward(*operands: Value) -> Any:
        recorded.update(attention(*operands[:3], **options).node.attributes)
        slots = (*range(len(operands)), attention.operands.index("step"))  # as on a shard, with the keys not repeated
        return attention.node((*operands, STEP), slots, dict(recorded)).outputs

    def backward(q: Value, k: Value, v: Value, out: Value, totals: Value, grad: Value, mask: Any = None) -> Any:
        return attention_grad(q, k, v, mask, STEP, out, totals, grad, tuple(recorded.items()))

    recorded: dict[str, Any] = {}
    case = _traced(forward, q, k, v, *masks)
    yield case if name == attention.name else _traced(backward, q, k, v, *(x for _, x in case.expected), grad, *masks)


def _convolution(name: str, dtype: str, rank: int, grouped: str) -> Iterator[Case]:
    groups, windows = 2 if grouped else 1, (Window(3, 2, 1, 1, 1), *[Window(3, 1, 1, 1, 1)] * (rank - 1))
    x, weight = _numbers(dtype, 2, groups, 8, 9, *[5] * (rank - 1)), _numbers(dtype, groups, 16, 8, *[3] * rank)
    if name == convolution.name:
        yield _traced(lambda x, weight: convolution(x, weight, windows), x, weight)
    else:
        other, like = (weight, x) if name.endswith("input") else (x, weight)
        grad = _numbers(dtype, 2, groups, 16, *[5] * rank)
        yield _traced(lambda grad, other: OPS[name](grad, other, windows, like.shape), grad, other)


def _others(name: str, dtype: str, reduction: str) -> Iterator[Case]:
    op, table, ids = OPS[name], _numbers(dtype, 9, 16), _indices(9, 140)
    if name == "dropout_gen_mask":
        yield _traced(lambda: op((7, 301), 0.7, 3, 4))
    elif name == "random_words":
        yield _traced(lambda: op((7, 301), 3, 4))
    elif name == "embedding":
        yield _traced(op, table, ids)
    elif name == "put_rows":
        yield _traced(op, table, np.array([4, -1, 0]), _numbers(dtype, 3, 16))
    elif name in ("add_rows", "fold_rows"):  # in half precision, longer sums would round too often
        table, ids = _numbers(dtype, 70, 16), _indices(70, 140)
        yield _traced(lambda *given: op(*given, *[reduction] * bool(reduction)), table, ids, _numbers(dtype, 140, 16))
    elif name == "argsort":
        yield _traced(lambda x: (op(x, -1), op(x, -1, True)), _numbers(dtype, 2, 140))
    elif name == "cumsum":
        yield _traced(lambda x: (op(x, 0, True), op(x, 1)), _numbers(dtype, 70, 40))
    elif name == "routed_linear":
        x, stack = _numbers(dtype, 140, 72), _numbers(dtype, 2, 72, 72)
        yield _traced(lambda x, w, i: (op(x, w, i), op(x, w.transpose(1, 2), i)), x, stack, _indices(2, 140))
    else:
        assert name == "routed_outer", f"{name} has a kernel, so it needs a case"
        yield _traced(lambda *x: op(*x, 2), _numbers(dtype, 140, 72), _numbers(dtype, 140, 80), _indices(2, 140))


_MAKERS: dict[str, Callable[..., Iterator[Case]]] = {
    forms.LOOPS: _loops,
    forms.FUNCTION: _function,
    forms.CUBLAS: _matmuls,
    forms.BATCHED.family: _batched,
    forms.HOST_MEMORY.family: _host_memory,
    forms.GRAPH.family: lambda: _function("neg", "float32", "float32"),
    attention.name: lambda *details: _attention(attention.name, *details),
    attention_grad.name: lambda *details: _attention(attention_grad.name, *details),
    sites.MATMUL: _matmuls,
    sites.EPILOGUE: _epilogue,
    sites.FLOAT8: lambda *types: _matmuls(types[0], types[1], batched=False),
    sites.ATTENTION: _attention,
    sites.CONVOLUTION: _convolution,
}


def cases(kind: KernelKind) -> list[Case]:
    return list(_MAKERS[kind.family](*kind.details) if kind.family in _MAKERS else _others(kind.family, *kind.details))
