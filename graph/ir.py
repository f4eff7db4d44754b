"""Values, nodes, and the record that defines an op.

A value points to the node that makes it, so a graph is whatever its outputs reach, and dead code
drops out by itself. Nodes are numbered as they are made, and run in that order.
"""

from __future__ import annotations

import enum
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from shardwright.common.errors import ShardwrightError
from shardwright.graph.floats import as_dtype, is_half
from shardwright.graph.place import Place
from shardwright.graph.signature import Shape, Signature, SignatureRule, checked_axis

Array = np.ndarray
Arguments = dict[str, Any]

FILLED_IN = ("place", "step", "queries", "key_range", "occupancy", "stretches", "offsets")
"""The parameters of an op that its caller does not give."""

OPS: dict[str, Op] = {}
"""Every op by name; `registry.define` fills it."""

DTYPES = tuple(map(np.dtype, ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")))


class Interpreter:
    """Computing a graph takes the ops, which are made of values. So `evaluate.py` and `eager.py` fill these in."""

    evaluate: Callable[..., list[Array]]
    run: Callable[[Op, Arguments], Any]
    backward: Callable[[Any, Any], None]


def checked_dtype(dtype: Any) -> np.dtype:
    try:
        found = as_dtype(dtype)
    except TypeError:
        found = None
    if found is not None and is_half(found):
        raise ShardwrightError(f'a model cannot name the type {found}. Use float32, and pass dtype="{found}" instead.')
    if found is None or found not in DTYPES:
        raise ShardwrightError(f"type {dtype} is not supported. Use one of {', '.join(map(str, DTYPES))}.")
    return found


class Origin(NamedTuple):
    """Where a node comes from: a module's path, and forward, backward or update."""

    path: str = ""
    phase: str = "forward"


_origin: ContextVar[Origin] = ContextVar("origin", default=Origin())  # noqa: B039  (a tuple)


@contextmanager
def originating(origin: Origin) -> Iterator[None]:
    """Label the nodes made inside the block."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


def current_origin() -> Origin:
    return _origin.get()


def operator_of(name: str, swap: bool = False) -> Callable[..., Any]:
    if swap:
        return lambda self, other: OPS[name](other, self)
    return lambda *operands: OPS[name](*operands)


class Bounded(NamedTuple):
    """A dimension whose size depends on data. The tensor's shape has its bound."""

    axis: int
    size: Value


Lod = tuple[tuple[int, ...], ...]
"""Levels of offsets. The last cuts a tensor's rows into sequences, and each earlier one groups the next one's."""


class Value:
    """A tensor of known shape and type, whose elements are computed later."""

    __slots__ = ("bounded", "dtype", "levels", "node", "shape")
    __array_ufunc__ = None  # so that `array + value` comes to us
    is_eager = False
    """Whether ops run at once on it, unless a model is being traced."""

    def __init__(self, shape: Shape, dtype: np.dtype, node: Node | None = None) -> None:
        self.shape, self.dtype, self.node = shape, dtype, node
        self.bounded: Bounded | None = None
        self.levels: Lod = ()

    @property
    def lod(self) -> list[list[int]]:
        """The offsets of a ragged tensor's sequences, level by level."""
        return [list(level) for level in self.levels]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Value:
        return OPS["transpose"](self)

    def reshape(self, *shape: Any) -> Value:
        return OPS["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, first: int, second: int) -> Value:
        """Swap two dimensions."""
        order = list(range(self.ndim))
        first, second = checked_axis(first, self.ndim), checked_axis(second, self.ndim)
        order[first], order[second] = second, first
        return OPS["transpose"](self, order)

    def astype(self, dtype: Any) -> Value:
        return OPS["cast"](self, dtype)

    def detach(self) -> Value:
        return OPS["stop_gradient"](self)

    def sum(self, axis: Any = None, keep_dims: bool = False) -> Value:
        return OPS["reduce_sum"](self, axis, keep_dims)

    def mean(self, axis: Any = None, keep_dims: bool = False) -> Value:
        return OPS["reduce_mean"](self, axis, keep_dims)

    def __getitem__(self, index: Any) -> Value:
        """Integers, shards, None and the ellipsis, as in NumPy."""
        items = list(index) if isinstance(index, tuple) else [index]
        used = sum(item is not None and item is not ... for item in items)
        result, axis = self, 0
        for item in items:
            if item is ...:
                axis += self.ndim - used
            elif item is None:
                result, axis = result.reshape((*result.shape[:axis], 1, *result.shape[axis:])), axis + 1
            elif isinstance(item, slice):
                result = OPS["strided_slice"](result, axis, item.start, item.stop, item.step or 1)
                axis += 1
            elif isinstance(item, int | np.integer):
                result = OPS["select"](result, axis, item)
            else:
                raise ShardwrightError(f"cannot index a tensor with {type(item).__name__}. Use sw.ops.gather for that.")
        return result

    def __iter__(self) -> Iterator[Value]:
        return iter(OPS["unstack"](self))

    def numpy(self) -> Array:
        """Compute the value here, with NumPy. It must not depend on a step's inputs."""
        return Interpreter.evaluate([self])[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __float__(self) -> float:
        return float(self.numpy())

    def __bool__(self) -> bool:
        raise ShardwrightError("a model cannot branch on a tensor's value. Use sw.ops.where or sw.ops.switch.")

    def __deepcopy__(self, _memo: Any) -> Value:
        return self

    def __repr__(self) -> str:
        source = self.node.op.name if self.node else type(self).__name__.lower()
        return f"<{source} {self.dtype}{list(self.shape)}>"

    __hash__ = object.__hash__
    __add__, __radd__ = operator_of("add"), operator_of("add", swap=True)
    __sub__, __rsub__ = operator_of("sub"), operator_of("sub", swap=True)
    __mul__, __rmul__ = operator_of("mul"), operator_of("mul", swap=True)
    __truediv__, __rtruediv__ = operator_of("div"), operator_of("div", swap=True)
    __pow__, __rpow__ = operator_of("pow"), operator_of("pow", swap=True)
    __matmul__, __rmatmul__ = operator_of("matmul"), operator_of("matmul", swap=True)
    __floordiv__, __mod__ = operator_of("floor_div"), operator_of("remainder")
    __neg__, __abs__, __invert__ = operator_of("neg"), operator_of("abs"), operator_of("logical_not")
    __and__, __or__ = operator_of("logical_and"), operator_of("logical_or")
    __lt__, __le__ = operator_of("less"), operator_of("less_equal")
    __gt__, __ge__ = operator_of("greater"), operator_of("greater_equal")
    __eq__, __ne__ = operator_of("equal"), operator_of("not_equal")


class Constant(Value):
    __slots__ = ("data",)

    def __init__(self, data: Any, dtype: Any = None) -> None:
        self.data: Array = np.asarray(data, dtype)
        found = self.data.dtype
        super().__init__(self.data.shape, found if is_half(found) else checked_dtype(found))


class Placeholder(Value):
    """A value that comes from outside the graph."""

    __slots__ = ("example", "name")

    def __init__(self, name: str, shape: Shape, dtype: Any, example: Array | None = None) -> None:
        super().__init__(shape, np.dtype(dtype))
        self.name, self.example = name, example


class State(Placeholder):
    """A rank's shard of something that lasts from step to step. A step's programs find it by its name."""

    __slots__ = ()


class EagerOperand(Placeholder):
    """For a tensor, in an op that runs at once."""

    __slots__ = ("made_by",)

    def __init__(self, data: Array, levels: Lod, made_by: Op | None) -> None:
        super().__init__("", data.shape, data.dtype, data)
        self.levels, self.made_by = levels, made_by


STEP = Placeholder("step", (), np.int64)
"""The number of steps taken so far, which random ops read."""

_serials = itertools.count()


class Node:
    """One use of an op. `slots` gives each input's position among the op's operands."""

    __slots__ = ("attributes", "inputs", "op", "origin", "outputs", "serial", "signature", "slots")

    def __init__(
        self,
        op: Op,
        inputs: tuple[Value, ...],
        slots: tuple[int, ...],
        attributes: Mapping[str, Any],
        signature: Signature,
        dtypes: Sequence[np.dtype],
    ) -> None:
        self.op, self.inputs, self.slots, self.attributes = op, inputs, slots, attributes
        self.signature, self.origin, self.serial = signature, _origin.get(), next(_serials)
        self.outputs = tuple(map(Value, signature.output_shapes, dtypes, itertools.repeat(self)))

    def put_off(self) -> None:
        """Run it after all nodes made so far. Whatever reads it must be put off next."""
        self.serial = next(_serials)

    def __str__(self) -> str:
        return f"{self.origin.path or 'the model'} ({self.op.name})"


class OpForm(enum.Enum):
    """What an op's function is."""

    PRIMITIVE = "primitive"  # a NumPy function
    COMPOSITE = "composite"  # an expansion into other ops, made after partitioning
    INLINE = "inline"  # an expansion made at once, so the op is never a node


class Work(NamedTuple):
    matrix_flops: float = 0.0
    vector_flops: float = 0.0
    elements_moved: tuple[float, ...] = ()
    """Terms to be added up. None, if the op reads and writes all of its inputs and outputs once."""


class Reducer(NamedTuple):
    """Marks an op that folds `axis` with a two-input pointwise op."""

    combine: str
    ufunc: np.ufunc
    identity: Callable[[np.dtype], Any]


class JointRule(NamedTuple):
    """Two labels that one mesh axis can cut at once, if the op's shards then exchange data among themselves."""

    method: str
    """The field's name for that exchange."""
    firsts: tuple[str, ...]
    """Any of these is cut in the outputs, and in most inputs."""
    second: str
    """This one is cut in the other inputs."""
    inputs: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """All that is known about an op. `registry.py` makes them.

    The function's parameters annotated `Array` or `Value` are the operands, and the rest are the
    attributes. Some are filled in for the caller, such as `place` (see `Signature.placed`) and `step`.
    """

    name: str
    function: Callable[..., Any]
    form: OpForm
    signature_rule: SignatureRule
    prepare: Callable[[Arguments], Value | None] | None = None
    """Checks and converts the arguments in place. It may return the result instead of a new node."""
    dtypes: Callable[[Sequence[Value], Mapping[str, Any]], Sequence[np.dtype]] | None = None
    """By default every output has the first input's type."""
    gradient: Callable[..., Sequence[Value | None]] | None = None
    """`(grad, out, *operands, **attributes)` to a gradient per operand. A composite without one
    has its expansion differentiated; a primitive without one stops gradients."""
    expansion: Callable[..., Any] | None = None
    """A primitive in other ops, with the function's parameters. A back end that has no kernel for it uses this."""
    across: Callable[..., Any] | None = None
    """A primitive in other ops, for when a normalised dimension is split over ranks."""
    joint: Callable[[Node], JointRule | None] | None = None
    grouped: tuple[int, ...] = ()
    """Operands whose heads, the third dimension from the end, may each serve several of the first operand's."""
    work: Callable[[Sequence[Shape], Mapping[str, Any]], Work] | None = None
    flops_per_element: float = 1.0
    scalar: str | None = None
    """A pointwise op as a C expression of `{0}`, `{1}`, ..., which lets loops fuse it."""
    takes_numbers: bool = False
    """Python numbers reach `prepare` as they are, to be given their partners' type."""
    reducer: Reducer | None = None
    is_view: bool = False
    """It only renames or repeats elements, so it takes whatever layout its reader needs."""
    aliases: bool = False
    """Its outputs may share its first input's memory."""
    copies: bool = False
    """Its output is made of its first input's elements, unchanged."""
    half_operands: tuple[int, ...] = ()
    """The operands that mixed precision rounds to the half-precision type, as it does the first output."""
    many: bool = False
    """All outputs are results. Otherwise those after the first are kept for the gradient."""
    linear_in: tuple[tuple[int, ...], ...] = ()
    """Groups of operands such that the op is linear in each group together."""
    added_once: tuple[int, ...] = ()
    """Operands that are added to the result, and so must enter a partial sum on one rank only."""
    updates: int | None = None
    """An operand that the result is added to, in place when nothing else reads it."""
    unlisted: tuple[str, ...] = ("step",)
    """Operands that have no entry in a strategy."""
    integers: tuple[str, ...] = ()
    """Operands that must be integers."""
    indices: Callable[[Node], tuple[Value, int]] | None = None
    """The indices that the op looks up, and the bound that they must be under."""
    literal: tuple[str, ...] = ("keep_prob", "p")
    """Attributes that must be Python values. Any other may be a tensor, whose value is then read while tracing."""
    writes: tuple[str, ...] = ()
    """Operands that are parameters which the op updates, by `ops.state.write`."""
    sets_extents: bool = False
    """An inline op that sets its results' extents (see `extents.py`) itself."""
    tensors: int | None = None
    """How many of the first parameters are the operands, where annotations do not say."""
    has_kernels: bool = True
    """False if only its NumPy function can run it."""
    public: bool = True

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @cached_property
    def operands(self) -> tuple[str, ...]:
        if self.tensors is not None:
            return tuple(self.parameters)[: self.tensors]
        kinds = ("Array", "Value", "Sequence[Array]", "Sequence[Value]")
        return tuple(n for n, p in self.parameters.items() if str(p.annotation).startswith(kinds))

    @cached_property
    def variadic(self) -> bool:
        """Whether the one operand is a list of tensors."""
        return self.tensors is None and any(
            str(self.parameters[name].annotation).startswith("Sequence") for name in self.operands
        )

    @cached_property
    def defaults(self) -> Arguments:
        return {name: p.default for name, p in self.parameters.items() if p.default is not p.empty}

    @cached_property
    def attribute_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.parameters if name not in self.operands)

    @cached_property
    def __signature__(self) -> inspect.Signature:
        shown = [p.replace(annotation=p.empty) for name, p in self.parameters.items() if name not in FILLED_IN]
        return inspect.Signature(shown)

    @property
    def differentiable(self) -> bool:
        return self.gradient is not None or self.form is not OpForm.PRIMITIVE

    @property
    def only_moves(self) -> bool:
        """Whether it does no arithmetic, and so runs in whatever type its operand is stored in."""
        return self.aliases or self.copies

    @property
    def multiplies(self) -> bool:
        """Whether it is made of matmuls, of the operands that it takes in half precision."""
        return len(self.half_operands) > 1

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __call__(self, *positional: Any, **named: Any) -> Any:
        return self.call(positional, named)

    def call(self, positional: tuple, named: Arguments, from_user: bool = False) -> Any:
        raise NotImplementedError

    def apply(self, arguments: Arguments) -> Any:
        raise NotImplementedError

    def node(self, inputs: tuple[Value, ...], slots: tuple[int, ...], attributes: Mapping[str, Any]) -> Node:
        """Make a node from arguments that are already prepared."""
        signature = self.signature(self.spread([x.shape for x in inputs], slots), attributes)
        if attributes.get("place", ...) is None:
            whole = math.prod(signature.sizes[label] for label in signature.placed)
            attributes = {**attributes, "place": Place.of_whole(whole)}
        dtypes = self.dtypes(inputs, attributes) if self.dtypes else [inputs[0].dtype] * len(signature.outputs)
        return Node(self, inputs, slots, attributes, signature, dtypes)

    def signature(self, shapes: Sequence[Shape | None], attributes: Mapping[str, Any]) -> Signature:
        return _signature(self, tuple(shapes), tuple(attributes.items()))

    def spread(self, items: Sequence[Any], slots: Sequence[int]) -> Sequence[Any]:
        """One item per operand, with None for those that are absent."""
        if self.variadic or len(items) == len(self.operands):
            return items
        by_slot = dict(zip(slots, items, strict=True))
        return [by_slot.get(slot) for slot in range(len(self.operands))]

    def run(
        self,
        inputs: Sequence[Any],
        slots: Sequence[int],
        attributes: Mapping[str, Any],
        function: Callable[..., Any] | None = None,
    ) -> tuple:
        """Call the function, or another with its parameters: on arrays for a primitive, on values for a composite."""
        spread = [list(inputs)] if self.variadic else self.spread(inputs, slots)
        result = (function or self.function)(**dict(zip(self.operands, spread, strict=True)), **attributes)
        return tuple(result) if isinstance(result, tuple | list) else (result,)


@lru_cache(maxsize=1 << 14)
def _signature(op: Op, shapes: tuple, attributes: tuple) -> Signature:
    return op.signature_rule(shapes, dict(attributes))


def serial_now() -> int:
    """A number above those of all nodes so far."""
    return next(_serials)


def nodes_since(outputs: Iterable[Value], serial: int) -> set[Node]:
    """Those of the nodes that compute the outputs which were made after `serial_now` gave this number."""
    seen: set[Node] = set()
    stack = list(outputs)
    while stack:
        node = stack.pop().node
        if node is not None and node.serial > serial and node not in seen:
            seen.add(node)
            stack.extend(node.inputs)
    return seen


def nodes_of(outputs: Iterable[Value], given: Collection[Value] = ()) -> list[Node]:
    """The nodes that compute the outputs from the given values and the leaves, in running order."""
    return sorted(nodes_reached(outputs, given), key=lambda node: node.serial)


def nodes_reached(outputs: Iterable[Value], given: Collection[Value] = ()) -> list[Node]:
    """The same nodes, in an order that follows from the graph's form, and not from when each was made."""
    stop = set(given)
    seen: dict[Node, None] = {}
    stack = list(outputs)
    while stack:
        value = stack.pop()
        node = value.node
        if node is not None and node not in seen and value not in stop:
            seen[node] = None
            stack.extend(node.inputs)
    return list(seen)
