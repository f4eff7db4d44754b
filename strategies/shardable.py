"""A model, analysed for sharding: its shardable ops, their types, and whether it can run in micro-batches."""

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardwright.common.errors import ShardwrightError
from shardwright.graph.ir import Value
from shardwright.graph.model import Model
from shardwright.strategies.heads import Head, heads_of
from shardwright.strategies.layout import REPLICATED, Layout, Mesh, Sizes
from shardwright.strategies.op_graph import OpGraph, ShardableOp
from shardwright.strategies.precision import NOTHING_LOWERED, LoweredTypes, Precision
from shardwright.strategies.timing import Timing, micro_batched


class StoredForm(NamedTuple):
    """How a weight is stored: the factors of each dimension, and the type."""

    factors: tuple[Sizes, ...]
    dtype: np.dtype


class ShardableGraph(OpGraph):
    def __init__(
        self,
        model: Model,
        half: np.dtype | None = None,
        forms: Mapping[str, StoredForm] | None = None,
        in_bfloat16: Collection[str] = (),
        lowered: LoweredTypes = NOTHING_LOWERED,
    ) -> None:
        """With `forms`, the weights are stored as they were for other inputs. `in_bfloat16` names frozen ones."""
        known = {weight.value: forms[weight.name] for weight in model.weights} if forms else {}
        super().__init__(model, {value: form.factors for value, form in known.items()})
        rounded = [x.value for x in model.weights if x.name in in_bfloat16 and not x.trainable]
        self.precision = Precision(self, half, {value: form.dtype for value, form in known.items()}, rounded, lowered)

    @cached_property
    def heads(self) -> dict[ShardableOp, Head]:
        return heads_of(self)

    def forms(self) -> dict[str, StoredForm]:
        return {weight.name: StoredForm(self.dims(x), self.precision.stored(x)) for x, weight in self.weights.items()}

    @cached_property
    def kinds(self) -> dict[ShardableOp, int]:
        """Ops of one kind have the same strategies at the same prices."""
        numbers: dict[Hashable, int] = {}
        return {shardable: numbers.setdefault(self._describe(shardable), len(numbers)) for shardable in self.ops}

    def _describe(self, shardable: ShardableOp) -> Hashable:
        precision, node = self.precision, shardable.node
        operands = tuple(
            (
                (operand.root.shape, self.factoring.sizes(operand.root), operand.root in self.weights),
                (precision.stored(operand.root), precision.gradient(operand.root)),
                tuple((view.op, *view.attributes.items()) for view in operand.views),
                (operand.factors, operand.needs_gradient),
            )
            for operand in shardable.operands
        )
        trained = tuple((value in self.trained, precision.stored(value)) for value in node.outputs)
        roles = (
            self.factor_number(node, self.batch),
            shardable.is_result,
            self.gives_rows(shardable),
            shardable.repeated,
        )
        return (node.op, node.slots, *node.attributes.items(), shardable.factors, operands, trained, roles)

    def rows_layout(self, shardable: ShardableOp, state: Layout, mesh: Mesh) -> Layout:
        """Where that gradient goes, for a table that is stored so: every row, in the columns that a rank holds."""
        table, result = shardable.factors.inputs[0], shardable.factors.outputs[0]
        space = (result.index(table[f]) if f >= 0 and table[f] in result else REPLICATED for f in state[1:])
        return (self.factor_number(shardable.node.outputs[0], self.timing(mesh).batch), *space)

    def timing(self, mesh: Mesh) -> Timing:
        return self._micro_batched if mesh[0] > 1 else Timing()

    @cached_property
    def can_micro_batch(self) -> bool:
        """False if the model couples its rows."""
        try:
            return self._micro_batched.batch is not None
        except ShardwrightError:
            return False

    @cached_property
    def _micro_batched(self) -> Timing:
        return micro_batched(self)


def cuts_per_dimension(graph: ShardableGraph, value: Value, layout: Layout, mesh: Mesh) -> tuple[int, ...]:
    """How many shards each dimension has, over space: one input's entry in a strategy."""
    dim_of = graph.factoring.dim_of(value)
    cuts = [1] * value.ndim
    for entry, length in zip(layout[1:], mesh[1:], strict=True):
        if entry >= 0:
            cuts[dim_of[entry]] *= length
    return tuple(cuts)


def layouts_over(mesh: Mesh, first: int, options: Sequence[int]) -> list[Layout]:
    """Every layout with `first` along time, and one of the options along each axis of space."""
    per_axis = [options if length > 1 else [REPLICATED] for length in mesh[1:]]
    return [(first, *rest) for rest in itertools.product(*per_axis)]
