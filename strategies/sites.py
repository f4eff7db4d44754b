"""The places in a model where a sharding has to be chosen.

Two sorts of node need no choice. A *free* node has no parameter behind it (masks, positions, shifted
labels), so each rank makes whatever slice of it is asked for. A *view* takes the layout that its reader
needs. Every other node is a *site*, whose operands lead back through views to *roots*: parameters,
free values and other sites' outputs.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardwright.graph.autodiff import depending_on
from shardwright.graph.errors import ShardwrightError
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
from shardwright.strategies.layout import REPLICATED, Layout, Mesh, Position, Sizes
from shardwright.strategies.precision import Precision


class Operand(NamedTuple):
    root: Value
    views: tuple[Node, ...]
    """From the root to the site."""
    factors: FactorMap
    """Of the root."""
    added_once: bool
    needs_gradient: bool


@dataclass(frozen=True, eq=False)
class Site:
    name: str
    node: Node
    factors: OpFactors
    operands: tuple[Operand, ...]
    is_result: bool

    @cached_property
    def splittable(self) -> tuple[int, ...]:
        if self.is_result:
            return ()
        return tuple(f for f, kind in enumerate(self.factors.kinds) if kind is not Kind.WHOLE)

    def direct_layout(self, operand: int, assignment: Assignment) -> Layout:
        """Of the op's own input, after the views."""
        return layout_under(self.factors.inputs[operand], assignment)

    def input_layout(self, operand: int, assignment: Assignment) -> Layout:
        """Of the operand's root."""
        return layout_under(self.operands[operand].factors, assignment)

    def gradient_layout(self, operand: int, assignment: Assignment) -> Layout:
        """An operand that every slice of the op read gets a partial gradient from each."""
        once = self.operands[operand].added_once
        partial = [
            axis > 0 and f >= 0 and not (once and self.factors.kinds[f] in SUMMING) for axis, f in enumerate(assignment)
        ]
        return layout_under(self.operands[operand].factors, assignment, partial)


class Form(NamedTuple):
    """How a weight is stored: the factors of each dimension, and the type."""

    factors: tuple[Sizes, ...]
    dtype: np.dtype


class Timing(NamedTuple):
    """How a model is cut into micro-batches."""

    batch: Factor | None = None
    summed: frozenset[Value] = frozenset()
    """Values of which each micro-batch computes one term."""
    counted_once: frozenset[tuple[Site, int]] = frozenset()
    """Operands that are added to such values, and so enter in the first micro-batch only."""


class Sites:
    """A model, analysed for sharding."""

    def __init__(self, model: Model, narrow: np.dtype | None = None, forms: Mapping[str, Form] | None = None) -> None:
        """With `forms`, the weights are stored as they were for other inputs."""
        self.model = model
        self.weights: dict[Value, Weight] = {weight.value: weight for weight in model.weights}
        known = {value: forms[weight.name] for value, weight in self.weights.items()} if forms else {}
        fixed = {value: form.factors for value, form in known.items()}
        self.factoring = Factoring(model.nodes, [*model.inputs.values(), *self.weights], fixed)
        self._bound: set[Value] = set(self.weights)
        for node in model.nodes:
            if not self._bound.isdisjoint(node.inputs):
                self._bound.update(node.outputs)
        self.trained = self._on_the_way_to_the_loss()
        self.sites: list[Site] = []
        self.readers: dict[Value, list[tuple[Site, int]]] = defaultdict(list)
        self.makers: dict[Value, tuple[Site, int]] = {}
        names: Counter[str] = Counter()
        results = set(model.results)
        for node in model.nodes:
            if node.outputs and not self.is_free(node.outputs[0]) and not self._is_view(node):
                name = f"{node.origin.path}:{node.op.name}"
                self._add(f"{name}#{names[name]}" if names[name] else name, node, node.outputs[0] in results)
                names[name] += 1
        self.row_sparse = {value for value in self.weights if value in self.trained and self._is_only_looked_up(value)}
        """The tables whose gradients are indices and rows."""
        self.precision = Precision(self, narrow, {value: form.dtype for value, form in known.items()})

    def forms(self) -> dict[str, Form]:
        return {weight.name: Form(self.dims(x), self.precision.stored(x)) for x, weight in self.weights.items()}

    def dims(self, value: Value) -> tuple[Sizes, ...]:
        """The sizes of each dimension's factors."""
        return tuple(tuple(f.size for f in dim) for dim in self.factoring.dims(value))

    def is_free(self, value: Value) -> bool:
        return value not in self._bound

    def _on_the_way_to_the_loss(self) -> set[Value]:
        """The values that get a gradient."""
        trainable = (weight.value for weight in self.model.weights if weight.trainable)
        active = depending_on(self.model.nodes, trainable)
        needed = {self.model.loss} & active
        for node in reversed(self.model.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(active.intersection(node.inputs))
        return {value for value in needed if value is not None}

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
            while value.node and not self.is_free(value) and self._is_view(value.node):
                view = self.factoring.op(value.node)
                mapped = tuple(mapped[view.outputs[0].index(f)] for f in view.inputs[0])
                views.insert(0, value.node)
                value = value.node.inputs[0]
            needs_gradient = has_gradient and value in self.trained
            operands.append(Operand(value, tuple(views), mapped, slot in node.op.added_once, needs_gradient))
        site = Site(name, node, factors, tuple(operands), is_result)
        self.sites.append(site)
        self.makers.update({value: (site, output) for output, value in enumerate(node.outputs)})
        for position, operand in enumerate(operands):
            if not self.is_free(operand.root):
                self.readers[operand.root].append((site, position))

    def _is_only_looked_up(self, weight: Value) -> bool:
        """By indices that any rank can make, and with columns that are cut as the results' are."""
        return all(
            site.node.op is sparse_rows
            and site.node.inputs[0] is weight
            and self.is_free(site.node.inputs[1])
            and None not in site.factors.inputs[0] + site.factors.outputs[0]
            for site, index in self.readers[weight]
            if site.operands[index].needs_gradient
        )

    def gives_rows(self, site: Site) -> bool:
        """Whether a site is a look-up that passes its result's gradient on as it is, to a row-sparse table."""
        return site.node.op is sparse_rows and site.operands[0].root in self.row_sparse

    def rows_layout(self, site: Site, state: Layout, mesh: Mesh) -> Layout:
        """Where that gradient goes, for a table that is stored so: every row, in the columns that a rank holds."""
        table, result = site.factors.inputs[0], site.factors.outputs[0]
        space = (result.index(table[f]) if f >= 0 and table[f] in result else REPLICATED for f in state[1:])
        return (self.factor_number(site.node.outputs[0], self.timing(mesh).batch), *space)

    def has_hub(self, root: Value) -> bool:
        """Whether a root has several readers, and so one layout in which they meet."""
        return len(self.readers.get(root, ())) > 1 and root not in self.row_sparse

    @cached_property
    def shifts(self) -> dict[str, Shift]:
        """The inputs that the host adds for tables that it keeps."""
        looked_up = (site.node.inputs[1] for site in self.sites if site.node.op is sparse_rows)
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

    def local_shape(self, value: Value, layout: Layout, position: Position) -> Shape:
        sizes = iter(position.shape(self.factoring.sizes(value), layout))
        return tuple(math.prod(itertools.islice(sizes, len(dim))) for dim in self.factoring.dims(value))

    def timing(self, mesh: Mesh) -> Timing:
        return self._micro_batched if mesh[0] > 1 else Timing()

    @cached_property
    def _micro_batched(self) -> Timing:
        """Check that the rows meet only in sums, and that the results are linear in those sums."""
        summed: set[Value] = set()
        counted_once: set[tuple[Site, int]] = set()

        def refuse(what: object) -> ShardwrightError:
            return ShardwrightError(
                f"{what} couples the rows of the batch, so micro-batches would change the answer. Use micro_batches=1."
            )

        if self.batch is None:
            raise ShardwrightError("the first input has one row, so it has no micro-batches. Use micro_batches=1.")
        for value, weight in self.weights.items():
            if self.batch in self.factoring.classes(value):
                raise refuse(f"the parameter {weight.name}")
        for site in self.sites:
            node, number = site.node, self.factor_number(site.node, self.batch)
            terms = {node.slots[i] for i, operand in enumerate(site.operands) if operand.root in summed}
            tensors = [(x.root, x.factors) for x in site.operands if not self.is_free(x.root)]
            tensors += zip(node.outputs, site.factors.outputs, strict=True)
            cut = [
                mapped[self.factor_number(value, self.batch)]
                for value, mapped in tensors
                if self.batch in self.factoring.classes(value)
            ]
            if number == REPLICATED and not cut:
                groups = [group for group in node.op.linear_in if terms <= set(group)]
                if terms and (not groups or node.outputs[0].dtype.kind != "f"):
                    raise refuse(node)
                once = set(groups[0]) - terms if terms else set()
                is_sum = bool(terms)
            else:
                kind = site.factors.kinds[number] if number >= 0 else Kind.WHOLE
                twice = self.factoring.classes(node).count(self.batch) > 1
                if terms or twice or kind not in (Kind.PLAIN, Kind.SUMMED) or set(cut) - {number}:
                    raise refuse(node)
                is_sum = kind is Kind.SUMMED
                once = set(node.op.added_once) if is_sum else set()
            if is_sum:
                summed.update(node.outputs)
            counted_once.update((site, i) for i, slot in enumerate(node.slots) if slot in once)
        if any(check.worst in summed for check in self.model.checks):
            raise refuse("an index")
        return Timing(self.batch, frozenset(summed), frozenset(counted_once))


def cuts_per_dimension(sites: Sites, value: Value, layout: Layout, mesh: Mesh) -> tuple[int, ...]:
    """How many slices each dimension has, over space: one input's entry in a strategy."""
    dim_of = sites.factoring.dim_of(value)
    cuts = [1] * value.ndim
    for entry, length in zip(layout[1:], mesh[1:], strict=True):
        if entry >= 0:
            cuts[dim_of[entry]] *= length
    return tuple(cuts)


def layouts_over(mesh: Mesh, first: int, options: Sequence[int]) -> list[Layout]:
    """Every layout with `first` along time, and one of the options along each axis of space."""
    per_axis = [options if length > 1 else [REPLICATED] for length in mesh[1:]]
    return [(first, *rest) for rest in itertools.product(*per_axis)]
