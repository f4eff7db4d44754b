"""Mixed precision: which of a model's float32 tensors are stored, sent and multiplied in a half-precision type.

Matmuls and attention take their operands narrow, add up in float32, and round their result. Every other op
computes in float32. A tensor is stored in half precision if a matmul made it, or if all of its readers would round it
anyway; a weight, if any reader would. So the residual stream, the statistics of norms and the loss are never rounded,
unless the user asks for the first.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from shardwright.graph.floats import FLOAT16, FLOAT32, as_dtype, is_half
from shardwright.graph.ir import Value
from shardwright.graph.ops.dropout import dropout_do_mask
from shardwright.graph.ops.lookup import embedding
from shardwright.graph.ops.pointwise import add, mul
from shardwright.strategies.op_graph import OpGraph, ShardableOp


class LoweredTypes(NamedTuple):
    """What the user has asked to lower beyond that."""

    residual: bool = False
    """The residual stream is stored in half precision."""
    reduction: bool = False
    """Weights' gradients travel in half precision."""
    float8: bool = False
    """Matmuls with weights may take 8-bit operands."""


NOTHING_LOWERED = LoweredTypes()


class Precision:
    """`half` is bfloat16 or float16, or None to leave every type as it is. `fixed` has weights' types.

    The `rounded` weights are frozen, and are stored in bfloat16 whatever the type in which they are used.
    """

    def __init__(
        self,
        graph: OpGraph,
        half: np.dtype | None,
        fixed: Mapping[Value, np.dtype],
        rounded: Collection[Value] = (),
        lowered: LoweredTypes = NOTHING_LOWERED,
    ) -> None:
        self.half, self.lowered, self._graph = half, lowered, graph
        self._rounded = dict.fromkeys(rounded, as_dtype("bfloat16")) | {x: y for x, y in fixed.items() if is_half(y)}
        self._halved: set[Value] = set()
        self._streams = self._residual_streams() if lowered.residual else set()
        if half is None:
            return
        self._halved |= self._streams
        for shardable in reversed(graph.ops):
            self._halved.update(
                value
                for value in shardable.node.outputs
                if value in graph.readers and all(self._would_round(*reader) for reader in graph.readers[value])
            )
        for weight in graph.weights:
            is_rounded = any(self._would_round(*reader) for reader in graph.readers.get(weight, ()))
            if fixed[weight] == half if fixed else is_rounded and weight not in graph.model.updates:
                self._halved.add(weight)
        for shardable in graph.ops:
            if self._multiplies(shardable, 0):
                self._halved.add(shardable.node.outputs[0])
            elif shardable.node.op.aliases and not shardable.is_result and shardable.operands[0].root in self._halved:
                self._halved.update(shardable.node.outputs)

    @property
    def scales_loss(self) -> bool:
        """float16 has too little range for small gradients."""
        return self.half is not None and self.half == FLOAT16

    def _multiplies(self, shardable: ShardableOp, index: int) -> bool:
        node = shardable.node
        return (
            self.half is not None and node.slots[index] in node.op.half_operands and node.inputs[index].dtype == FLOAT32
        )

    def _residual_streams(self) -> set[Value]:
        """The terms and the sums of chains of additions that have a skip connection, and a matmul's result among their
        terms. A term may be scaled, or have dropout."""
        graph, chains = self._graph, dict[Value, set[Value]]()
        for shardable in (x for x in graph.ops if x.node.op in (add, mul, dropout_do_mask)):
            (result,) = shardable.node.outputs
            terms = [x.root for x in shardable.operands if x.root in graph.makers and x.root.size == result.size > 1]
            if result.dtype == FLOAT32 and terms and (shardable.node.op is add or len(terms) == 1):
                chain, *others = sorted((chains.get(x, {x}) for x in (result, *terms)), key=len, reverse=True)
                chain.update(*others)
                chains |= dict.fromkeys((result, *terms, *(x for other in others for x in other)), chain)

        def skips(value: Value) -> bool:
            readers = {x.node.op for x, _ in graph.readers.get(value, ())}
            return add in readers and len(readers) > 1

        def is_stream(chain: set[Value]) -> bool:
            return any(map(skips, chain)) and any(self._multiplies(graph.makers[x][0], 0) for x in chain)

        distinct = {id(chain): chain for chain in chains.values()}.values()
        return {x for chain in filter(is_stream, distinct) for x in chain if x.dtype == FLOAT32}

    def _would_round(self, shardable: ShardableOp, index: int) -> bool:
        if shardable.node.op is embedding and shardable.node.outputs[0] in self._streams:
            return shardable.node.inputs[index].dtype == FLOAT32
        parts = [value for value in shardable.node.outputs if value in self._graph.readers]
        passes_on = shardable.node.op.aliases and bool(parts) and self._halved.issuperset(parts)
        return passes_on or self._multiplies(shardable, index)

    def stored(self, value: Value) -> np.dtype:
        """Of a root, between ops and between ranks."""
        return self.half if self.half is not None and value in self._halved else self._rounded.get(value, value.dtype)

    def gradient(self, value: Value) -> np.dtype:
        """Of a root's gradient. A weight's is never rounded."""
        return value.dtype if value in self._graph.weights else self.stored(value)

    def reduced(self, weight: Value) -> np.dtype:
        """In which a weight's gradient travels between the ranks of a stage."""
        return (
            self.half if self.half is not None and self.lowered.reduction and weight.dtype == FLOAT32 else weight.dtype
        )

    def operand(self, shardable: ShardableOp, index: int) -> np.dtype:
        """The type in which an op takes an operand."""
        root, op = shardable.operands[index].root, shardable.node.op
        if self.half is not None and self._multiplies(shardable, index):
            return self.half
        return self.stored(root) if op.only_moves else root.dtype

    def has_master(self, weight: Value) -> bool:
        """Whether the optimizer keeps a float32 copy, from which the half-precision weight is rounded after each
        update."""
        return weight in self._halved and self._graph.weights[weight].trainable
