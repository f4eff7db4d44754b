"""Arithmetic, comparison and logic on each element, with broadcasting.

Types promote as in PyTorch: the highest kind wins (bool, integer, float), then the widest type of
that kind, and a Python number takes its partner's type when the kinds allow.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shardwright.graph.floats import is_half, kind_of
from shardwright.graph.ir import Arguments, Array, Constant, Op, Value, checked_dtype
from shardwright.graph.registry import as_value, primitive
from shardwright.graph.signature import Shapes, Signature, broadcast_shape, broadcast_term, labels_of, term_of

BOOL, INT, FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float32)
_KIND_ORDER = {"b": 0, "u": 1, "i": 1, "f": 2}
_NUMBER_TYPES = {bool: BOOL, int: INT, float: FLOAT}


def pointwise_signature(shapes: Shapes, _attributes: Mapping[str, Any]) -> Signature:
    present = [shape for shape in shapes if shape is not None]
    sizes = labels_of(broadcast_shape(present))
    return Signature(tuple(broadcast_term(shape, sizes) for shape in present), (term_of(sizes),), sizes)


def _order(dtype: np.dtype) -> int:
    return _KIND_ORDER[kind_of(dtype)]


def promoted(operands: Sequence[Any], at_least: np.dtype = BOOL) -> list[Value]:
    """The operands as values of one type, whose kind is no lower than `at_least`'s."""
    items = [x if type(x) in _NUMBER_TYPES else as_value(x) for x in operands]
    dtype: np.dtype | None = None
    for item in items:
        if isinstance(item, Value) and item.dtype is not dtype:
            if dtype is None or _order(item.dtype) > _order(dtype):
                dtype = item.dtype
            elif _order(item.dtype) == _order(dtype):
                dtype = np.promote_types(dtype, item.dtype)
    for weak in (*(_NUMBER_TYPES[type(x)] for x in items if not isinstance(x, Value)), at_least):
        if dtype is None or _order(weak) > _order(dtype):
            dtype = weak
    return [(x if x.dtype == dtype else cast(x, dtype)) if isinstance(x, Value) else _number(x, dtype) for x in items]


def _number(number: Any, dtype: Any) -> Constant:
    with np.errstate(over="ignore"):
        return Constant(np.asarray(number).astype(dtype))


def promoting(*names: str, at_least: np.dtype = BOOL) -> Callable[[Arguments], None]:
    """A `prepare` that brings the named operands (by default all) to one type."""

    def prepare(arguments: Arguments) -> None:
        present = [name for name in names or arguments if arguments[name] is not None]
        arguments.update(zip(present, promoted([arguments[n] for n in present], at_least), strict=True))

    return prepare


def pointwise(scalar: str, gradient: Any = None, **record: Any) -> Callable[[Callable[..., Any]], Op]:
    record.setdefault("prepare", promoting())
    return primitive(pointwise_signature, scalar=scalar, gradient=gradient, takes_numbers=True, **record)


def real(scalar: str, gradient: Any, flops: float = 1.0, **record: Any) -> Callable[[Callable[..., Any]], Op]:
    """A pointwise op that computes in floating point, whatever it is given."""
    record.setdefault("prepare", promoting(at_least=FLOAT))
    return pointwise(scalar, gradient, flops_per_element=flops, **record)


def predicate(scalar: str) -> Callable[[Callable[..., Any]], Op]:
    return pointwise(scalar, dtypes=lambda _inputs, _attributes: [BOOL])


def rounding(scalar: str) -> Callable[[Callable[..., Any]], Op]:
    """A pointwise op that gives whole numbers, and so leaves integers as they are."""

    def prepare(arguments: Arguments) -> Value | None:
        x = arguments["x"] = as_value(arguments["x"])
        return None if kind_of(x.dtype) == "f" else x

    return pointwise(scalar, prepare=prepare)


def _prepare_cast(arguments: Arguments) -> Value | None:
    x, dtype = as_value(arguments["x"]), checked_dtype(arguments["dtype"])
    arguments.update(x=x, dtype=dtype)
    if isinstance(x, Constant) and x.dtype != dtype:
        return _number(x.data, dtype)
    return x if x.dtype == dtype else None


@pointwise(
    "{0}",
    lambda g, out, x, dtype: (g if is_half(x.dtype) else cast(g, x.dtype),),
    prepare=_prepare_cast,
    dtypes=lambda _inputs, attributes: [attributes["dtype"]],
    linear_in=((0,),),
)
def cast(x: Array, dtype: Any) -> Array:
    """Convert to another type."""
    return x.astype(dtype)


def convert(x: Value, dtype: np.dtype) -> Value:
    """`cast`, to a half-precision type too."""
    return x if x.dtype == dtype else cast.node((x,), (0,), {"dtype": dtype}).outputs[0]


@pointwise("{0} + {1}", lambda g, out, x, y: (g, g), linear_in=((0, 1),))
def add(x: Array, y: Array) -> Array:
    """x + y."""
    return x + y


@pointwise("{0} - {1}", lambda g, out, x, y: (g, -g), linear_in=((0, 1),), prepare=promoting(at_least=INT))
def sub(x: Array, y: Array) -> Array:
    """x - y."""
    return x - y


@pointwise("{0} * {1}", lambda g, out, x, y: (g * y, g * x), linear_in=((0,), (1,)))
def mul(x: Array, y: Array) -> Array:
    """x * y."""
    return x * y


@real("{0} / {1}", lambda g, out, x, y: (g / y, -g * (out / y)), 4, linear_in=((0,),))
def div(x: Array, y: Array) -> Array:
    """x / y, in floating point."""
    return x / y


@pointwise("-{0}", lambda g, out, x: (-g,), linear_in=((0,),), prepare=promoting(at_least=INT))
def neg(x: Array) -> Array:
    """-x."""
    return -x


_EASY_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: square(x),
    3: lambda x: cube(x),
    0.5: lambda x: sqrt(x),
    -0.5: lambda x: rsqrt(x),
}


def _prepare_pow(arguments: Arguments) -> Value | None:
    x, y = arguments["x"], arguments["y"] = promoted([arguments["x"], arguments["y"]], INT)
    if isinstance(y, Constant) and not y.ndim and y.data.item() in _EASY_POWERS:
        return _EASY_POWERS[y.data.item()](x)
    return None


def _pow_gradient(g: Value, out: Value, x: Value, y: Value) -> tuple[Value, Value]:
    by_base = where(y == 0, 0, y * x ** (y - 1))
    by_exponent = where((x == 0) & (y >= 0), 0, out * log(x))
    return g * by_base, g * by_exponent


@pointwise("sw_pow({0}, {1})", _pow_gradient, prepare=_prepare_pow, flops_per_element=200)
def pow_(x: Array, y: Array) -> Array:
    """x to the power y. Either or both may be tensors."""
    if x.dtype.kind == "f":
        return np.power(x, y)
    return np.where(y < 0, np.where(np.abs(x) == 1, np.power(x, y & 1), 0), np.power(x, np.maximum(y, 0)))


@pointwise("{0} * {0}", lambda g, out, x: (g * (2 * x),))
def square(x: Array) -> Array:
    """x * x."""
    return x * x


@pointwise("{0} * {0} * {0}", lambda g, out, x: (g * (3 * square(x)),), public=False)
def cube(x: Array) -> Array:
    return x * x * x


@pointwise("{0} < 0 ? -{0} : {0}", lambda g, out, x: (g * sign(x),))
def abs_(x: Array) -> Array:
    """The magnitude."""
    return np.abs(x)


@pointwise("({0} > 0) - ({0} < 0)", prepare=promoting(at_least=INT))
def sign(x: Array) -> Array:
    """-1, 0 or 1."""
    return (x > 0).astype(x.dtype) - (x < 0)


@rounding("sw_floor({0})")
def floor(x: Array) -> Array:
    """The largest whole number that is not above x."""
    return np.floor(x)


@pointwise("sw_floor_div({0}, {1})", prepare=promoting(at_least=INT), flops_per_element=40)
def floor_div(x: Array, y: Array) -> Array:
    """x / y, rounded down."""
    return x // y


@pointwise(
    "sw_remainder({0}, {1})",
    lambda g, out, x, y: (g, -g * floor_div(x, y)),
    prepare=promoting(at_least=INT),
    flops_per_element=40,
)
def remainder(x: Array, y: Array) -> Array:
    """What is left of x after `floor_div`; it has the sign of y."""
    return x % y


@real("sw_exp({0})", lambda g, out, x: (g * out,), 14)
def exp(x: Array) -> Array:
    """e to the power x."""
    return np.exp(x)


@real("sw_expm1({0})", lambda g, out, x: (g * (out + 1),), 26)
def expm1(x: Array) -> Array:
    """exp(x) - 1, accurate near 0."""
    return np.expm1(x)


@real("sw_log({0})", lambda g, out, x: (g / x,), 28)
def log(x: Array) -> Array:
    """The natural logarithm."""
    return np.log(x)


@real("sw_log1p({0})", lambda g, out, x: (g / (x + 1),), 36)
def log1p(x: Array) -> Array:
    """log(1 + x), accurate near 0."""
    return np.log1p(x)


@real("sw_sqrt({0})", lambda g, out, x: (g / (2 * out),), 6)
def sqrt(x: Array) -> Array:
    """The square root."""
    return np.sqrt(x)


@real("1 / sw_sqrt({0})", lambda g, out, x: (g * (-0.5 * cube(out)),), 10)
def rsqrt(x: Array) -> Array:
    """1 / sqrt(x)."""
    return 1 / np.sqrt(x)


@real("sw_sin({0})", lambda g, out, x: (g * cos(x),), 80)
def sin(x: Array) -> Array:
    """The sine."""
    return np.sin(x)


@real("sw_cos({0})", lambda g, out, x: (-g * sin(x),), 80)
def cos(x: Array) -> Array:
    """The cosine."""
    return np.cos(x)


@real("sw_tanh({0})", lambda g, out, x: (g * (1 - square(out)),), 28)
def tanh(x: Array) -> Array:
    """The hyperbolic tangent."""
    return np.tanh(x)


@real("sw_erf({0})", lambda g, out, x: (g * (2 / np.pi**0.5) * exp(-square(x)),), 32)
def erf(x: Array) -> Array:
    """The error function."""
    from scipy import special

    return special.erf(x)


def _shared_on_ties(g: Value, first_wins: Value, tie: Value) -> tuple[Value, Value]:
    share = where(tie, g * 0.5, where(first_wins, g, 0))
    return share, g - share


@pointwise("({0} > {1}) | ({0} != {0}) ? {0} : {1}", lambda g, out, x, y: _shared_on_ties(g, x > y, x == y))
def maximum(x: Array, y: Array) -> Array:
    """The larger of the two; NaN if either is."""
    return np.maximum(x, y)


@pointwise("({0} < {1}) | ({0} != {0}) ? {0} : {1}", lambda g, out, x, y: _shared_on_ties(g, x < y, x == y))
def minimum(x: Array, y: Array) -> Array:
    """The smaller of the two; NaN if either is."""
    return np.minimum(x, y)


def _prepare_where(arguments: Arguments) -> None:
    arguments["condition"] = cast(arguments["condition"], BOOL)
    arguments["x"], arguments["y"] = promoted([arguments["x"], arguments["y"]])


@pointwise(
    "{0} ? {1} : {2}",
    lambda g, out, condition, x, y: (None, where(condition, g, 0), where(condition, 0, g)),
    prepare=_prepare_where,
    dtypes=lambda inputs, _attributes: [inputs[1].dtype],
    linear_in=((1, 2),),
)
def where(condition: Array, x: Array, y: Array) -> Array:
    """x where the condition holds, and y elsewhere."""
    return np.where(condition, x, y)


@predicate("{0} == {1}")
def equal(x: Array, y: Array) -> Array:
    """x == y."""
    return x == y


@predicate("{0} != {1}")
def not_equal(x: Array, y: Array) -> Array:
    """x != y."""
    return x != y


@predicate("{0} < {1}")
def less(x: Array, y: Array) -> Array:
    """x < y."""
    return x < y


@predicate("{0} <= {1}")
def less_equal(x: Array, y: Array) -> Array:
    """x <= y."""
    return x <= y


@predicate("{0} > {1}")
def greater(x: Array, y: Array) -> Array:
    """x > y."""
    return x > y


@predicate("{0} >= {1}")
def greater_equal(x: Array, y: Array) -> Array:
    """x >= y."""
    return x >= y


@predicate("({0} != 0) & ({1} != 0)")
def logical_and(x: Array, y: Array) -> Array:
    """Whether both are true."""
    return np.logical_and(x, y)


@predicate("({0} != 0) | ({1} != 0)")
def logical_or(x: Array, y: Array) -> Array:
    """Whether either is true."""
    return np.logical_or(x, y)


@predicate("{0} == 0")
def logical_not(x: Array) -> Array:
    """Whether x is false."""
    return np.logical_not(x)


@predicate("{0} - {0} == 0")
def is_finite(x: Array) -> Array:
    """Whether x is neither infinite nor NaN."""
    return np.isfinite(x)
