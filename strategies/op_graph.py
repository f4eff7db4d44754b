"""The places in a model where a sharding has to be chosen.

Two sorts of node need no choice. A *parameter-independent* node has no parameter behind it (masks, positions, shifted
labels), so each rank makes whatever shard of it is asked for. A *view* takes the layout that its reader
needs. Every other node is a *shardable op*, whose operands lead back through views to *roots*: parameters,
parameter-independent values and other ops' outputs.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shardwright.graph.autodiff import depending_on
from shardwright.graph.ir import Node, Value, nodes_of
from shardwright.graph.model import Model, Weight
from shardwright.graph.ops.sparse import sparse_rows
from shardwright.graph.signature import Kind, Shape
from shardwright.graph.tables import Shift
from shardwright.strategies.factors import (
    SUMMING,
    Assignment,
    Factor,
    Factoring,
    FactorMap,
    OpFactors,
    layout_under,
)
from shardwright.strategies.layout import REPLICATED, Layout, Position, Sizes


class Operand(NamedTuple):
    root: Value
    views: tuple[Node, ...]
    """From the root to the op."""
    factors: FactorMap
    """Of the root."""
    added_once: bool
    needs_gradient: bool


@dataclass(frozen=True, eq=False)
class ShardableOp:
    name: str
    node: Node
    factors: OpFactors
    operands: tuple[Operand, ...]
    is_result: bool
    repeated: tuple[int, ...] = ()
    """The factors along which its `grouped` operands only repeat themselves."""

    @cached_property
    def splittable(self) -> tuple[int, ...]:
        if self.is_result:
            return ()
        return tuple(f for f, kind in enumerate(self.factors.kinds) if kind is not Kind.WHOLE)

    @cached_property
    def entries(self) -> tuple[int, ...]:
        """All that an axis may cut: those factors, and its joint cuts."""
        count = len(self.factors.sizes)
        return (*self.splittable, *range(count, count + len(self.factors.joints)))

    def direct_layout(self, operand: int, assignment: Assignment) -> Layout:
        """Of the op's own input, after the views."""
        return layout_under(self.factors.inputs[operand], self.factors.seen_by(assignment, operand))

    def input_layout(self, operand: int, assignment: Assignment) -> Layout:
        """Of the operand's root."""
        return layout_under(self.operands[operand].factors, self.factors.seen_by(assignment, operand))

    def gradient_layout(self, operand: int, assignment: Assignment) -> Layout:
        """An operand that every shard of the op read gets a partial gradient from each."""
        once, assignment = self.operands[operand].added_once, self.factors.seen_by(assignment, operand)
        partial = [
            axis > 0 and f >= 0 and not (once and self.factors.kinds[f] in SUMMING) for axis, f in enumerate(assignment)
        ]
        return layout_under(self.operands[operand].factors, assignment, partial)


class OpGraph:
    """A model as shardable ops, and the roots that they read."""

    def __init__(self, model: Model, fixed: Mapping[Value, tuple[Sizes, ...]]) -> None:
        """`fixed` gives some weights the factors that they must have."""
        self.model = model
        self.weights: dict[Value, Weight] = {weight.value: weight for weight in model.weights}
        self.factoring = Factoring(model.nodes, [*model.inputs.values(), *self.weights], fixed)
        self._bound: set[Value] = {*self.weights, *model.watched.values()}
        for node in model.nodes:
            if not self._bound.isdisjoint(node.inputs):
                self._bound.update(node.outputs)
        self.trained = self._on_the_way_to_the_loss()
        self.ops: list[ShardableOp] = []
        self.readers: dict[Value, list[tuple[ShardableOp, int]]] = defaultdict(list)
        self.makers: dict[Value, tuple[ShardableOp, int]] = {}
        names: Counter[str] = Counter()
        results = set(model.results)
        for node in model.nodes:
            if node.outputs and not self.is_parameter_independent(node.outputs[0]) and not self._is_view(node):
                name = f"{node.origin.path}:{node.op.name}"
                self._add(f"{name}#{names[name]}" if names[name] else name, node, node.outputs[0] in results)
                names[name] += 1
        self._bring_asides_forward()
        self.order = {shardable: number for number, shardable in enumerate(self.ops)}
        self.row_sparse = {value for value in self.weights if value in self.trained and self._is_only_looked_up(value)}
        """The tables whose gradients are indices and rows."""
        self.retained = {self.root_of(value) for value in model.retained.values()}
        self.watched = self.trained.intersection(model.watched.values())

    @cached_property
    def read(self) -> set[Value]:
        """All that some op reads."""
        return {value for node in self.model.nodes for value in node.inputs}

    def dims(self, value: Value) -> tuple[Sizes, ...]:
        """The sizes of each dimension's factors."""
        return tuple(tuple(f.size for f in dim) for dim in self.factoring.dims(value))

    def is_parameter_independent(self, value: Value) -> bool:
        return value not in self._bound

    def _on_the_way_to_the_loss(self) -> set[Value]:
        """The values that get a gradient."""
        trainable = (weight.value for weight in self.model.weights if weight.trainable)
        active = depending_on(self.model.nodes, [*trainable, *self.model.watched.values()])
        needed = {self.model.loss} & active
        for node in reversed(self.model.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(active.intersection(node.inputs))
        return {value for value in needed if value is not None}

    def root_of(self, value: Value) -> Value:
        while value.node and not self.is_parameter_independent(value) and self._is_view(value.node):
            value = value.node.inputs[0]
        return value

    def _is_view(self, node: Node) -> bool:
        if not node.op.is_view:
            return False
        factors = self.factoring.op(node)
        return Kind.WHOLE not in factors.kinds and None not in factors.inputs[0] + factors.outputs[0]

    def _add(self, name: str, node: Node, is_result: bool) -> None:
        factors = self.factoring.op(node)
        has_gradient = not self.trained.isdisjoint(node.outputs)
        operands = []
        for value, slot, mapped in zip(node.inputs, node.slots, factors.inputs, strict=True):
            views: list[Node] = []
            while value.node and not self.is_parameter_independent(value) and self._is_view(value.node):
                view = self.factoring.op(value.node)
                mapped = tuple(mapped[view.outputs[0].index(f)] for f in view.inputs[0])
                views.insert(0, value.node)
                value = value.node.inputs[0]
            needs_gradient = has_gradient and value in self.trained
            operands.append(Operand(value, tuple(views), mapped, slot in node.op.added_once, needs_gradient))
        shardable = ShardableOp(name, node, factors, tuple(operands), is_result, self._repeated(node, operands))
        self.ops.append(shardable)
        self.makers.update({value: (shardable, output) for output, value in enumerate(node.outputs)})
        for position, operand in enumerate(operands):
            if not self.is_parameter_independent(operand.root):
                self.readers[operand.root].append((shardable, position))

    def _repeated(self, node: Node, operands: Sequence[Operand]) -> tuple[int, ...]:
        """The minor factors of the heads that no root of those operands has."""
        if not node.op.grouped or node.inputs[0].ndim < 3:
            return ()
        dim_of, classes = self.factoring.dim_of(node.inputs[0]), self.factoring.classes(node)
        heads = [
            f
            for f, dim in zip(self.factoring.op(node).inputs[0], dim_of, strict=True)
            if dim == node.inputs[0].ndim - 3
        ]
        found: list[int] = []
        for f in reversed(heads):
            if f is None or classes.count(classes[f]) > 1:
                break
            own = [(self.factoring.op(node).inputs[x], operands[x].root) for x in node.op.grouped]
            if any(f not in direct or classes[f] in self.factoring.classes(root) for direct, root in own):
                break
            found.append(f)
        return tuple(found)

    def _bring_asides_forward(self) -> None:
        """Results, checks and the model's own updates run as soon as they can, so that what they read does not have
        to cross the stages after it."""
        main = {self.model.loss, *self.model.outputs.values(), *map(self.root_of, self.model.retained.values())}
        for shardable in reversed(self.ops):
            if not main.isdisjoint(shardable.node.outputs):
                main.update(operand.root for operand in shardable.operands)
        aside = {shardable for shardable in self.ops if shardable.is_result or main.isdisjoint(shardable.node.outputs)}
        turn: dict[ShardableOp, int] = {}
        for number, shardable in enumerate(self.ops):
            makers = (self.makers[x.root][0] for x in shardable.operands if x.root in self.makers)
            found = max((turn[x] for x in makers if x in turn), default=None) if shardable in aside else number
            turn.update({} if found is None else {shardable: found})
        for shardable in (shardable for shardable in reversed(self.ops) if shardable not in turn):
            readers = (reader for x in shardable.node.outputs for reader, _ in self.readers.get(x, ()))
            turn[shardable] = min((turn[x] for x in readers), default=len(self.ops))
        self.ops.sort(key=lambda shardable: (turn[shardable], shardable in aside))
        order = {shardable: number for number, shardable in enumerate(self.ops)}
        for readers_of_one in self.readers.values():
            readers_of_one.sort(key=lambda reader: order[reader[0]])

    def is_read_from(self, root: Value, start: int) -> bool:
        """Whether the op of this number, or a later one, reads a root."""
        return root in self.readers and self.order[self.readers[root][-1][0]] >= start

    def gets_gradient_from(self, root: Value, start: int) -> bool:
        return any(self.order[x] >= start and x.operands[i].needs_gradient for x, i in self.readers.get(root, ()))

    def _is_only_looked_up(self, weight: Value) -> bool:
        """By indices that any rank can make, and with columns that are cut as the results' are."""
        return all(
            shardable.node.op is sparse_rows
            and shardable.node.inputs[0] is weight
            and self.is_parameter_independent(shardable.node.inputs[1])
            and None not in shardable.factors.inputs[0] + shardable.factors.outputs[0]
            for shardable, index in self.readers[weight]
            if shardable.operands[index].needs_gradient
        )

    def gives_rows(self, shardable: ShardableOp) -> bool:
        """Whether an op is a look-up that passes its result's gradient on as it is, to a row-sparse table."""
        return shardable.node.op is sparse_rows and shardable.operands[0].root in self.row_sparse

    def rows_looked_up(self, table: Value) -> int:
        """How many rows a row-sparse table's gradient has."""
        return sum(
            shardable.node.inputs[1].size
            for shardable, i in self.readers[table]
            if shardable.operands[i].needs_gradient
        )

    def has_shared_layout(self, root: Value) -> bool:
        """Whether a root has several readers, and so one layout in which they meet."""
        return len(self.readers.get(root, ())) > 1 and root not in self.row_sparse

    @cached_property
    def shifts(self) -> dict[str, Shift]:
        """The inputs that the host adds for tables that it keeps."""
        looked_up = (shardable.node.inputs[1] for shardable in self.ops if shardable.node.op is sparse_rows)
        found = (x for node in nodes_of(looked_up) for x in node.inputs if isinstance(x, Shift))
        return {f"shift#{number}": shift for number, shift in enumerate(found)}

    @cached_property
    def batch(self) -> Factor | None:
        """The leading factor of the first input that has dimensions."""
        first = next((value for value in self.model.inputs.values() if value.ndim), None)
        return next(iter(self.factoring.dims(first)[0]), None) if first is not None else None

    def factor_number(self, owner: Node | Value, factor: Factor | None) -> int:
        """Where an op or a tensor has this factor, or REPLICATED."""
        classes = self.factoring.classes(owner)
        return classes.index(factor) if factor in classes else REPLICATED

    def local_shape(self, value: Value, layout: Layout, position: Position, once: Collection[Factor] = ()) -> Shape:
        """The factors in `once` have at most one element."""
        extents = position.shape(self.factoring.sizes(value), layout)
        if once:
            pairs = zip(extents, self.factoring.classes(value), strict=True)
            extents = tuple(min(size, 1) if factor in once else size for size, factor in pairs)
        sizes = iter(extents)
        return tuple(math.prod(itertools.islice(sizes, len(dim))) for dim in self.factoring.dims(value))
