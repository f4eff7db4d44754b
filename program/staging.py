"""What follows from cutting a model into chunks: which tensors cross between them, and who holds each weight."""

import enum
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from shardwright.graph.ir import Value
from shardwright.graph.tables import Cache
from shardwright.program.pipeline import Phase
from shardwright.program.sharding import Block, Sharding
from shardwright.strategies.layout import REPLICATED, Layout, Mesh, Stages, settled
from shardwright.strategies.op_graph import ShardableOp
from shardwright.strategies.shardable import ShardableGraph

Item = TypeVar("Item")


class Part(enum.Enum):
    """A piece of a block's work."""

    GATHER = "gather"  # its weights, for the forward pass
    FORWARD = "forward"
    REGATHER = "regather"  # its weights, for the backward pass
    BACKWARD = "backward"
    WEIGHTS = "weights"  # the weights' gradients, where the schedule puts them off
    ACCUMULATE = "accumulate"  # adding them to the earlier micro-batches'
    LEAVE = "leave"  # leaving that until after the next task that makes gradients
    UPDATE = "update"


def parts_of(blocks: Sequence[Item], phase: Phase, puts_off_weights: bool) -> Iterator[tuple[Part, Item]]:
    """A task's parts in order. Weights are gathered a block early, and
    gradients read a block late, so that their communication can run beside compute. Where it cannot, those parts are
    empty.
    """
    order = list(blocks if phase is Phase.FORWARD else reversed(blocks))
    gather, work = {
        Phase.FORWARD: (Part.GATHER, Part.FORWARD),
        Phase.BACKWARD: (Part.REGATHER, Part.BACKWARD),
        Phase.WEIGHTS: (None, Part.WEIGHTS),
    }[phase]
    delivers = phase is (Phase.WEIGHTS if puts_off_weights else Phase.BACKWARD)
    for turn in range(-1, len(order) + 1):
        if gather and turn + 1 < len(order):
            yield gather, order[turn + 1]
        if 0 <= turn < len(order):
            yield work, order[turn]
        if delivers and turn > 0:
            yield Part.LEAVE if turn == len(order) else Part.ACCUMULATE, order[turn - 1]


def shares_of(layout: Layout, mesh: Mesh) -> Layout:
    """How a shard, taken as a vector, is shared out for sending among the ranks that have it."""
    return (
        REPLICATED,
        *(0 if x == REPLICATED and length > 1 else REPLICATED for x, length in zip(layout[1:], mesh[1:], strict=True)),
    )


def uncuttable(graph: ShardableGraph) -> dict[str, range]:
    """For some parameters, the ops at which no chunk may start. All that uses a sparse table, or a parameter that the
    model itself changes, stays together; and a table in host memory is shared out among all ranks."""
    found = {}
    for value, weight in graph.weights.items():
        if isinstance(value, Cache):
            found[weight.name] = range(1, len(graph.ops))
        elif value in graph.row_sparse or value in graph.model.updates:
            readers = graph.readers[value]
            found[weight.name] = range(graph.order[readers[0][0]] + 1, graph.order[readers[-1][0]] + 1)
    return found


class Flow(NamedTuple):
    """The way of a weight's dense gradient through one of the blocks that read it. A chunk's readers add theirs up."""

    arrives: bool = False
    """Later blocks have made a part of it."""
    leaves: bool = False
    """An earlier block gets the sum so far."""
    delivers: bool = False
    """This block completes the chunk's sum."""


class Staging:
    def __init__(self, graph: ShardableGraph, sharding: Sharding, is_first_pass: bool = False) -> None:
        """The first pass is the one that `Timing.totals` need."""
        self.timing, self.is_first_pass = graph.timing(sharding.mesh), is_first_pass
        self.graph, self.sharding, self.pipeline = graph, sharding, sharding.pipeline
        self.blocks = sharding.blocks or (Block(0, len(graph.ops)),)
        self.chunks: list[list[Block]] = [[] for _ in range(self.pipeline.chunks)]
        self.bounds = tuple(block[:2] for block in self.blocks)
        self._holders: dict[Value, tuple[int, ...]] = {}
        self._chunk_at: list[int] = []
        for block in self.blocks:
            self.chunks[block.chunk].append(block)
            self._chunk_at += [block.chunk] * (block.stop - block.start)

    def passes(self) -> list["Staging"]:
        """Those of a step. The last is this one."""
        return [Staging(self.graph, self.sharding, True), self] if self.timing.totals else [self]

    def ops_of(self, block: Block) -> list[ShardableOp]:
        own = self.graph.ops[block.start : block.stop]
        return [x for x in own if x in self.timing.first_pass] if self.is_first_pass else own

    def last_reader(self, root: Value) -> int:
        """The number of the last op that reads an activation in this pass, or -1."""
        readers = (x for x, _ in reversed(self.graph.readers.get(root, ())))
        return next((self.graph.order[x] for x in readers if not self.is_first_pass or x in self.timing.first_pass), -1)

    def chunk_of(self, shardable: ShardableOp) -> int:
        return self._chunk_at[self.graph.order[shardable]]

    def stage_of(self, shardable: ShardableOp) -> int:
        return self.pipeline.stage_of(self.chunk_of(shardable))

    def holders(self, weight: Value) -> tuple[int, ...]:
        """The stages that read a weight. Each has a copy, and updates it with the sum of all their gradients."""
        if weight not in self._holders:
            stages = {self.stage_of(shardable) for shardable, _ in self.graph.readers.get(weight, ())}
            self._holders[weight] = tuple(sorted(stages)) or (0,)
        return self._holders[weight]

    def flow(self, weight: Value, block: Block) -> Flow:
        graph = self.graph
        if weight not in graph.trained or weight in graph.row_sparse:
            return Flow()
        own = [(graph.order[x], x.operands[i].needs_gradient) for x, i in graph.readers[weight]]
        own = [reader for reader in own if self._chunk_at[reader[0]] == block.chunk]
        arrives, exists = (any(wants and at >= start for at, wants in own) for start in (block.stop, block.start))
        return Flow(arrives, exists and own[0][0] < block.start, exists and own[0][0] >= block.start)

    @cached_property
    def crossing(self) -> list[list[Value]]:
        """For each chunk, the roots that it gets from the one before. One that skips a chunk is passed along."""
        crossing: list[list[Value]] = [[] for _ in self.chunks]
        for root, (maker, _) in self.graph.makers.items() if len(self.chunks) > 1 else ():
            if (last := self.last_reader(root)) >= 0:
                for chunk in range(self.chunk_of(maker), self._chunk_at[last]):
                    crossing[chunk + 1].append(root)
        return crossing

    def carried(self, phase: Phase, chunk: int) -> tuple[list[Value], Stages]:
        """The roots whose values or gradients a chunk sends on, and the two stages."""
        later, start = chunk + (phase is Phase.FORWARD), self.chunks[chunk][0].start
        roots = [x for x in self.crossing[later] if phase is Phase.FORWARD or self.graph.gets_gradient_from(x, start)]
        return roots, Stages(tuple(sorted(map(self.pipeline.stage_of, (later - 1, later)))))

    def layout(self, root: Value) -> Layout:
        """In which an activation waits for its readers."""
        if self.graph.has_shared_layout(root):
            return settled(self.sharding.shared_layouts[root])
        shardable, output = self.graph.makers[root]
        return shardable.factors.output_layout(output, self.sharding.assignments[shardable])

    def gradient_layout(self, root: Value) -> Layout:
        """In which its gradient, or a weight's, is left by its readers."""
        if self.graph.has_shared_layout(root):
            return self.sharding.shared_layouts[root]
        shardable, index = self.graph.readers[root][0]
        return shardable.gradient_layout(index, self.sharding.assignments[shardable])

    def form(self, root: Value, of_gradient: bool) -> tuple[Layout, np.dtype]:
        """In which a root or its gradient passes from block to block."""
        if of_gradient:
            return self.gradient_layout(root), self.graph.precision.gradient(root)
        return self.layout(root), self.graph.precision.stored(root)
